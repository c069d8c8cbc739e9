"""`dryserve explain`."""

from argparse import ArgumentParser, Namespace

from dryserve.cli import options, scenario
from dryserve.cli.progress import progress_bar


def add_arguments(parser: ArgumentParser) -> None:
    scenario.add_arguments(parser)
    parser.add_argument("--request", type=int, metavar="N", help="say where this request's time went")
    options.add_json(parser, "the findings")


def main(arguments: Namespace) -> int:
    from dryserve.planning.explain import explain
    from dryserve.planning.one_request import explain_request
    from dryserve.report.explanation import format_explanation, format_request

    scenario.export_environment(arguments)
    if arguments.request is None:
        with progress_bar("Trying remedies") as progress:
            found = explain(*scenario.source(arguments), progress)
    else:
        found = explain_request(scenario.load(arguments), arguments.request)
    options.show(arguments, found, format_explanation if arguments.request is None else format_request)
    return 0
