"""Builds a scenario's replicas: fast or real schedulers, alone or as data-parallel ranks.

Each part is imported by the run that needs it, which keeps start-up short.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

from dryserve.deployment.deploy import Deployment
from dryserve.engines.base import Engine
from dryserve.engines.features.acceptance import Acceptance
from dryserve.engines.server import Server
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.errors import InputError
from dryserve.metrics.results import Results
from dryserve.scenario.schema import Scenario

if TYPE_CHECKING:
    from dryserve.engines.networked import Runner
    from dryserve.engines.real.launcher import Launcher

_MOST_REAL_SCHEDULERS = 64

WHOLE, PREFILL, DECODE = "both", "prefill", "decode"  # what a replica does, as routers name it

Schedulers = Callable[[int, int], Server]  # from a replica's number and a seed
Runners = Callable[[int | None], "Runner | None"]  # for the steps of one data-parallel rank, or of all in lockstep


def replicas_ever(scenario: Scenario) -> int:
    return scenario.replicas + sum(event.join or 0 for event in scenario.events)


def start_replica(
    replica: int, deployment: Deployment, scheduler: Schedulers, seed: int, runners: Runners | None = None
) -> Engine:
    layout, drafts = deployment.replica.layout, deployment.settings.features.speculation
    by_load = deployment.replica.command.engine == "vllm"
    ranks = [scheduler(replica, seed << 32 | replica << 12 | rank) for rank in range(layout.schedulers)]
    for rank in ranks:
        rank.make_tallies = deployment.tallies
        rank.asks_to_decode = deployment.lockstep and not by_load and drafts is not None
        rank.acceptance = None if drafts is None else Acceptance(drafts)
    if len(ranks) == 1 and not deployment.lockstep and runners is None:
        return ranks[0]
    return _lead(ranks, deployment, by_load, runners)


def _lead(ranks: list[Server], deployment: Deployment, by_load: bool, runners: Runners | None) -> Engine:
    from dryserve.engines.data_parallel import DataParallel, Independent, Lockstep
    from dryserve.engines.networked import Networked

    cost, stages = deployment.cost, deployment.replica.layout.pp
    if deployment.lockstep:
        if runner := runners and runners(None):
            return Networked(ranks, by_load, cost, stages, runner)
        return Lockstep(ranks, by_load, cost, stages)
    if runners is None and not deployment.shares_storage:
        return Independent(ranks, by_load)
    drivers: list[Engine] = [
        Networked([rank], by_load, cost, stages, runner) if (runner := runners and runners(number)) else rank
        for number, rank in enumerate(ranks)
    ]
    return DataParallel(ranks, by_load, drivers) if len(ranks) > 1 else drivers[0]


def fast_schedulers(deployment: Deployment, results: Results, role: str, spans: bool) -> Schedulers:
    settings = deployment.settings
    if isinstance(settings, VllmSettings):
        from dryserve.engines.vllm.build import VllmBuilder

        make: Callable[..., Any] = VllmBuilder(settings).engine
    else:
        from dryserve.engines.sglang.build import SglangBuilder

        make = SglangBuilder(settings).engine

    def build(replica: int, seed: int) -> Server:
        engine = make(replica, results, deployment.cost, seed, spans, role == DECODE)
        engine.hands_over = role == PREFILL
        if engine.hands_over and isinstance(settings, VllmSettings):
            engine.connect()
        return cast(Server, engine)

    return build


def real_schedulers(
    scenario: Scenario,
    deployment: Deployment,
    results: Results,
    launcher: "Launcher | None",
    stack: ExitStack,
) -> Schedulers:
    """Their processes end when the stack closes."""
    from dryserve.deployment.real import real_setup
    from dryserve.engines.real.engine import RealEngine
    from dryserve.engines.real.launcher import Launcher
    from dryserve.engines.real.token_ids import TokenIds
    from dryserve.engines.sglang.build import SglangBuilder
    from dryserve.engines.sglang.door import SglangDoor
    from dryserve.engines.sglang.speculation import is_eagle
    from dryserve.engines.vllm.door import VllmDoor

    if replicas_ever(scenario) * deployment.replica.layout.schedulers > _MOST_REAL_SCHEDULERS:
        raise InputError(
            f"scheduler: real starts a process for each replica or data-parallel rank, at most {_MOST_REAL_SCHEDULERS}."
        )
    started = launcher or stack.enter_context(Launcher(scenario.serve.engine))
    settings = deployment.settings
    door = VllmDoor(settings) if isinstance(settings, VllmSettings) else SglangDoor(settings)
    sglang = None if isinstance(settings, VllmSettings) else SglangBuilder(settings)

    def build(replica: int, seed: int) -> Server:
        setup = real_setup(deployment, seed, started.folder)
        links = None if sglang is None else sglang.links()
        ids = TokenIds(sglang is not None and is_eagle(settings.features.speculation))
        engine = RealEngine(replica, results, deployment.cost, door, started, setup, links, ids)
        stack.callback(engine.close)
        return engine

    return build
