"""`dryserve plan`."""

from argparse import Namespace

from dryserve.cli import search
from dryserve.cli.search import add_arguments as add_arguments


def main(arguments: Namespace) -> int:
    from dryserve.planning.plan import plan

    return search.main(plan, arguments)
