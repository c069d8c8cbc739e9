"""`dryserve sweep`."""

from argparse import Namespace

from dryserve.cli import search
from dryserve.cli.search import add_arguments as add_arguments


def main(arguments: Namespace) -> int:
    from dryserve.planning.sweep import sweep
    from dryserve.report.search import format_sweep

    return search.main(sweep, format_sweep, arguments)
