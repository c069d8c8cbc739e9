"""A run over time, and its requests in groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar, cast

from dryserve.metrics.meter import SERIES, STEP_FIELDS, Meter, Timeline
from dryserve.metrics.results import (
    ARRIVAL,
    CACHED,
    COMPLETED,
    E2E,
    FROM_HOST,
    FROM_STORAGE,
    INPUT,
    STATUS,
    TTFT,
    WIDTH,
    Results,
)
from dryserve.units import NS, SECOND

_TIERS = ("device", "host", "storage")
_FEWEST_POINTS = 40
_MOST_POINTS = 256
_REQUESTS_A_POINT = 20
_Key = TypeVar("_Key")


class Launch(NamedTuple):
    """A step, or a stretch of like decode steps, as STEP_FIELDS. Times are in nanoseconds."""

    meter: int
    host: int  # when the host began to prepare its first step
    start: int
    end: int
    steps: int
    decodes: int
    prefills: int
    prefill_tokens: int

    @property
    def kind(self) -> str:
        return "decode" if not self.prefills else "mixed" if self.decodes else "prefill"


def column(results: Results, offset: int) -> memoryview:
    """In the order of the requests' ends, and not copied. Times are in nanoseconds."""
    return memoryview(cast(Any, results.table))[offset::WIDTH]


def completed_by(results: Results, keys: Iterable[_Key]) -> dict[_Key, list[int]]:
    """The rows of completed requests, given a key for every row."""
    groups = defaultdict(list)
    for row, (status, key) in enumerate(zip(column(results, STATUS), keys, strict=True)):
        if status == COMPLETED:
            groups[key].append(row)
    return dict(groups)


def mean(results: Results, offset: int, rows: list[int]) -> float:
    """Of a column, and 0 with no rows."""
    return sum(map(column(results, offset).__getitem__, rows)) / len(rows) if rows else 0


def launches(timeline: Timeline) -> list[Launch]:
    """Those that were kept."""
    log, fields = memoryview(cast(Any, timeline.steps)), len(STEP_FIELDS)
    return list(map(Launch, *(log[field::fields] for field in range(fields))))


def scheduler_names(meters: list[Meter]) -> list[str]:
    """A replica has several schedulers under data-parallel attention, and a new one after a failure."""
    names, seen = [], dict[str, int]()
    for meter in meters:
        name = replica_name(int(meter.replica), meter.prefills_only)
        seen[name] = seen.get(name, 0) + 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def replica_name(number: int, prefills_only: bool = False) -> str:
    return f"{'prefill' if prefills_only else 'replica'} {number}"


def time_series(results: Results, knows_prefixes: bool) -> dict[str, list[float | None]]:
    """Equal intervals, but that the last takes what is left over."""
    timeline, end = results.timeline, results.ended_at
    most = min(max(int(results.size) // _REQUESTS_A_POINT, _FEWEST_POINTS), _MOST_POINTS)
    merged = end // (timeline.width * most) + 1
    width = merged * timeline.width
    points = max(end // width, 1)
    seconds = [width / SECOND] * (points - 1) + [(end - (points - 1) * width) / SECOND]
    sums = _request_sums(results, width // NS, points)
    series: dict[str, list[float | None]] = {
        "time_s": [at * width / SECOND for at in range(points)],
        "interval_s": list(seconds),
    }
    for name in ("arrivals", "completions", "rejections"):
        series[f"{name}_per_s"] = _ratios(sums[name], seconds)
    series["mean_ttft_ms"] = _ratios(sums["ttft"], [count * 1e6 for count in sums["answered"]])
    series["max_ttft_ms"] = _ratios(sums["worst"], [1e6 if count else 0 for count in sums["answered"]])
    for tier in _TIERS:
        series[f"{tier}_hit_rate"] = _ratios(sums[tier], sums["tokens"] if knows_prefixes else [0] * points)
    schedulers = _schedulers(timeline.meters)
    metered = list(timeline.sums)
    for offset, name in enumerate(SERIES):
        buckets = metered[offset :: len(SERIES)]
        totals = [sum(buckets[at * merged : (at + 1) * merged if at < points - 1 else None]) for at in range(points)]
        divisor = schedulers if name in ("busy", "kv_usage") else min(schedulers, 1)
        series[name] = _ratios(totals, [length * divisor for length in seconds])
    return series


def _schedulers(meters: list[Meter]) -> int:
    return len({(one.prefills_only, int(one.replica), int(one.rank)) for one in meters})


def _request_sums(results: Results, width: int, points: int) -> dict[str, list[float]]:
    """Ends count when they happen, and all else when the request arrived."""
    names = ("arrivals", "completions", "rejections", "answered", "ttft", "worst", "tokens", *_TIERS)
    sums = {name: [0.0] * points for name in names}
    arrivals, completions, rejections, answered, ttfts, worst, prompts, devices, hosts, stores = sums.values()
    wanted = (STATUS, ARRIVAL, TTFT, E2E, INPUT, CACHED, FROM_HOST, FROM_STORAGE)
    last = points - 1
    for status, arrival, ttft, e2e, tokens, cached, host, storage in zip(
        *(column(results, offset) for offset in wanted), strict=True
    ):
        at, ended = min(arrival // width, last), min((arrival + e2e) // width, last)
        arrivals[at] += 1
        if status != COMPLETED:
            rejections[ended] += 1
            continue
        completions[ended] += 1
        answered[at] += 1
        ttfts[at] += ttft
        if ttft > worst[at]:
            worst[at] = ttft
        prompts[at] += tokens
        if cached:
            devices[at] += cached - host - storage
            hosts[at] += host
            stores[at] += storage
    return sums


def _ratios(amounts: list[float], wholes: list[float]) -> list[float | None]:
    return [amount / whole if whole else None for amount, whole in zip(amounts, wholes, strict=True)]
