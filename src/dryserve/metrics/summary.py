"""A run's figures, under the names and definitions of SGLang's benchmark client."""

from typing import Any

from mypy_extensions import i64

from dryserve.metrics.distribution import Distribution
from dryserve.metrics.results import (
    CACHED,
    COMPLETED,
    E2E,
    FROM_HOST,
    FROM_STORAGE,
    GROUP,
    INPUT,
    NO_TOKENS,
    OUTPUT,
    PREEMPTIONS,
    QUEUE,
    STATUS,
    STATUSES,
    TTFT,
    UNKNOWN,
    WIDTH,
    Results,
)
from dryserve.units import MS, NS, SECOND


class Targets:
    """The latencies that a good request stays within."""

    def __init__(self, ttft_ms: float, tpot_ms: float, e2e_ms: float, attainment: float) -> None:
        self.ttft_ms = ttft_ms
        self.tpot_ms = tpot_ms
        self.e2e_ms = e2e_ms
        self.attainment = attainment

    def met_by(self, results: Results, at: i64) -> bool:
        """For the row that starts at `at`."""
        table = results.table
        ttft, e2e = table[at + TTFT], table[at + E2E]
        return (
            table[at + STATUS] == COMPLETED
            and float(ttft) / 1e6 <= self.ttft_ms
            and results.tpot_ns(at) / 1e6 <= self.tpot_ms
            and float(e2e) / 1e6 <= self.e2e_ms
        )


class _Totals:
    def __init__(self, results: Results, targets: list[Targets | None], group: i64) -> None:
        self.requests: i64 = 0
        self.judged: i64 = 0  # those that have targets
        self.host_tokens: i64 = 0
        self.storage_tokens: i64 = 0
        self.statuses = [0] * len(STATUSES)
        self.input_tokens: i64 = 0
        self.output_tokens: i64 = 0
        self.cached_tokens: i64 = 0
        self.preemptions: i64 = 0
        self.good: i64 = 0
        self.queue = Distribution()
        self.ttft = Distribution()
        self.tpot = Distribution()
        self.e2e = Distribution()
        self._add(results, targets, group)

    def _add(self, results: Results, targets_by_class: list[Targets | None], group: i64) -> None:
        table = results.table
        for at in range(0, len(table), WIDTH):
            if group != UNKNOWN and table[at + GROUP] != group:
                continue
            targets = targets_by_class[table[at + GROUP]]
            self.requests += 1
            self.judged += 0 if targets is None or table[at + STATUS] == NO_TOKENS else 1
            self.statuses[table[at + STATUS]] += 1
            self.preemptions += table[at + PREEMPTIONS]
            if table[at + STATUS] != COMPLETED:
                continue
            tokens, ttft, e2e = table[at + OUTPUT], table[at + TTFT], table[at + E2E]
            self.input_tokens += table[at + INPUT]
            self.output_tokens += tokens
            self.cached_tokens += table[at + CACHED]
            self.host_tokens += table[at + FROM_HOST]
            self.storage_tokens += table[at + FROM_STORAGE]
            self.queue.add(table[at + QUEUE])
            self.ttft.add(ttft)
            self.e2e.add(e2e)
            tpot = results.tpot_ns(at)
            if tpot >= 0:
                self.tpot.add(int(tpot * NS + 0.5))
            if targets is not None and targets.met_by(results, at):
                self.good += 1


def summarise(
    results: Results, targets: list[Targets | None], knows_prefixes: bool, group: int = UNKNOWN
) -> dict[str, Any]:
    """Of one class, or of all; each has its own targets. Tokens and latencies are those of completed requests."""
    totals = _Totals(results, targets, group)
    completed = totals.statuses[COMPLETED]
    tasks = results.tasks.get(group) or Distribution()
    duration = results.ended_at / SECOND
    summary: dict[str, Any] = {
        "completed": completed,
        "rejected": totals.requests - completed,
        "rejected_by_reason": {
            STATUSES[status]: count for status, count in enumerate(totals.statuses) if count and status != COMPLETED
        },
        "duration": duration,
        "total_input_tokens": totals.input_tokens,
        "total_output_tokens": totals.output_tokens,
        "request_throughput": _ratio(completed, duration),
        "input_throughput": _ratio(totals.input_tokens, duration),
        "output_throughput": _ratio(totals.output_tokens, duration),
        "total_throughput": _ratio(totals.input_tokens + totals.output_tokens, duration),
    }
    for name, distribution, unit in (
        ("ttft", totals.ttft, MS // NS),
        ("tpot", totals.tpot, MS),
        ("itl", results.gaps if group == UNKNOWN else Distribution(), MS),
        ("e2e_latency", totals.e2e, MS // NS),
        ("queue", totals.queue, MS // NS),
        ("task", tasks, MS // NS),
    ):
        for statistic, value in distribution.statistics(float(unit)).items():
            summary[f"{statistic}_{name}_ms"] = value
    summary["completed_tasks"] = tasks.count
    summary["preemptions"] = totals.preemptions
    for tier, tokens in (
        ("cache", totals.cached_tokens),
        ("device", totals.cached_tokens - totals.host_tokens - totals.storage_tokens),
        ("host", totals.host_tokens),
        ("storage", totals.storage_tokens),
    ):
        summary[f"{tier}_hit_rate"] = _ratio(tokens, float(totals.input_tokens)) if knows_prefixes else None
    summary["goodput"] = _ratio(totals.good, duration) if totals.judged else None
    summary["slo_attainment"] = _ratio(totals.good, float(totals.judged))
    return summary


def _ratio(amount: int, whole: float) -> float | None:
    return amount / whole if whole else None
