"""The `dryserve` command: picks a subcommand, and turns errors into one message and an exit status."""

import errno
import gc
import os
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from typing import Any, NoReturn

from dryserve.errors import InputError, did_you_mean
from dryserve.runtime import Stopped, stoppable

# Each command is a module of this package, with `add_arguments` and `main`.
_GROUPS = {
    "simulate": {
        "run": "simulate a deployment under a workload",
        "serve": "answer HTTP requests as the engine would, with simulated timing and filler text",
        "net": "run a GOAL file or a connection matrix on a fabric",
        "graph": "show, save or replay one step as a graph of the tasks that share a GPU",
        "train": "predict the time and the memory of one training step",
    },
    "decide": {
        "plan": "find the cheapest deployment that meets the SLO",
        "capacity": "find the highest load at which a deployment meets the SLO",
        "sweep": "simulate every point of a scenario's `search`",
        "explain": "say what limits a deployment, and what each likely remedy would gain",
    },
    "get traffic": {
        "record": "record the traffic to a real server, without its text",
        "preplay": "run a model once on the CPU, to keep its answers' lengths and its choices of experts",
        "trace": "describe a trace, or make a workload from two scrapes of a server's /metrics",
    },
    "match my hardware": {
        "compare": "put predictions beside the results of a benchmark client",
        "calibrate": "fit a profile to the results of a benchmark client",
        "profile": "make a profile by timing kernels on this machine's GPU",
    },
    "set up and check": {
        "schema": "print the JSON Schema of a scenario, for editors",
        "engines": "install or list the real vLLM and SGLang schedulers",
        "verify": "compare the fast scheduler with the real one, step by step",
    },
}
COMMANDS = {name: purpose for group in _GROUPS.values() for name, purpose in group.items()}
_EXAMPLE = "dryserve run --gpu h100-sxm --trace monday.jsonl -- vllm serve Qwen/Qwen3-8B -tp 2"
_FOOTER = """dryserve COMMAND --help lists a command's options, and dryserve --version gives the release.
The exit status is 0 for a result, 2 for bad input, 1 where verify finds a difference,
and 128 + the signal after Ctrl-C (130), SIGTERM (143) or SIGHUP (129)."""
_YOUNG_OBJECTS = 100_000  # more than the imports make, none of which is garbage


class _Formatter(RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        """Left to find the width, argparse would import shutil and three compression libraries for every run."""
        width = 120
        with suppress(OSError):
            width = min(os.get_terminal_size().columns or width, width)
        super().__init__(prog, width=width - 2)


class _Parser(ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, formatter_class=_Formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def main(words: list[str] | None = None) -> int:
    """Without `words`, the command is the whole process."""
    if words is not None:
        return _run(words)
    # After its one simulation a run has only to end, and the search for cycles would take up to a fifth of its time.
    gc.set_threshold(0 if sys.argv[1:2] == ["run"] else _YOUNG_OBJECTS)
    try:
        return _run(sys.argv[1:])
    finally:
        gc.freeze()  # or Python would search all its objects for cycles as it exits


def _run(words: list[str]) -> int:
    _encode_output(errors="backslashreplace")  # users' names may be in a script that the locale lacks
    try:
        try:
            with stoppable():
                return _dispatch(words)
        finally:
            sys.stdout.flush()
    except InputError as error:
        return _refuse(str(error))
    except Stopped as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        _drop_output()
        return 141
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        _drop_output()
        return _refuse("the disk is full. Make room, or send the output elsewhere.")
    except UnicodeEncodeError as error:
        if error.reason != "surrogates not allowed":  # which is how Python holds bytes that it could not decode
            raise
        return _refuse("a name is not text in this locale's encoding. Write it in UTF-8, and set PYTHONUTF8=1.")


def _refuse(message: str) -> int:
    print(f"dryserve: {message}", file=sys.stderr)
    return 2


def _drop_output() -> None:
    """Or Python would try again to flush it as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _encode_output(encoding: str | None = None, *, errors: str) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors=errors)


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"] and words[1:]:
        words = [words[1], "--help"]
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if words[0] == "--version":
        from importlib.metadata import version

        from dryserve.engines import fast

        print(f"dryserve {version('dryserve')} ({'interpreted' if fast.__file__.endswith('.py') else 'compiled'})")
        return 0
    name, *words = words
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} See dryserve --help.")
    command = import_module(f"dryserve.cli.{name}")
    parser = _Parser(f"dryserve {name}", description=COMMANDS[name])
    parser.set_defaults(takes_launch=False, json=False)
    command.add_arguments(parser)
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end], Namespace(launch=words[end + 1 :]))
    if unknown:  # only the first is quoted: the rest may be a launch command with a key in it
        hint = "; a launch command goes after `--`" if arguments.takes_launch else ""
        parser.error(f"unexpected argument {unknown[0].partition('=')[0]}{hint}")
    if arguments.launch and not arguments.takes_launch:
        parser.error(f"{name} takes no launch command. Remove the words after `--`")
    if arguments.json:
        _encode_output("utf-8", errors="backslashreplace")  # JSON is UTF-8 in every locale
    status: int = command.main(arguments)
    return status


def _overview() -> str:
    lines = [
        "usage: dryserve COMMAND [options]",
        "",
        "Predict what a vLLM or SGLang deployment does with your traffic.",
    ]
    for title, commands in _GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<11}{purpose}" for name, purpose in commands.items())]
    return "\n".join([*lines, "", f"example:\n  {_EXAMPLE}", "", _FOOTER])
