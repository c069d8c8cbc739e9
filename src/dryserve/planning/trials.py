"""Simulating points on the workers, and saying why one misses the SLO."""

from collections.abc import Sequence
from typing import Any

import msgspec

from dryserve.errors import InputError
from dryserve.metrics.results import COMPLETED, NO_TOKENS, STATUSES, WIDTH, Results
from dryserve.metrics.summary import Targets
from dryserve.metrics.verdict import NOT_REFUSED
from dryserve.planning.space import Point
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source
from dryserve.scenario.schema import Scenario, Slo
from dryserve.simulation import run

Json = dict[str, Any]

_NOT_REFUSED = [STATUSES[status] for status in NOT_REFUSED]
_ONE_WINDOW_S = 3540
_LIMITS = {"ttft_ms": ("ttft", "TTFT"), "tpot_ms": ("tpot", "TPOT"), "e2e_ms": ("e2e_latency", "end-to-end latency")}


class Hopeless(Exception):
    """Its arguments are the reason, and the share of the requests that had ended."""


class _Referee:
    """Stops a run once no outcome of its other requests could meet the SLO."""

    def __init__(self, requests: list[int], windows: int) -> None:
        self._requests = requests
        self._windows = windows
        self._misses = [0] * len(requests)
        self._seen = 0

    def __call__(self, results: Results, targets: list[Targets | None]) -> None:
        table = results.table
        reached = results.size / sum(self._requests)
        for at in range(self._seen, len(table), WIDTH):
            status, group = table[at + 1], table[at + 13]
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
                    reached,
                )
        self._seen = len(table)


def _missed(results: Results, at: int, limits: Targets) -> str:
    table = results.table
    if table[at + 1] != COMPLETED:
        return "client's leaving"
    if float(table[at + 9]) / 1e6 > limits.ttft_ms:
        return "TTFT"
    return "end-to-end latency" if float(table[at + 10]) / 1e6 > limits.e2e_ms else "TPOT"


def allowance(summary: Json) -> Json:
    """What a referee must know of the traffic, from any finished run of it."""
    requests = [one["completed"] + one["rejected"] for one in list(summary["classes"].values()) or [summary]]
    # The worst hour decides. Hours that cover a longer run overlap, but count no request more than twice.
    return {"requests": requests, "windows": 1 if summary["duration"] < _ONE_WINDOW_S else 2}


def trial(task: Json) -> Json:
    """Runs on a worker. The scenario comes as it was loaded, and so holds no secret."""
    scenario = msgspec.convert(task["scenario"], Scenario)
    try:
        return {"summary": run(scenario, watch=task["allowance"] and _Referee(**task["allowance"])).summary}
    except Hopeless as stop:
        return {"status": "stopped-early", "reason": stop.args[0], "reached": stop.args[1]}
    except InputError as error:
        return {"status": "cannot-run", "reason": str(error), "reached": 0.0}


def simulate_points(points: Sequence[Point], workers: Workers, allowed: Json | None = None) -> None:
    """With an `allowance`, hopeless runs stop early."""
    tasks = [{"scenario": msgspec.to_builtins(point.scenario), "allowance": allowed} for point in points]
    for position, outcome in workers.map(trial, tasks):
        point = points[position]
        if "summary" in outcome:
            assert point.scenario is not None
            point.summary, point.status, point.reached = outcome["summary"], "simulated", 1.0
            point.reason = why_missed(outcome["summary"], point.scenario)
        else:
            point.reject(outcome["status"], outcome["reason"])
            point.reached = outcome["reached"]


def refused(summary: Json) -> dict[str, int]:
    return {reason: count for reason, count in summary["rejected_by_reason"].items() if reason not in _NOT_REFUSED}


def why_missed(summary: Json, scenario: Scenario) -> str | None:
    if summary["meets_slo"] is not False:
        return None
    if reasons := refused(summary):
        return f"It refuses {sum(reasons.values()):,} requests ({', '.join(reasons)})."
    if summary["queue_grows"]:
        return f"Its queue keeps growing: it serves only {summary['request_throughput']:.3g} requests a second."
    when = " of the worst hour" if summary["worst_hour_attainment"] < summary["slo_attainment"] else ""
    reason = f"Only {summary['worst_hour_attainment']:.1%} of the requests{when} meet the SLO"
    classes = (scenario.workload and scenario.workload.classes) or {}
    for name, figures in summary["classes"].items() or [("", summary)]:
        slo = classes[name].slo if name in classes and classes[name].slo else scenario.slo
        if slo and (excess := _excess(figures, slo)):
            return f"{reason}: {f'for {name}, ' if name else ''}{excess}."
    return f"{reason}."


def _excess(figures: Json, slo: Slo) -> str:
    """The limits that the lowest percentile exceeds, of those that exceed any."""
    for statistic in ("median", "p90", "p95", "p99"):
        over = [
            f"{statistic} {title} is {value:,.4g} ms against {limit:,g}"
            if value < 1000
            else f"{statistic} {title} is {value:,.0f} ms against {limit:,g}"
            for key, (name, title) in _LIMITS.items()
            if (limit := getattr(slo, key)) and (value := figures[f"{statistic}_{name}_ms"] or 0) > limit
        ]
        if over:
            return ", and ".join(over)
    return ""


def check_slo(scenario: Scenario, source: Source) -> None:
    classes = (scenario.workload and scenario.workload.classes) or {}
    slos = [scenario.slo, *(one.slo for one in classes.values())]
    if not any(slo and (slo.ttft_ms or slo.tpot_ms or slo.e2e_ms) for slo in slos):
        raise InputError(
            f"{source.place()}: there is no SLO to meet. Add one, as in `slo: {{ttft_ms: 500, tpot_ms: 40}}`."
        )
