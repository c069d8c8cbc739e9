"""The typed scenario."""

from typing import Any

from msgspec import Struct

from dryserve.scenario.command import Command
from dryserve.workload.spec import WorkloadSpec


class StepTime(Struct, frozen=True, forbid_unknown_fields=True):
    base_us: float = 0
    token_us: float = 0
    context_us: float = 0
    host_us: float = 0


class Slo(Struct, frozen=True, forbid_unknown_fields=True):
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    attainment: float = 0.9


class Scenario(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Its paths are absolute."""

    gpu: str | dict[str, Any]
    node: dict[str, Any] = {}
    serve: Command
    kv_tokens: int | None = None
    replicas: int = 1
    workload: WorkloadSpec | None = None
    step_time: StepTime | None = None
    slo: Slo | None = None
    seed: int = 0
