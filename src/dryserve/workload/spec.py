"""The scenario's `workload` keys."""

from msgspec import Struct


class WorkloadSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    trace: str | None = None
