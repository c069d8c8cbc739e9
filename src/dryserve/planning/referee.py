"""Stops a run once no outcome of its other requests could meet the SLO."""

from typing import Any

from dryserve.metrics.results import COMPLETED, GROUP, NO_TOKENS, STATUS, STATUSES, TTFT, WIDTH, Results
from dryserve.metrics.summary import Targets
from dryserve.metrics.verdict import NOT_REFUSED

_ONE_WINDOW_S = 3540


class Hopeless(Exception):
    def __init__(self, reason: str, reached: float) -> None:
        self.reason = reason
        self.reached = reached  # the share of the requests that had ended, halved if it was allowed twice the misses


def allowance(summary: dict[str, Any]) -> dict[str, Any]:
    """A referee's arguments, from any finished run of the same traffic."""
    requests = [one["completed"] + one["rejected"] for one in list(summary["classes"].values()) or [summary]]
    # The worst hour decides. Hours that cover a longer run overlap, but count no request more than twice.
    return {"requests": requests, "windows": 1 if summary["duration"] < _ONE_WINDOW_S else 2}


class Referee:
    """A run's `watch`."""

    def __init__(self, requests: list[int], windows: int) -> None:
        self._requests = requests
        self._windows = windows
        self._misses = [0] * len(requests)
        self._seen = 0

    def __call__(self, results: Results, targets: list[Targets | None]) -> None:
        table = results.table
        for at in range(self._seen, len(table), WIDTH):
            status, group = table[at + STATUS], table[at + GROUP]
            if status not in NOT_REFUSED:
                raise Hopeless(f"It refuses requests ({STATUSES[status]}).", 0.0)
            limits = targets[group]
            if limits is None or status == NO_TOKENS or limits.met_by(results, at):
                continue
            self._misses[group] += 1
            if self._misses[group] > self._windows * (1 - limits.attainment) * self._requests[group] + 1e-6:
                raise Hopeless(
                    f"{self._misses[group]:,} of the first {at // WIDTH + 1:,} requests missed the SLO, more than the "
                    f"whole run may; the last by its {_missed(results, at, limits)}.",
                    results.size / sum(self._requests) / self._windows,
                )
        self._seen = len(table)


def _missed(results: Results, at: int, limits: Targets) -> str:
    table = results.table
    if table[at + STATUS] != COMPLETED:
        return "client's leaving"
    if float(table[at + TTFT]) / 1e6 > limits.ttft_ms:
        return "TTFT"
    return "TPOT" if results.tpot_ns(at) / 1e6 > limits.tpot_ms else "end-to-end latency"
