"""What `sweep`, `plan` and `capacity` have in common."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dryserve.cli import options, scenario, workers

if TYPE_CHECKING:
    from dryserve.planning.workers import Workers
    from dryserve.scenario.load import Source

Search = Callable[["Source", "Workers"], dict[str, Any]]


def add_arguments(parser: ArgumentParser, out: bool = True) -> None:
    scenario.add_arguments(parser)
    workers.add_arguments(parser)
    options.add_json(parser, "the result")
    if out:
        parser.add_argument("--out", metavar="DIR", help="write search.json and report.html there")


def find(search: Search, arguments: Namespace) -> dict[str, Any]:
    from dryserve.scenario.load import Source

    scenario.export_environment(arguments)
    source = Source(*scenario.source(arguments))
    path = os.path.abspath(arguments.scenario or ".")
    with workers.open_workers(arguments, repr([search.__name__, path, arguments.set, arguments.launch])) as opened:
        return search(source, opened)


def main(search: Search, as_text: Callable[[dict[str, Any]], str], arguments: Namespace) -> int:
    from dryserve.files import prepare_folder, to_json, write_files

    if arguments.out:
        prepare_folder(arguments.out)
    found = find(search, arguments)
    if arguments.out:
        from dryserve.report.page import render
        from dryserve.report.search_page import search_page

        files = {"search.json": [to_json(found)], "report.html": render(search_page(found))}
        write_files({os.path.join(arguments.out, name): lines for name, lines in files.items()})
    options.show(arguments, found, as_text)
    return 0
