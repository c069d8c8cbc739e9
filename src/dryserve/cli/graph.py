"""`dryserve graph`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from dryserve.cli import options, scenario
from dryserve.errors import InputError

if TYPE_CHECKING:
    from dryserve.cost.graph.tasks import Graph, Timeline

_MOST_TOKENS = 1 << 20
_MOST_CONTEXT = 1 << 24
_CONTEXT = 1024


def add_arguments(parser: ArgumentParser) -> None:
    scenario.add_arguments(parser, simulates=False)
    options.add_launch(parser, "STEP.json [--json]\n       %(prog)s [SCENARIO] [--decode N] [--prefill T]")
    parser.add_argument("--decode", type=int, metavar="N", help="requests that decode, on each data-parallel rank")
    parser.add_argument("--context", type=int, metavar="C", help=f"the tokens of each of those (default: {_CONTEXT})")
    parser.add_argument("--prefill", type=int, metavar="T", help="the tokens of a prompt, on each data-parallel rank")
    parser.add_argument("--out", metavar="FILE", help="save the graph as JSON, which this command can replay")
    options.add_json(parser, "the summary")


def main(arguments: Namespace) -> int:
    from dryserve.report.graph import format_graph, summarise

    builds = arguments.decode is not None or arguments.prefill is not None
    summary = summarise(*(_build(arguments) if builds else _replay(arguments)))
    options.show(arguments, summary, format_graph)
    return 0


def _replay(arguments: Namespace) -> tuple["Graph", "Timeline"]:
    from dryserve.cost.graph.file import replay

    path = arguments.scenario
    others = (arguments.gpu, arguments.trace, arguments.set, arguments.launch, arguments.out, arguments.context)
    if path is None or path.lower().endswith((".yaml", ".yml")) or any(others):
        raise InputError(
            "Say which step of a scenario to build, with --decode N or --prefill T, "
            "or give only a saved graph, as in: dryserve graph step.json"
        )
    return replay(path)


def _check(arguments: Namespace) -> None:
    for name, most in (("decode", _MOST_TOKENS), ("prefill", _MOST_TOKENS), ("context", _MOST_CONTEXT)):
        if (count := getattr(arguments, name)) is not None and not 1 <= count <= most:
            raise InputError(f"--{name} is {count}. Give a number from 1 to {most:,}.")
    if arguments.context and not arguments.decode:
        raise InputError("--context is that of requests that decode. Add --decode N, or remove it.")


def _build(arguments: Namespace) -> tuple["Graph", "Timeline"]:
    from msgspec import structs

    from dryserve.cost.base import Batch
    from dryserve.cost.graph.cost import GraphCost
    from dryserve.cost.graph.file import graph_text
    from dryserve.cost.graph.run import run_graph
    from dryserve.deployment.deploy import deploy
    from dryserve.files import check_apart, write_files
    from dryserve.network.keys.fabric import ServingFabric
    from dryserve.network.keys.gpu import GpuParts

    _check(arguments)
    loaded = scenario.load(arguments)
    check_apart([arguments.out] if arguments.out else [], scenario.input_files(loaded, arguments))
    network = loaded.network or ServingFabric(model="analytic")
    cost = deploy(structs.replace(loaded, network=structs.replace(network, gpu=network.gpu or GpuParts()))).cost
    if not isinstance(cost, GraphCost):
        raise InputError("Only a plain step has a graph. Remove step_time, predictor and any speculative decoding.")
    batch = Batch(cost.window)
    for _ in range(arguments.decode or 0):
        batch.add(1, arguments.context or _CONTEXT)
    if arguments.prefill:
        batch.add(arguments.prefill, arguments.prefill)
    graph = cost.graph([batch])
    if arguments.out:
        write_files({arguments.out: [graph_text(graph, cost.box)]})
    return graph, run_graph(graph, cost.box)
