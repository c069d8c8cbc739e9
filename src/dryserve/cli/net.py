"""`dryserve net`."""

import gc
from argparse import ArgumentParser, Namespace

from dryserve.cli import options
from dryserve.cli.progress import progress_bar
from dryserve.runtime import hot_section


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("flows", metavar="FLOWS", help="a GOAL file, or a connection matrix of htsim")
    parser.add_argument("--fabric", metavar="FILE", help="the network's keys, as YAML (default: a star of 400G links)")
    options.add_set(parser, "oversubscription=4, transport=dcqcn")
    options.add_seed(parser)
    options.add_json(parser, "the summary")


def main(arguments: Namespace) -> int:
    with hot_section():  # the imports too, which take longer than most runs
        _report(arguments)
        gc.freeze()  # or leaving would search all that for cycles
    return 0


def _report(arguments: Namespace) -> None:
    from dryserve.network.schedules.flows import read_flows
    from dryserve.network.schedules.run import run_schedule
    from dryserve.report.network import format_network
    from dryserve.scenario.fabric import read_fabric

    fabric = read_fabric(arguments.fabric or {}, options.overrides(arguments))
    schedule = read_flows(arguments.flows)
    with progress_bar("Simulating") as progress:
        summary = run_schedule(schedule, fabric, progress)
    options.show(arguments, summary, format_network)
