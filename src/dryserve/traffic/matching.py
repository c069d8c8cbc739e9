"""The synthetic workload that is nearest to what a server's counters show."""

from bisect import bisect_left
from collections import defaultdict
from math import exp, inf, log
from statistics import NormalDist
from typing import Any

from msgspec import Struct

from dryserve.errors import InputError
from dryserve.traffic.scrapes import ANSWERS, FINISHED, HITS_AND_QUERIES, PROMPTS, Interval
from dryserve.workload.limits import MAX_TOKENS

_REQUESTS = 10_000  # enough for the drawn means to settle, however many the server saw
_FEW_REQUESTS = 100
_POOR_FIT = 0.1
_VLLM_BLOCK = 16
_normal = NormalDist().cdf


class _LogNormal(Struct):
    mean: float
    sigma: float

    @property
    def median(self) -> float:
        return self.mean * exp(-(self.sigma**2) / 2)

    @property
    def longest_prefix(self) -> int:
        """That `shared_prefix` accepts beside these lengths."""
        return int(self.median)

    def share_up_to(self, tokens: float) -> float:
        return _normal(log(tokens / self.median) / self.sigma)

    def mean_up_to(self, tokens: int) -> float:
        """Of lengths that are cut at `tokens`."""
        z = log(tokens / self.median) / self.sigma
        return self.mean * _normal(z - self.sigma) + tokens * (1 - _normal(z))

    def setting(self) -> Any:
        return {"median": round(self.median, 2), "sigma": self.sigma}


class _Uniform(Struct):
    min: int
    max: int

    @property
    def longest_prefix(self) -> int:
        return self.min

    def share_up_to(self, tokens: float) -> float:
        return min(1.0, max(0.0, (int(tokens) - self.min + 1) / (self.max - self.min + 1)))

    def mean_up_to(self, tokens: int) -> float:
        return tokens

    def setting(self) -> Any:
        return self.min if self.min == self.max else {"min": self.min, "max": self.max}


_Shape = _LogNormal | _Uniform


class _Lengths(Struct):
    mean: float
    shares: dict[float, float]  # of requests up to each bucket's bound

    def shapes(self) -> list[_Shape]:
        """Those with this mean. Of equal fits the first is taken, so the narrowest come first."""
        twice = round(2 * self.mean)
        lows = [max(1, twice // 2 * step // 50) for step in range(50, -1, -1)]
        curves = [_LogNormal(self.mean, step / 100) for step in range(1, 251)]
        return [*(_Uniform(low, twice - low) for low in lows), *(one for one in curves if one.median >= 1)]

    def misplaced(self, shape: _Shape) -> float:
        """The largest gap between the shape's cumulative shares and the histogram's."""
        return max((abs(shape.share_up_to(bound + 0.5) - share) for bound, share in self.shares.items()), default=0.0)


class Match(Struct):
    seconds: float
    requests: int
    mean_input_tokens: float
    mean_output_tokens: float
    hit_rate: float | None
    workload: dict[str, Any]
    notes: list[str]


def match(interval: Interval) -> Match:
    counts = (interval.total(name) for name in (*(f"{one}_count" for one in PROMPTS), *FINISHED))
    requests = round(next((count for count in counts if count is not None), 0))
    if not requests:
        raise InputError("No request finished between the two scrapes. Take them further apart, under traffic.")
    notes = list(interval.notes)
    prompts = _lengths(interval, PROMPTS, "prompt_tokens", requests)
    answers = _lengths(interval, ANSWERS, "generation_tokens", requests)
    hit_rate = _hit_rate(interval, notes)
    cached = (hit_rate or 0.0) * prompts.mean
    inputs = _fit(prompts, cached, "prompt", notes)
    workload = {
        "requests": _REQUESTS,
        "rate": float(f"{requests / interval.seconds:.5g}"),
        "input_tokens": inputs.setting(),
        "output_tokens": _fit(answers, 0.0, "answer", notes).setting(),
    }
    if prefix := _prefix(inputs, cached, _VLLM_BLOCK if interval.engine == "vllm" else 1):
        workload["shared_prefix"] = {"tokens": prefix}
        notes.append("One shared prefix stands for all hits, so the hit rate will not move with cache size or router.")
    if requests < _FEW_REQUESTS:
        notes.append(f"Few requests finished between the scrapes ({requests}); a longer time gives a better match.")
    if len({dict(labels).get("model_name") for _, labels in interval.rises}) > 1:
        notes.append("The scrapes name several models, whose traffic is summed.")
    return Match(interval.seconds, requests, prompts.mean, answers.mean, hit_rate, workload, notes)


def _lengths(interval: Interval, histograms: tuple[str, ...], counter: str, requests: int) -> _Lengths:
    name = next((one for one in histograms if interval.total(f"{one}_count")), "")
    count = interval.total(f"{name}_count") or requests
    mean = (interval.total(f"{name}_sum" if name else counter) or 0.0) / count
    if not 1 <= mean <= MAX_TOKENS / 2:
        raise InputError(
            f"The scrapes show {mean:g} {counter.replace('_', ' ')} a request, which no workload can match. "
            "Are they whole, and from a server that generates text?"
        )
    buckets: defaultdict[tuple[tuple[str, str], ...], dict[float, float]] = defaultdict(dict)
    for (one, labels), rise in interval.rises.items():
        if one == f"{name}_bucket":
            buckets[tuple(label for label in labels if label[0] != "le")][float(dict(labels)["le"])] = rise
    # Engines with different context lengths have different buckets.
    bounds = set.intersection(*map(set, buckets.values())) if buckets else set()
    shares = {bound: sum(one[bound] for one in buckets.values()) / count for bound in bounds if 0 < bound < inf}
    return _Lengths(mean, shares)


def _hit_rate(interval: Interval, notes: list[str]) -> float | None:
    for hits, queries in HITS_AND_QUERIES:
        hit, asked = interval.total(hits), interval.total(queries)
        if hit is not None and asked:
            return min(1.0, hit / asked)
    if gauges := [gauge for gauge in interval.hit_gauges if 0 <= gauge <= 1]:
        notes.append("This release gives only its hit rate since it started, which is used.")
        return sum(gauges) / len(gauges)
    notes.append("The scrapes count no cache hits, so the requests share nothing.")
    return None


def _fit(lengths: _Lengths, cached: float, what: str, notes: list[str]) -> _Shape:
    """The nearest shape in which a shared prefix can give `cached` tokens a request."""
    shapes = lengths.shapes()
    roomy = [shape for shape in shapes if shape.mean_up_to(shape.longest_prefix) >= cached] or shapes[:1]
    best = min(roomy, key=lengths.misplaced)
    gap = lengths.misplaced(best)
    if not lengths.shares:
        notes.append(f"The scrapes have no histogram of {what} lengths, so every {what} has the mean length.")
    elif gap > _POOR_FIT:
        narrowed = min(map(lengths.misplaced, shapes)) < gap
        why = "they were narrowed to reach the hit rate" if narrowed else "no single distribution fits better"
        notes.append(f"The {what} lengths have the right mean, but miss the histogram by up to {gap:.0%}: {why}.")
    return best


def _prefix(shape: _Shape, cached: float, block: int) -> int:
    """Whole blocks, since only those are hit. A prompt shorter than the prefix hits less."""
    sizes = range(0, shape.longest_prefix + 1, block)

    def hits(size: int) -> float:
        return shape.mean_up_to(size) if size else 0.0

    above = bisect_left(sizes, cached, key=hits)
    return min(sizes[max(0, above - 1) : above + 1], key=lambda size: abs(hits(size) - cached))
