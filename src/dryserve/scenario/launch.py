"""Finding the server's own arguments in whatever wraps them: a script, `sudo`, `bash -c`, a container."""

import os
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from dryserve.errors import InputError
from dryserve.scenario import docker, shell
from dryserve.scenario.command import EngineName

_MODULES: dict[str, EngineName] = {
    "vllm.entrypoints.openai.api_server": "vllm",
    "vllm.entrypoints.api_server": "vllm",
    "sglang.launch_server": "sglang",
    "dynamo.vllm": "vllm",  # Dynamo's workers take the engine's own flags
    "dynamo.sglang": "sglang",
}
_PROGRAMS: dict[str, EngineName] = {"vllm": "vllm", "vllm.entrypoints.cli.main": "vllm", "sglang": "sglang"}
_SHELLS = ("sh", "bash", "zsh", "dash", "ash")
_PROMPTS = ("$", "%", "!")
_ONLY_MENTION = ("echo", "printf", "pkill", "pgrep", "grep")
# What manuals put on the lines below a server's.
_FOLLOWERS = ("cd", "curl", "export", "lm_eval", "mkdir", "sleep", "wait", "wget", *_ONLY_MENTION, *docker.PROGRAMS)
_ONE_SERVER = "Keep one: for a server on several nodes, the first node's. Set `replicas` for copies of it."

NOT_A_COMMAND = (
    "it starts no vLLM or SGLang server. Write `vllm serve MODEL ...`, "
    "`python -m sglang.launch_server --model-path MODEL ...`, `sglang serve ...` or a `docker run` of one of them."
)


class Launch:
    """What a command line comes to."""

    def __init__(self, command: str | Sequence[str], folder: str) -> None:
        self.folder = folder  # what its paths are relative to
        self.engine: EngineName | None = None  # None for bare arguments, which name no program
        self.arguments: list[str] = []
        self.variables: dict[str, str] = {}  # set by the command itself, and seen by the server
        self.container: docker.Container | None = None
        self._found = False
        self._depth = 0
        self._size = 0
        if isinstance(command, str):
            command = _listed(command) or command
        if isinstance(command, str) or len(command) == 1:
            self._read_script(command if isinstance(command, str) else command[0])
        else:
            self._read_list(command)
        if not self._found:
            raise InputError(NOT_A_COMMAND)

    def host_path(self, path: str) -> str:
        """The absolute path on this machine of one that the command names."""
        mounted = self.container.host_path(path) if self.container else None
        return mounted or os.path.normpath(os.path.join(self.folder, os.path.expanduser(path)))

    def _scope(self) -> ChainMap[str, str]:
        return ChainMap(self.variables, {"PWD": self.folder}, os.environ)

    def _read_list(self, command: Sequence[str]) -> None:
        words: list[str] = []
        for word in command:
            if words and _is_script_option(words[-1]) and any(_program(other) in _SHELLS for other in words[-5:]):
                words.append(word)  # the shell expands its script itself
            elif word.startswith("-") and word.partition(" ")[2][:1] in ("{", "[") and "=" not in word.split()[0]:
                words += shell.substitute(word, self._scope()).split(" ", 1)
            elif (word.startswith("-") or not words) and " " in word.partition("=")[0]:  # several words in one item
                words += [part for statement, _ in shell.statements(word) for part in self._expand(statement)]
            else:
                words.append(self._counted(shell.substitute(word.replace(shell.UNSET, ""), self._scope())))
        if not self._read_words(words):
            self._take_bare(words)

    def _read_script(self, script: str) -> None:
        self._depth += 1
        if self._depth > shell.MAX_DEPTH:
            raise InputError(f"the command is wrapped in more than {shell.MAX_DEPTH} shells.")
        bare: list[str] = []
        for statement in _commands(script):
            words = self._expand(statement)
            if self._found and "".join(words[:1]).startswith("--"):
                raise InputError("flags follow a `;`, `&` or `|`, which ends the command. Move them before it.")
            if words and not self._read_words(words):
                bare += words
        if not self._found and self._depth == 1:
            self._take_bare(bare)

    def _expand(self, statement: list[shell.Word]) -> list[str]:
        words: list[str] = []
        inline: dict[str, str] = {}  # a shell would not see `A=1 program $A`, but its writer means it to
        scope = ChainMap(*self._scope().maps, inline)
        for word in statement:
            sets = shell.assignment(word[0][1]) is not None
            fields = [self._counted(field) for field in shell.expand(word, scope, split=not sets)]
            if sets and (pair := shell.assignment(fields[0])):
                inline[pair[0]] = pair[1]
            words += fields
        return words[1:] if words and words[0] in _PROMPTS else words

    def _counted(self, word: str) -> str:
        self._size += len(word) + 1
        if self._size > 8 * shell.MAX_CHARACTERS:
            raise InputError("the command is longer than 1 MiB once its variables are filled in.")
        return word

    def _read_words(self, words: list[str]) -> bool:
        """Reads one command, and says whether it was understood. Whatever precedes the server only wraps it."""
        if not words or words[0] in _ONLY_MENTION:
            return bool(words)
        if words[0] == "cd" and len(words) == 2 and not self._found:
            if self.container:
                self.container.workdir = os.path.join(self.container.workdir, words[1])
            elif shell.UNSET not in words[1] and os.path.isdir(self.host_path(words[1])):
                self.folder = self.host_path(words[1])
            return True
        start = _start(words)
        if start is None:
            if words[0] != "export" and not all(map(shell.assignment, words)):
                return False
            start = len(words)
        if not self._found:
            self.variables.update(filter(None, map(shell.assignment, words[:start])))
        if start < len(words):
            self._read_program(words[start], words[start + 1 :])
        return True

    def _read_program(self, word: str, rest: list[str]) -> None:
        program = _program(word)
        if program in _SHELLS:
            script = next(index for index, option in enumerate(rest) if _is_script_option(option)) + 1
            self._read_script("".join(rest[script : script + 1]).replace(shell.UNSET, ""))
        elif program in docker.PROGRAMS:
            self._read_container(rest[rest.index("run") + 1 :])
        elif program in _MODULES:
            self._take(_MODULES[program], rest)
        else:
            self._take(_PROGRAMS[program], rest[1:])

    def _read_container(self, words: list[str]) -> None:
        if self.container or self._found:
            raise InputError(f"the command starts more than one container or server. {_ONE_SERVER}")
        container = self.container = docker.Container(words, self._scope(), self.folder)
        self.variables = container.variables
        if self._read_words(container.command) and self._found:
            return
        if "vllm" in container.image.lower() and not container.entrypoint:  # its entry point is the server
            self._take("vllm", container.command[container.command[:1] == ["serve"] :])
        elif "sglang" in container.image.lower() and "".join(container.command[:1]).startswith("--"):
            self._take("sglang", container.command)
        else:
            shell.require_set(container.image, "the image")
            self._take_bare(container.command)

    def _take_bare(self, words: list[str]) -> None:
        """Arguments with no program before them, as in a compose file whose image supplies it."""
        words = words[words[:1] == ["serve"] :]
        first, second = [*words, "", ""][:2]
        is_model = "/" in first and not first.endswith((".sh", ".py")) and second.startswith("--")
        if is_model or first.startswith("--"):
            self._take(None, words)
        else:
            shell.require_set(first, "the program")

    def _take(self, engine: EngineName | None, arguments: list[str]) -> None:
        if self._found:
            raise InputError(f"the command starts more than one server. {_ONE_SERVER}")
        self.engine, self.arguments, self._found = engine, arguments, True


