"""`dryserve plan`."""

from argparse import Namespace

from dryserve.cli import search
from dryserve.cli.search import add_arguments as add_arguments


def main(arguments: Namespace) -> int:
    from dryserve.planning.plan import plan
    from dryserve.report.search import format_search

    return search.main(plan, format_search, arguments)
