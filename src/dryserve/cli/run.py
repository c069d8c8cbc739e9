"""`dryserve run`."""

import os
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from dryserve.cli import options, scenario
from dryserve.cli.progress import progress_bar
from dryserve.errors import InputError
from dryserve.units import SECOND

if TYPE_CHECKING:
    from dryserve.network.shared.goal import GoalTrace
    from dryserve.scenario.schema import Scenario

_RESULTS = ("summary.json", "requests.csv", "report.html")


def add_arguments(parser: ArgumentParser) -> None:
    scenario.add_arguments(parser)
    parser.add_argument("--estimate", action="store_true", help="estimate in closed form, without simulating")
    options.add_json(parser, "the summary")
    parser.add_argument("--out", metavar="DIR", help=f"write {', '.join(_RESULTS)} there")
    parser.add_argument("--perfetto", metavar="FILE", help="write the first steps and requests as a trace for Perfetto")
    parser.add_argument("--goal", metavar="FILE", help="write the traffic between nodes as a GOAL trace")


def main(arguments: Namespace) -> int:
    if arguments.estimate:
        return _estimate(arguments)
    from dryserve.report.files import write_result
    from dryserve.report.terminal import format_summary
    from dryserve.simulation import run

    loaded = scenario.load(arguments)
    _prepare_files(loaded, arguments)
    goal = _goal_trace(loaded) if arguments.goal else None
    with scenario.launcher(loaded, arguments) as launcher, progress_bar("Simulating") as progress:
        result = run(loaded, progress, launcher=launcher, goal=goal)
    if goal is not None and goal.cut_at is not None:
        result.summary["notes"].append(f"The GOAL trace was full after {goal.cut_at / SECOND:.3g} s, and ends there.")
    write_result(result, arguments.out, arguments.perfetto, (arguments.goal, goal.text()) if goal else None)
    options.show(arguments, result.summary, format_summary)
    return 0


def _prepare_files(loaded: "Scenario", arguments: Namespace) -> None:
    from dryserve.files import check_apart, check_place, prepare_folder

    paths = [path for path in (arguments.perfetto, arguments.goal) if path]
    if arguments.out:
        prepare_folder(arguments.out)
        paths += [os.path.join(arguments.out, name) for name in _RESULTS]
    for path in paths:
        check_place(path)
    check_apart(paths, scenario.input_files(loaded, arguments))


def _goal_trace(loaded: "Scenario") -> "GoalTrace":
    from dryserve.network.shared.goal import GoalTrace

    if loaded.network is None or loaded.network.model == "analytic":
        raise InputError("--goal needs a fabric, and the analytic model has none. Add --set network.model=flow.")
    return GoalTrace()


def _estimate(arguments: Namespace) -> int:
    from dryserve.planning.estimate import estimate
    from dryserve.report.estimate import format_estimate

    if arguments.out or arguments.perfetto or arguments.goal:
        raise InputError("--estimate simulates no requests, so it has no files to write. Save its --json instead.")
    found = estimate(scenario.load(arguments), sample=True)
    options.show(arguments, found, format_estimate)
    return 0
