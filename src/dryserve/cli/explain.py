"""`dryserve explain`."""

import sys
from argparse import ArgumentParser, Namespace

from dryserve.cli import scenario
from dryserve.cli.progress import progress_bar


def add_arguments(parser: ArgumentParser) -> None:
    scenario.add_arguments(parser)
    parser.add_argument("--request", type=int, metavar="N", help="say where this request's time went")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def main(arguments: Namespace) -> int:
    from dryserve.planning.explain import explain, explain_request
    from dryserve.report.explanation import format_explanation, format_request
    from dryserve.report.files import to_json

    if arguments.request is None:
        with progress_bar("Trying remedies") as progress:
            found = explain(*scenario.source(arguments), progress)
    else:
        found = explain_request(scenario.load(arguments), arguments.request)
    as_text = format_explanation if arguments.request is None else format_request
    sys.stdout.write(to_json(found) if arguments.json else as_text(found))
    return 0
