"""The typed scenario."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from dryserve.cluster.routers.settings import RouterSpec
from dryserve.cost.experts import Experts
from dryserve.cost.extras_keys import EncoderKeys, LoraKeys, StructuredOutput
from dryserve.network.keys.fabric import ServingFabric
from dryserve.scenario.command import Command
from dryserve.workload.spec import Slo as Slo
from dryserve.workload.spec import WorkloadSpec

Microseconds = Annotated[float, Meta(ge=0, le=1e9)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Amount = Annotated[float, Meta(ge=1e-6, le=1e12)]
Replicas = Annotated[int, Meta(ge=1, le=100_000)]
Rate = Annotated[float, Meta(ge=0, le=1)]


class StepTime(Struct, frozen=True, forbid_unknown_fields=True):
    base_us: Microseconds = 0
    token_us: Microseconds = 0
    context_us: Microseconds = 0
    host_us: Microseconds = 0


class StepTable(Struct, frozen=True, forbid_unknown_fields=True):
    steps: str  # a file of measured steps


class Tiers(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The hardware under the cache tiers that the launch command turns on."""

    host_gb_s: Amount | None = None  # for each GPU
    storage_gb: Amount | None = None
    storage_gb_s: Amount | None = None
    storage_latency_ms: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    storage_shared: bool = True


class SpeculationKeys(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One rate is a draft's chance once those before it are accepted. A list has shares of all steps, as vLLM logs."""

    acceptance: Rate | Annotated[list[Rate], Meta(min_length=1, max_length=256)] | None = None
    accept_length: Annotated[float, Meta(ge=1, le=257)] | None = None
    at_depth: Annotated[int, Meta(ge=1, le=256)] | None = None  # the drafts with which that was measured

    def __post_init__(self) -> None:
        if (self.acceptance is None) == (self.accept_length is None):
            raise ValueError("give one of acceptance and accept_length")
        if self.at_depth is not None and self.accept_length is None:
            raise ValueError("at_depth goes with accept_length")
        if isinstance(self.acceptance, list) and self.acceptance != sorted(self.acceptance, reverse=True):
            raise ValueError("each rate of acceptance is a share of all steps, as vLLM logs it, so none may rise")


class Prefill(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is left out is as for the decode pool."""

    replicas: Replicas = 1
    serve: Command | None = None
    gpu: str | dict[str, Any] | None = None
    router: RouterSpec | None = None


class Event(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    at_s: Seconds
    join: Replicas | None = None  # so many new replicas
    drain: Annotated[int, Meta(ge=0)] | None = None  # a replica's number
    fail: Annotated[int, Meta(ge=0)] | None = None
    for_s: Seconds | None = None  # after which a failed replica comes back

    def __post_init__(self) -> None:
        if [self.join, self.drain, self.fail].count(None) != 2:
            raise ValueError("an event has one of join, drain and fail")
        if self.for_s is not None and self.fail is None:
            raise ValueError("for_s goes with fail")


class Scenario(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Its paths are absolute."""

    gpu: str | dict[str, Any]
    node: dict[str, Any] = {}
    serve: Command
    scheduler: Literal["fast", "real"] = "fast"
    kv_tokens: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    replicas: Replicas = 1
    router: RouterSpec = "round-robin"
    prefill: Prefill | None = None
    tiers: Tiers | None = None
    network: ServingFabric | None = None  # with its model chosen
    experts: Experts | None = None
    speculation: SpeculationKeys | None = None
    lora: LoraKeys | None = None
    encoder: EncoderKeys | None = None
    structured_output: StructuredOutput | None = None
    events: Annotated[list[Event], Meta(max_length=10_000)] = []
    retry_s: Seconds = 1.0
    workload: WorkloadSpec | None = None
    step_time: StepTime | None = None
    profile: str | None = None
    predictor: Literal["physical", "aiconfigurator"] | StepTable = "physical"
    slo: Slo | None = None
    prices: dict[str, Annotated[float, Meta(gt=0, le=1e6)]] = {}  # dollars a GPU-hour, by the GPU's name
    owned_gpus: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
