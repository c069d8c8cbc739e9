"""A workload's load: its peak, the same workload at another, and the search for the highest that will do."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from math import ceil, inf, log2, sqrt
from typing import Any

from dryserve.errors import InputError
from dryserve.workload.spec import WorkloadSpec

_LONGEST = 200_000  # requests, past which a run is not lengthened
_MOST_PROGRAMS = 5000
_MINUTE_NS = 60 * 10**9
_ROUNDS = 10  # of a closed loop's clients


class Bisection:
    """Scales of the load to try: doubled or halved from 1 until the outcome turns, and then bisected."""

    def __init__(self, furthest: float, precision: float) -> None:
        self.low = 0.0  # the highest at which it holds
        self.high = inf  # the lowest at which it does not
        self._furthest = furthest
        self._precision = precision

    def __iter__(self) -> Iterator[float]:
        """Call `note` for each."""
        scale = 1.0
        while 1 / self._furthest <= scale <= self._furthest and self.high > self.low * self._precision:
            yield scale
            scale = 2 * self.low if self.high == inf else sqrt(self.low * self.high) or self.high / 2

    def note(self, scale: float, holds: bool) -> None:
        self.low, self.high = (scale, self.high) if holds else (self.low, scale)

    def steps_left(self) -> int:
        """After the present one, if it is the last to double or halve."""
        gap = min(self.high / self.low, 4) if self.low else 4
        return ceil(log2(log2(gap) / log2(self._precision))) - 1


def peak_hour_rate(arrivals_ns: Iterable[int]) -> float | None:
    """Requests a second in the busiest 60 minutes; None if all arrive within the first."""
    sent = Counter(arrival // _MINUTE_NS for arrival in arrivals_ns)
    minutes = sorted(sent)
    if not minutes or minutes[-1] < 60:
        return None
    before = [0, *accumulate(sent[minute] for minute in minutes)]
    return max(before[bisect_left(minutes, first + 60)] - before[at] for at, first in enumerate(minutes)) / 3600


def scaled(spec: WorkloadSpec, scale: float, enough_s: float = inf, prefix: str = "workload") -> dict[str, Any]:
    """A generated workload grows with its rate: if it were over sooner, its queue would not have time to show.

    Synthetic requests are not added once they last `enough_s`.
    """
    if spec.classes and not spec.trace:
        parts = [scaled(one, scale, prefix=f"{prefix}.classes.{name}") for name, one in spec.classes.items()]
        return {key: value for part in parts for key, value in part.items()}
    keys: dict[str, Any]
    agents = spec.agents
    if spec.concurrency:
        keys = {"concurrency": max(int(spec.concurrency * scale), 1)}
    elif spec.requests_per_second < inf:
        keys = {"rate": _rounded(spec.requests_per_second * scale)}
    elif spec.trace and not spec.replaces_times:
        keys = {"speedup": _rounded((spec.speedup or 1) * scale)}
    elif agents and agents.rate and not spec.replaces_times:
        keys = {"agents.rate": _rounded(agents.rate * scale)}
    else:
        raise InputError(
            f"{prefix} sends everything at once, so it has no load to raise. Give it a rate or concurrency."
        )
    if spec.requests:
        if spec.concurrency:
            wanted = _ROUNDS * keys["concurrency"]
        else:
            wanted = ceil(min(spec.requests * scale, keys["rate"] * enough_s))
        keys["requests"] = max(spec.requests, min(wanted, _LONGEST))
    elif agents and agents.programs:
        keys["agents.programs"] = max(agents.programs, min(ceil(agents.programs * scale), _MOST_PROGRAMS))
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
