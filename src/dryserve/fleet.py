"""Puts a scenario's pools, routers and schedule together as the service that clients call."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from dryserve.cluster.changes import DRAIN, FAIL, JOIN, Change
from dryserve.cluster.clock import Clock
from dryserve.cluster.pool import Pool
from dryserve.cluster.routers.base import Router
from dryserve.cluster.routers.build import build_router
from dryserve.cluster.routers.settings import Caches, RouterSpec
from dryserve.cluster.samples import Sampling
from dryserve.cluster.service import Service
from dryserve.deployment.cost import check_communication_sms
from dryserve.deployment.deploy import Deployment, deploy
from dryserve.engines.base import Engine
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.errors import InputError
from dryserve.metrics.results import Discarded, Results
from dryserve.replicas import DECODE, PREFILL, WHOLE, Runners, replicas_ever
from dryserve.scenario.schema import Scenario
from dryserve.units import SECOND

if TYPE_CHECKING:
    from dryserve.network.shared.goal import GoalTrace

Start = Callable[[int, Runners | None], Engine]  # from a replica's number
Starter = Callable[[Deployment, Results, str], Start]  # given a role


class Fleet:
    """`own_router` is one that the user gave to `simulate`. `goal` takes down what crosses the fabric."""

    def __init__(
        self,
        scenario: Scenario,
        deployment: Deployment,
        results: Results,
        starter: Starter,
        own_router: object,
        goal: "GoalTrace | None" = None,
    ) -> None:
        self.clock = Clock()
        self.prefill = deploy_prefill(scenario, deployment)
        changes, most = scheduled_changes(scenario)
        self.gpus = most * deployment.gpus
        self.wiring = None
        if deployment.fabric.chosen_model != "analytic":
            from dryserve.wiring import Wiring

            self.wiring = Wiring(scenario, deployment, self.prefill, replicas_ever(scenario), self.clock, goal)
        self._scenario, self._results, self._starter, self._own_router = scenario, results, starter, own_router
        role = WHOLE if self.prefill is None else DECODE
        pool = self._pool(deployment, role, scenario.replicas, self._router(deployment, role, None), results)
        pool.sampling = Sampling(self.clock, results, scenario.serve.engine == "sglang" and role == WHOLE)
        # Replicas that share storage or a fabric must take their turns in order of time.
        pool.ordered = pool.ordered or deployment.shares_storage or self.wiring is not None
        self.service = Service(pool) if self.prefill is None else self._pair(self.prefill, deployment, pool)
        for at_s, kind, number in changes:
            change = Change(kind, number, self.service, results, round(scenario.retry_s * SECOND))
            self.clock.set(change, round(at_s * SECOND))

    def _router(self, deployment: Deployment, role: str, named: RouterSpec | None) -> Router:
        """`named` is the pool's own choice."""
        if self._own_router is not None and named is None:
            from dryserve.cluster.routers.own import OwnRouter

            return OwnRouter(self._own_router, role)
        settings = deployment.settings
        if isinstance(settings, VllmSettings):
            page_size, host_tier = settings.block_size, settings.host_blocks > 0
        else:
            page_size, host_tier = settings.page_size, settings.hicache is not None
        caches = Caches(page_size, deployment.kv_tokens, host_tier, deployment.shares_storage)
        return build_router(named or self._scenario.router, self._scenario.seed, caches, role)

    def _pool(self, deployment: Deployment, role: str, replicas: int, router: Router, results: Results) -> Pool:
        start, prefills, wiring = self._starter(deployment, results, role), role == PREFILL, self.wiring

        def started(number: int) -> Engine:
            if wiring is None:
                return start(number, None)
            engine = start(number, partial(wiring.runner, prefills, number))
            wiring.attach(prefills, number, engine)
            return engine

        return Pool(self.clock, router, started, replicas, prefills)

    def _pair(self, prefill: Deployment, decode: Deployment, decoders: Pool) -> Service:
        from dryserve.cluster.carrier import Carrier
        from dryserve.cluster.disaggregated import Disaggregated
        from dryserve.deployment.transfer import PortTransfers

        scenario, side = self._scenario, self._scenario.prefill
        assert side is not None
        self.gpus += side.replicas * prefill.gpus
        router = self._router(prefill, PREFILL, side.router)
        prefillers = self._pool(prefill, PREFILL, side.replicas, router, Discarded(self._results))
        if self.wiring is None:
            ports = PortTransfers(scenario, prefill, decode, self.gpus)
            carrier, send = Carrier(self.clock, ports.network), ports.send
        else:
            carrier, send = self.wiring.carrier, self.wiring.send
        return Disaggregated(prefillers, decoders, carrier, send, scenario.serve.engine == "sglang", self._results)


def deploy_prefill(scenario: Scenario, decode: Deployment) -> Deployment | None:
    side = scenario.prefill
    if side is None:
        return None
    if scenario.scheduler == "real":
        raise InputError("scheduler: real does not run a separate prefill pool. Use scheduler: fast with `prefill`.")
    if decode.replica.layout.pp > 1:
        raise InputError("A decode pool cannot have pipeline stages. Keep those for the command in prefill.serve.")
    changed = {key: value for key in ("serve", "gpu") if (value := getattr(side, key)) is not None}
    if changed:  # a pool size from a log is the decode side's
        changed["kv_tokens"] = None
    if side.gpu is not None:
        changed["profile"] = None
    prefill = deploy(structs.replace(scenario, **changed), prefills=True)
    check_communication_sms(prefill.fabric, [prefill.replica, decode.replica])
    if prefill.replica.command.engine != scenario.serve.engine:
        raise InputError("prefill.serve and serve name different engines, which cannot exchange KV. Use one for both.")
    if prefill.replica.model.parameters() != decode.replica.model.parameters():
        raise InputError("prefill.serve and serve name different models. Use one for both.")
    return prefill


def scheduled_changes(scenario: Scenario) -> tuple[list[tuple[float, int, int]], int]:
    """(when, kind, replica) in order of time, and the most replicas that serve at once."""
    numbered = scenario.replicas
    changes: list[tuple[float, int, int]] = []
    for event in sorted(scenario.events, key=lambda event: event.at_s):
        number = event.drain if event.fail is None else event.fail
        if number is None:
            changes += [(event.at_s, JOIN, numbered + new) for new in range(event.join or 0)]
            numbered += event.join or 0
        elif number >= numbered:
            raise InputError(f"events: at {event.at_s:g} s there is no replica {number}. They are 0 to {numbered - 1}.")
        else:
            changes.append((event.at_s, DRAIN if event.fail is None else FAIL, number))
            if event.for_s is not None:
                changes.append((event.at_s + event.for_s, JOIN, number))
    changes.sort(key=lambda change: change[0])
    serving, most = set(range(scenario.replicas)), scenario.replicas
    for at_s, kind, number in changes:
        if kind == JOIN and number in serving:
            raise InputError(f"events: the failures of replica {number} overlap before {at_s:g} s. Make them one.")
        (serving.add if kind == JOIN else serving.discard)(number)
        most = max(most, len(serving))
    return changes, most
