"""The scenario's `workload` keys."""

from math import inf
from typing import Annotated, Literal

from msgspec import Meta, Struct

from dryserve.errors import did_you_mean
from dryserve.workload.limits import MAX_PRIORITY, MAX_REQUESTS, MAX_SPAN_NS, MAX_TOKENS

Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Count = Annotated[int, Meta(ge=1, le=MAX_REQUESTS)]
Positive = Annotated[float, Meta(gt=0)]
Priority = Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SPAN_NS / 1e9)]
Wanted = str | bool | int | float | None

_CLIENT_ROLES = ("priority", "routing_key", "timeout")
ROLES = ("arrival", "end", "duration", "input", "output", "cached", "session", "class", "hash_ids", *_CLIENT_ROLES)
_ROLE_NAMES = {role: role for role in ROLES} | {f"{role}_tokens": role for role in ("input", "output", "cached")}
_SYNTHETIC_KEYS = ("requests", "input_tokens", "output_tokens")
_TRACE_KEYS = ("block_size", "speedup", "limit", "columns", "time_unit", "where")


def _role(name: str) -> str | None:
    return _ROLE_NAMES.get(name.lower().replace("-", "_"))


class Spread(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Lengths that are uniform from `min` to `max`, or log-normal around `median`."""

    min: Tokens | None = None
    max: Tokens | None = None
    median: Annotated[float, Meta(ge=1, le=MAX_TOKENS)] | None = None
    sigma: Annotated[float, Meta(ge=0, le=10)] | None = None

    def __post_init__(self) -> None:
        given = [key for key in self.__struct_fields__ if getattr(self, key) is not None]
        if given not in (["min", "max"], ["median", "sigma"]):
            raise ValueError("give a number, {min, max} or {median, sigma}")
        if self.min and self.max and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")


class SharedPrefix(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    groups: Count = 1
    tokens: Tokens


class Priorities(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Uniform from `min` to `max`."""

    min: Priority
    max: Priority

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")


class Cancel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    share: Annotated[float, Meta(ge=0, le=1)]
    within_s: Seconds


class WorkloadSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    trace: str | None = None
    block_size: Tokens | None = None
    speedup: Annotated[float, Meta(ge=1e-9, le=1e18)] | None = None
    limit: Count | None = None
    columns: dict[str, str] | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    where: dict[str, Wanted | list[Wanted]] | None = None

    requests: Count | None = None
    input_tokens: Tokens | Spread | None = None
    output_tokens: Tokens | Spread | None = None

    shared_prefix: SharedPrefix | None = None
    # YAML reads `inf`, which is how the benchmark clients spell it, as a string.
    rate: Positive | Literal["inf"] | None = None
    burstiness: Annotated[float, Meta(ge=0.001)] | Literal["inf"] | None = None
    concurrency: Count | None = None
    max_tokens: Tokens | str | None = None
    ignore_eos: bool | None = None
    priority: Priority | Priorities | None = None
    timeout_s: Seconds | None = None
    cancel: Cancel | None = None

    def __post_init__(self) -> None:
        if self.trace is None:
            self._check_synthetic()
        else:
            self._check_trace()
        if self.rate is not None and self.concurrency and self.requests_per_second < inf:
            raise ValueError("give rate (an open loop) or concurrency (a closed loop), not both")
        if self.burstiness is not None and self.requests_per_second == inf:
            raise ValueError("burstiness needs a finite rate")

    @property
    def requests_per_second(self) -> float:
        return inf if self.rate is None else float(self.rate)

    @property
    def replaces_times(self) -> bool:
        return self.rate is not None or self.concurrency is not None

    def roles(self) -> dict[str, str]:
        """`columns` as role -> column, whichever way round it was written."""
        pairs = list((self.columns or {}).items())
        if not all(_role(name) for name, _ in pairs) and all(_role(name) for _, name in pairs):
            pairs = [(role, column) for column, role in pairs]
        roles: dict[str, str] = {}
        for name, column in pairs:
            if (role := _role(name)) is None:
                raise ValueError(f"columns has no key {name}; it takes {', '.join(ROLES)}.{did_you_mean(name, ROLES)}")
            if role in roles:
                raise ValueError(f"columns names {role} twice")
            roles[role] = column
        return roles

    def _given(self, keys: tuple[str, ...]) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]

    def _check_synthetic(self) -> None:
        if stray := self._given(_TRACE_KEYS):
            raise ValueError(f"{stray[0]} applies only to a trace; give trace, or remove it")
        if missing := [key for key in _SYNTHETIC_KEYS if getattr(self, key) is None]:
            raise ValueError(f"a workload needs a trace, or else {', '.join(missing)}")
        if isinstance(self.max_tokens, str):
            raise ValueError("max_tokens can name a column only with a trace; give a number")
        length = self.input_tokens
        usual = (length.min or length.median) if isinstance(length, Spread) else length
        if self.shared_prefix and usual and usual < self.shared_prefix.tokens:
            raise ValueError(
                f"input_tokens ({usual:g}) includes the shared prefix, so it must be at least "
                f"shared_prefix.tokens ({self.shared_prefix.tokens})"
            )

    def _check_trace(self) -> None:
        if stray := self._given(_SYNTHETIC_KEYS):
            remedy = "use limit" if stray[0] == "requests" else "remove one of them"
            raise ValueError(f"{stray[0]} applies only to a synthetic workload, not to a trace; {remedy}")
        if self.replaces_times and (stray := self._given(("speedup", "time_unit"))):
            raise ValueError(f"{stray[0]} has no effect when rate or concurrency replaces the trace's times")
        roles = self.roles()
        if "priority" in roles and self.priority is not None:
            raise ValueError("give priority or columns.priority, not both")
        if ("end" in roles) != ("duration" in roles) or ("end" in roles and "arrival" in roles):
            raise ValueError("columns takes either arrival, or both end and duration")
