"""The part of `docker run` that matters here: image, variables, mounts and the command inside."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping

from dryserve.errors import InputError
from dryserve.scenario.document import read_settings
from dryserve.scenario.shell import assignment, require_set

PROGRAMS = ("docker", "podman", "nerdctl", "nvidia-docker")

# Every other option of `docker run` and `podman run` takes a value.
_SHORT_SWITCHES = "ditPq"
_SWITCHES = """
    --detach --disable-content-trust --env-host --http-proxy --init --interactive --no-healthcheck --no-hosts
    --oom-kill-disable --privileged --publish-all --quiet --read-only --replace --rm --rmi --sig-proxy --tls-verify
    --tty --use-api-socket
"""


class Container:
    def __init__(self, words: list[str], host_variables: Mapping[str, str], folder: str) -> None:
        """`words` are those after `docker run`; `folder` is where it is run."""
        self.folder = folder
        self.variables: dict[str, str] = {}
        self.mounts: dict[str, str] = {}  # the source of each target
        self.workdir = ""
        self.entrypoint: list[str] = []
        self.unread: list[str] = []  # options whose effect cannot be known
        rest = iter(words)
        for word in rest:
            if not word.startswith("-"):
                self.image = word
                self.command = self.entrypoint + list(rest)
                return
            self._apply(*_option(word, rest), host_variables)
        raise InputError("`docker run` names no image. Add one, such as vllm/vllm-openai, after docker's own options.")

    def _apply(self, option: str, value: str, host_variables: Mapping[str, str]) -> None:
        if option in ("-e", "--env"):
            self._set(value, host_variables)
        elif option == "--env-file":
            path = os.path.join(self.folder, value)
            if os.path.isfile(path):
                for line in read_settings(path).splitlines():
                    self._set(line.strip(), host_variables)
            else:
                self.unread.append(option)
        elif option in ("-v", "--volume") and (mount := re.fullmatch(r"(.+?):(/[^:]*)(:.*)?", value)):
            self.mounts[posixpath.normpath(mount[2])] = mount[1]
        elif option == "--mount":
            fields = dict(filter(None, map(assignment, value.split(","))))
            source = fields.get("source") or fields.get("src")
            target = fields.get("target") or fields.get("dst") or fields.get("destination")
            if source and target:
                self.mounts[posixpath.normpath(target)] = source
        elif option in ("-w", "--workdir"):
            self.workdir = value
        elif option == "--entrypoint":
            self.entrypoint = value.split()

    def _set(self, word: str, host_variables: Mapping[str, str]) -> None:
        if pair := assignment(word):
            self.variables[pair[0]] = pair[1]
        elif word in host_variables:
            self.variables[word] = host_variables[word]

    def host_path(self, path: str) -> str | None:
        """Where a path in the container lies on this machine, if a mount says so."""
        path = posixpath.normpath(posixpath.join(self.workdir, path))
        for target in sorted(self.mounts, key=len, reverse=True):
            if (path + "/").startswith(target.rstrip("/") + "/"):
                source = require_set(self.mounts[target], "the mount that holds the model or its settings")
                if re.fullmatch(r"\w[\w.-]*", source):  # a named volume
                    return None
                inside = path[len(target) :].lstrip("/")
                return os.path.normpath(os.path.join(self.folder, os.path.expanduser(source), inside))
        return None

    def release(self, engine: str) -> str | None:
        """The engine's release in the image's tag. NVIDIA's `25.09-py3` and a team's own `1.2.0` name none."""
        name, _, tag = self.image.partition("@")[0].rpartition("/")[2].partition(":")
        if engine not in self.image.lower():
            return None
        require_set(tag, "the engine's release (or set engine_version)")
        prefix = "v?" if name in ("vllm-openai", "sglang") else "v"
        found = re.search(rf"(?:^{prefix}|{engine}[-_]v?)(0\.\d+\.\d+(?:\.\d+|\.post\d+|rc\d+)*)", tag)
        return found[1] if found else None


def _option(word: str, rest: Iterator[str]) -> tuple[str, str]:
    if word.startswith("--"):
        option, equals, value = word.partition("=")
        return option, value if equals or option in _SWITCHES.split() else next(rest, "")
    letters = word[1:].lstrip(_SHORT_SWITCHES)
    if not letters or letters[0] == "=":
        return word, ""
    return "-" + letters[0], letters[1:].removeprefix("=") or next(rest, "")
