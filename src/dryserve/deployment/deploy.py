"""From a scenario to one replica: the engine's settings, the cost of its steps and the facts to show."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from dryserve.catalog.hardware import Gpu, Node, find_gpu
from dryserve.cost.base import Cost
from dryserve.cost.experts import Experts
from dryserve.cost.linear import LinearCost
from dryserve.cost.scales import Scales
from dryserve.deployment.cost import check_communication_sms, replica_cost
from dryserve.deployment.features import check_keys, image_counter, with_features
from dryserve.deployment.model import load_model, model_facts
from dryserve.deployment.node import wired, with_pcie
from dryserve.deployment.replica import Replica, typical_tokens
from dryserve.deployment.tallies import build_tallies
from dryserve.deployment.tiers import tier_links
from dryserve.deployment.vllm_offload import paired
from dryserve.engines.features.tally import Tally
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.network.keys.fabric import Fabric
from dryserve.scenario import releases
from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario, Tiers
from dryserve.units import US

if TYPE_CHECKING:
    from dryserve.deployment.trust import Evidence

Settings = VllmSettings | SglangSettings


class Deployment(Struct, frozen=True, kw_only=True):
    settings: Settings
    cost: Cost
    replica: Replica
    node: Node  # as far as one replica uses it, where a file places the ranks
    fabric: Fabric  # with its model and its links' rate set
    lockstep: bool  # whether its data-parallel ranks take every step together
    shares_storage: bool  # whether replicas share a storage tier
    gpus: int  # of one replica
    kv_tokens: int  # as the engine's log prints it
    notes: list[str]
    facts: dict[str, Any]  # JSON-ready, for every result
    evidence: "Evidence | None" = None  # what its profile rests on
    scales: Scales = Scales()
    experts: Experts | None = None
    tallies: Callable[[], list[Tally]] | None = None  # for one more scheduler
    image_tokens: Callable[[int, int], int] | None = None  # for a width and height; None if it takes no images

    def physical_cost(self, scales: Scales) -> Cost:
        """With other factors in place of its own, and in closed form even under `network.gpu`."""
        return replica_cost(
            self.replica, self.node, self.settings, scales, link_us=self.fabric.link_us, experts=self.experts
        )


def deploy(scenario: Scenario, scales: Scales | None = None, prefills: bool = False) -> Deployment:
    """`scales` stand in for the scenario's profile. `prefills` says that it is for the prefill pool."""
    command = paired(scenario.serve) if scenario.prefill else scenario.serve
    gpu = find_gpu(scenario.gpu)
    node, fabric = wired(gpu, scenario.node, scenario.network)
    fabric = with_pcie(fabric, gpu)
    replica = _replica(scenario, command, gpu, prefills)
    settings, kv_tokens = _start_engine(scenario, replica, node, prefills)
    lockstep = replica.layout.shares_experts and (command.engine == "sglang" or replica.model.has_experts)
    if fabric.placement is not None:
        from dryserve.deployment.placement_file import as_placed

        node, fabric = as_placed(scenario, replica, node, fabric, prefills)
    evidence = None
    if scenario.profile is not None and scales is None:
        from dryserve.deployment.profiles import apply_profile

        scales, evidence = apply_profile(scenario.profile, replica)
    scales = scales or Scales()
    cost = _cost(scenario, replica, node, fabric, settings, scales)
    if not (scenario.prefill or prefills):
        check_communication_sms(fabric, [replica])
    if scenario.predictor != "physical":
        from dryserve.deployment.predictors import other_predictor

        cost, evidence = other_predictor(scenario, replica, cost, lockstep), None
    stores = bool(command.flags.get("hicache_storage_backend"))
    return Deployment(
        settings=settings,
        cost=cost,
        replica=replica,
        node=node,
        fabric=fabric,
        lockstep=lockstep,
        shares_storage=stores and (scenario.tiers or Tiers()).storage_shared,
        gpus=replica.layout.gpus,
        kv_tokens=kv_tokens,
        notes=replica.notes + replica.limits(node),
        facts={"gpu": gpu.name, "node": structs.asdict(node), "model": model_facts(replica.model)},
        evidence=evidence,
        scales=scales,
        experts=scenario.experts,
        tallies=build_tallies(scenario, replica, node, settings, scales, cost),
        image_tokens=image_counter(replica),
    )


def _rules(command: Command) -> ModuleType:
    """`vllm.py` or `sglang.py`, of which a run imports only its own."""
    return import_module(f"dryserve.deployment.{command.engine}")


def _replica(scenario: Scenario, command: Command, gpu: Gpu, prefills: bool) -> Replica:
    model, layout = load_model(command, gpu), _rules(command).layout(command)
    typical = typical_tokens(scenario.workload)
    replica = Replica(command, model, gpu, layout, scenario.kv_tokens, notes=[], typical_tokens=typical)
    replica = with_features(replica, scenario)
    if not prefills:
        check_keys(scenario, replica)
    replica.check()
    return replica


def _start_engine(scenario: Scenario, replica: Replica, node: Node, prefills: bool) -> tuple[Settings, int]:
    """Its settings, and the tokens of its KV pool."""
    engine = _rules(replica.command)
    settings, kv_tokens = engine.start(replica)
    replica.notes.extend(releases.notes(replica.command))
    settings = structs.replace(settings, features=replica.features)
    if scenario.prefill and not prefills and isinstance(settings, SglangSettings) and settings.hybrid:
        from dryserve.deployment.sglang_hybrid import note_one_pool

        note_one_pool(replica, "On the decode side")
    engine.check_tiers(scenario)
    return engine.with_tiers(settings, replica, tier_links(scenario, replica, node)), kv_tokens


def _cost(scenario: Scenario, replica: Replica, node: Node, fabric: Fabric, settings: Settings, scales: Scales) -> Cost:
    if (time := scenario.step_time) is not None:
        return LinearCost(*(round(us * US) for us in (time.base_us, time.token_us, time.context_us, time.host_us)))
    return replica_cost(
        replica, node, settings, scales, link_us=fabric.link_us, experts=scenario.experts, fabric=fabric
    )
