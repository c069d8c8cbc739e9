"""Seeded lengths, times and clients. Each purpose has its own stream, so one setting never shifts another's draws."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from math import cos, exp, log, sqrt, tau
from random import Random

from mypy_extensions import i64

from dryserve.errors import InputError, did_you_mean
from dryserve.workload.limits import MAX_SPAN_NS, MAX_TOKENS, MAX_YEARS
from dryserve.workload.request import Request
from dryserve.workload.spec import Priorities, Spread, WorkloadSpec


def stream(seed: int, purpose: str) -> Random:
    return Random(f"{seed}/{purpose}")


class Lengths:
    def __init__(self, setting: int | Spread, random: Random) -> None:
        spread = Spread(min=setting, max=setting) if isinstance(setting, int) else setting
        self.uniform: Callable[[], float] = random.random
        self.least: i64 = spread.min or 0
        self.choices: i64 = (spread.max or 0) - (spread.min or 0) + 1
        self.median = float(spread.median or 0.0)
        self.sigma = float(spread.sigma or 0.0)

    def draw(self) -> i64:
        if self.median > 0.0:
            # Box-Muller, several times faster than the standard library's interpreted `lognormvariate`.
            normal = sqrt(-2.0 * log(1.0 - self.uniform())) * cos(tau * self.uniform())
            length = self.median * exp(self.sigma * normal)
            return MAX_TOKENS if length >= MAX_TOKENS else 1 if length < 1.0 else int(length + 0.5)
        if self.choices == 1:
            return self.least
        return self.least + i64(self.uniform() * float(self.choices))


class Popularity:
    """Numbers from 0, each drawn in proportion to its rank to the power of -zipf."""

    def __init__(self, count: int, zipf: float, random: Random) -> None:
        self.count = count
        self.uniform: Callable[[], float] = random.random
        self.bounds: list[float] = list(accumulate([float(rank + 1) ** -zipf for rank in range(count if zipf else 0)]))

    def draw(self) -> int:
        if not self.bounds:
            return int(self.uniform() * float(self.count))
        return min(bisect_right(self.bounds, self.uniform() * self.bounds[-1]), self.count - 1)


class Clients:
    """The priorities that clients send, and when they leave."""

    def __init__(self, spec: WorkloadSpec, seed: int, group: int = 0) -> None:
        priority, cancel = spec.priority, spec.cancel
        self.group: i64 = group
        self.prioritises = priority is not None
        self.lowest: i64 = priority.min if isinstance(priority, Priorities) else priority or 0
        self.levels: i64 = priority.max - priority.min + 1 if isinstance(priority, Priorities) else 1
        self.timeout_ns: i64 = 0 if spec.timeout_s is None else max(1, round(spec.timeout_s * 1e9))
        self.share = 0.0 if cancel is None else float(cancel.share)
        self.within_ns = 0.0 if cancel is None else float(cancel.within_s) * 1e9
        self.priorities: Callable[[], float] = stream(seed, "priorities").random
        self.cancels: Callable[[], float] = stream(seed, "cancels").random

    def apply(self, requests: list[Request]) -> None:
        if self.group:
            for request in requests:
                request.group = self.group
        if self.prioritises:
            for request in requests:
                request.priority = self.lowest + i64(self.priorities() * float(self.levels))
        if self.timeout_ns > 0:
            for request in requests:
                _leave(request, self.timeout_ns, False)
        if self.share > 0.0:
            for request in requests:
                # Both are always drawn, so that a larger share only adds clients to those that cancel.
                chance = self.cancels()
                after_ns = i64(self.cancels() * self.within_ns) + 1
                if chance < self.share:
                    _leave(request, after_ns, True)


class ClassColumn:
    """The classes of a log's rows: those under `workload.classes`, then the others as they first appear."""

    def __init__(self, spec: WorkloadSpec, found: list[str], seed: int) -> None:
        given = spec.classes or {}
        for name in given:
            if name not in found:
                raise InputError(f"{spec.trace}: no row is of the class {name}.{did_you_mean(name, found)}")
        self.names: list[str] = list(dict.fromkeys([*given, *found]))
        self.groups: dict[str, int] = {name: group for group, name in enumerate(self.names)}
        self.clients: list[Clients] = [Clients(one, seed) for one in given.values()]

    def apply(self, requests: list[Request]) -> None:
        if self.clients:
            for request in requests:
                if request.group < len(self.clients):
                    self.clients[request.group].apply([request])


def _leave(request: Request, after_ns: i64, cancels: bool) -> None:
    if request.patience_ns == 0 or after_ns < request.patience_ns:
        request.patience_ns = after_ns
        request.cancels = cancels


class Speedup:
    """Spans of a trace's time, divided exactly by `workload.speedup`."""

    def __init__(self, spec: WorkloadSpec) -> None:
        self.path = spec.trace
        self.faster, self.slower = float(spec.speedup or 1.0).as_integer_ratio()

    def scaled(self, span_ns: int) -> int:
        return span_ns if self.faster == self.slower else (span_ns * self.slower + self.faster // 2) // self.faster

    def check(self, span_ns: int) -> None:
        if self.scaled(span_ns) > MAX_SPAN_NS:
            raise InputError(
                f"{self.path}: the replay would last over {MAX_YEARS} years. Check its times, their unit and "
                "workload.speedup."
            )


class Arrivals:
    """Times as `vllm bench serve` draws them: gamma gaps, scaled so that `count` of them last exactly count / rate."""

    def __init__(self, spec: WorkloadSpec, count: i64, seed: int) -> None:
        self.shape = 1.0 if spec.burstiness is None else float(spec.burstiness)
        self.random = stream(seed, "arrivals")
        self.uniform: Callable[[], float] = self.random.random
        self.elapsed = 0.0
        self.scale_ns = 0.0
        span_ns = float(count) * 1e9 / float(spec.requests_per_second)
        if span_ns > float(MAX_SPAN_NS):
            raise InputError(f"workload.rate: {count} requests would take over {MAX_YEARS} years; raise the rate.")
        if span_ns > 0.0:
            # Drawing the gaps twice keeps memory constant.
            start = self.random.getstate()
            total = 0.0
            for _ in range(count):
                total += self._gap()
            self.random.setstate(start)
            self.scale_ns = span_ns / total if total > 1e-280 else 0.0

    def draw(self) -> i64:
        if self.scale_ns == 0.0:
            return 0
        arrival_ns = i64(self.elapsed * self.scale_ns)
        self.elapsed += self._gap()
        return arrival_ns

    def _gap(self) -> float:
        if self.shape == 1.0:
            return -log(1.0 - self.uniform())
        if self.shape > 1e12:  # The gaps are equal to a part in a million.
            return 1.0
        return self.random.gammavariate(self.shape, 1.0)
