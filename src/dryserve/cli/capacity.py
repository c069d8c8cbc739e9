"""`dryserve capacity`."""

import sys
from argparse import ArgumentParser, Namespace

from dryserve.cli import search


def add_arguments(parser: ArgumentParser) -> None:
    search.add_arguments(parser, out=False)


def main(arguments: Namespace) -> int:
    from dryserve.planning.capacity import capacity
    from dryserve.report.files import to_json
    from dryserve.report.search import format_capacity

    found = search.find(capacity, arguments)
    sys.stdout.write(to_json(found) if arguments.json else format_capacity(found))
    return 0
