"""Seeded lengths and arrival times. Each purpose has its own stream, so one setting never shifts another's draws."""

from collections.abc import Callable
from math import cos, exp, log, sqrt, tau
from random import Random

from mypy_extensions import i64

from dryserve.errors import InputError
from dryserve.workload.limits import MAX_SPAN_NS, MAX_TOKENS, MAX_YEARS
from dryserve.workload.spec import Spread, WorkloadSpec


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
