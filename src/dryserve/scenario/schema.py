"""The typed scenario."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from dryserve.scenario.command import Command
from dryserve.workload.spec import WorkloadSpec

Microseconds = Annotated[float, Meta(ge=0, le=1e9)]
Milliseconds = Annotated[float, Meta(gt=0, le=1e9)]


class StepTime(Struct, frozen=True, forbid_unknown_fields=True):
    base_us: Microseconds = 0
    token_us: Microseconds = 0
    context_us: Microseconds = 0
    host_us: Microseconds = 0


class StepTable(Struct, frozen=True, forbid_unknown_fields=True):
    steps: str  # a file of measured steps


class Slo(Struct, frozen=True, forbid_unknown_fields=True):
    ttft_ms: Milliseconds | None = None
    tpot_ms: Milliseconds | None = None
    e2e_ms: Milliseconds | None = None
    attainment: Annotated[float, Meta(gt=0, le=1)] = 0.9


class Scenario(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Its paths are absolute."""

    gpu: str | dict[str, Any]
    node: dict[str, Any] = {}
    serve: Command
    scheduler: Literal["fast", "real"] = "fast"
    kv_tokens: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    replicas: Annotated[int, Meta(ge=1, le=100_000)] = 1
    router: Literal["round-robin"] = "round-robin"
    workload: WorkloadSpec | None = None
    step_time: StepTime | None = None
    profile: str | None = None
    predictor: Literal["physical", "aiconfigurator"] | StepTable = "physical"
    slo: Slo | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