def _listed(text: str) -> list[str] | None:
    """The words of a Dockerfile's `CMD ["vllm", "serve", ...]`, or of such a list alone."""
    listed = text.strip().removeprefix("CMD").removeprefix("ENTRYPOINT").lstrip()
    if listed.startswith("[") and len(listed) <= shell.MAX_CHARACTERS:
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(listed.replace("\\\n", ""), type=list[str])
    return None


def _commands(script: str) -> Iterator[list[shell.Word]]:
    """Lines after the server's own belong to it even with no backslash, which people leave out in YAML."""
    held: list[shell.Word] = []
    started = ""  # the last program in `held` that starts something
    for words, at_line_end in shell.statements(script):
        line = [shell.literal(word) for word in words]
        if line and not _continues(line, started, shell.literal(held[-1]) if held else ""):
            yield held
            held, started = [], ""
        held += words
        if line and line[0] not in _ONLY_MENTION and (start := _start(line)) is not None:
            started = _program(line[start])
        if not at_line_end:
            yield held
            held, started = [], ""
    yield held


def _continues(line: list[str], started: str, last_word: str) -> bool:
    if line[0].startswith("-") or last_word == "-m":
        return True
    line = line[line[0] in _PROMPTS :]
    start = _start(line)
    if not started or not line or line[0] in _FOLLOWERS or line[:2] == ["vllm", "bench"]:
        return False
    if started in _MODULES or started in _PROGRAMS:
        program = next((word for word in line if not shell.assignment(word)), "")
        return start is None and not program.startswith("python")
    return start is None or _program(line[start]) not in docker.PROGRAMS  # the command in a container


def _program(word: str) -> str:
    return word.rpartition("/")[2].lstrip("!")


def _is_script_option(word: str) -> bool:
    return word.startswith("-") and word[1:].isalpha() and "c" in word


def _start(words: list[str]) -> int | None:
    """The index of the first word that starts a server, a container or a shell."""
    for index, word in enumerate(words):
        program, following = _program(word), words[index + 1 : index + 5]
        if (
            program in _MODULES
            or (program in _PROGRAMS and following[:1] == ["serve"])
            or (program in docker.PROGRAMS and "run" in following[:2])
            or (program in _SHELLS and any(map(_is_script_option, following)))
        ):
            return index
    return None
