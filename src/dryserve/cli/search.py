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

_RESULTS = ("search.json", "report.html")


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
    from dryserve.files import check_apart, check_place, prepare_folder, to_json, write_files

    paths = [os.path.join(arguments.out, name) for name in _RESULTS] if arguments.out else []
    if paths:
        prepare_folder(arguments.out)
        check_apart(paths, [arguments.scenario or ""])
    for path in paths:
        check_place(path)
    found = find(search, arguments)
    if paths:
        from dryserve.report.page import render
        from dryserve.report.search_page import search_page

        write_files(dict(zip(paths, ([to_json(found)], render(search_page(found))), strict=True)))
    options.show(arguments, found, as_text)
    return 0
