"""The arguments by which any command is given a scenario."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dryserve.cli import options
from dryserve.errors import InputError

if TYPE_CHECKING:
    from dryserve.engines.real.launcher import Launcher
    from dryserve.scenario.schema import Scenario


def add_arguments(parser: ArgumentParser, simulates: bool = True) -> None:
    options.add_launch(parser, "[SCENARIO]")
    parser.add_argument("scenario", nargs="?", metavar="SCENARIO", help="a YAML file; the options below override it")
    parser.add_argument("--gpu", metavar="NAME", help="the GPU, such as h100-sxm")
    parser.add_argument("--trace", metavar="PATH", help="a trace file or folder")
    options.add_set(parser, "replicas=4, workload.rate=20, serve.max-num-seqs=64")
    if simulates:
        options.add_seed(parser)
        parser.add_argument("--environment", metavar="PATH", help="a Python environment with the real engine in it")


def load(arguments: Namespace) -> "Scenario":
    from dryserve.scenario.load import load_scenario

    return load_scenario(*source(arguments))


def source(arguments: Namespace) -> tuple[str | dict[str, Any], dict[str, Any]]:
    """The scenario's file, or nothing, and the overrides."""
    overrides = options.overrides(arguments, {"gpu": arguments.gpu, "workload.trace": arguments.trace})
    if arguments.scenario is None and "serve" not in overrides:
        raise InputError(
            "Give a scenario file, or a launch command after `--`, as in: "
            "dryserve run --gpu h100-sxm --trace monday.jsonl -- vllm serve Qwen/Qwen3-8B"
        )
    return {} if arguments.scenario is None else arguments.scenario, overrides


def input_files(scenario: "Scenario", arguments: Namespace) -> list[str]:
    """Those that a result could be mistaken for, and replace."""
    workload, network = scenario.workload, scenario.network
    paths = [arguments.scenario, scenario.profile, getattr(scenario.predictor, "steps", None)]
    if workload:
        paths += [one.trace for one in (workload, *(workload.classes or {}).values())]
    if network:
        paths += [network.placement, network.topology_file]
    return [path for path in paths if path]


def launcher(scenario: "Scenario", arguments: Namespace) -> "AbstractContextManager[Launcher | None]":
    if scenario.scheduler != "real":
        return nullcontext()
    from dryserve.engines.real.launcher import Launcher

    return Launcher(scenario.serve.engine, arguments.environment)


def export_environment(arguments: Namespace) -> None:
    """For commands whose many runs each start the real engine themselves, perhaps in other processes."""
    if arguments.environment:
        from dryserve.engines.real.environments import recipes, variable

        os.environ.update({variable(engine): arguments.environment for engine in recipes()})
