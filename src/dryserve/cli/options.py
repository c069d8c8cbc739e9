"""The options that several commands share, so that each has one name and one meaning."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any


def add_set(parser: ArgumentParser, examples: str) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=f"set a key: {examples}")


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", dest="set", action="append", type=_seed, metavar="N", help="short for --set seed=N")


def _seed(text: str) -> str:
    if not text.isdecimal():
        raise ArgumentTypeError("give a whole number, such as 7")
    return f"seed={text}"


def add_launch(parser: ArgumentParser, usage: str) -> None:
    """Without this, a command refuses words after `--`."""
    parser.usage = f"%(prog)s {usage} [options] [-- LAUNCH COMMAND]"
    parser.set_defaults(takes_launch=True)


def add_json(parser: ArgumentParser, what: str) -> None:
    parser.add_argument("--json", action="store_true", help=f"print {what} as JSON")


def overrides(arguments: Namespace, short_forms: dict[str, str | None] | None = None) -> dict[str, Any]:
    """The keys that the launch command, options such as `--gpu`, and then `--set` give."""
    from dryserve.scenario.draft import parse_override

    launch = arguments.launch[0] if len(arguments.launch) == 1 else arguments.launch  # one word is a quoted command
    given = {key: value for key, value in {**(short_forms or {}), "serve": launch}.items() if value}
    return given | dict(map(parse_override, arguments.set))


def show(arguments: Namespace, result: Any, as_text: Callable[[Any], str]) -> None:
    from dryserve.files import to_json

    sys.stdout.write(to_json(result) if arguments.json else as_text(result))
