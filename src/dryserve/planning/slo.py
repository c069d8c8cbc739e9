"""How a finished run stands with its SLO: why it misses, or how safely it meets it."""

from math import inf
from typing import Any

from dryserve.errors import InputError
from dryserve.metrics.results import STATUSES, Results
from dryserve.metrics.summary import Targets
from dryserve.metrics.verdict import NOT_REFUSED, worst_hour
from dryserve.scenario.load import Source
from dryserve.scenario.schema import Scenario
from dryserve.simulation import Result
from dryserve.workload.spec import Slo

Json = dict[str, Any]

_NOT_REFUSED = [STATUSES[status] for status in NOT_REFUSED]
_LIMITS = {"ttft_ms": ("ttft", "TTFT"), "tpot_ms": ("tpot", "TPOT"), "e2e_ms": ("e2e_latency", "end-to-end latency")}


def slos_of(scenario: Scenario) -> list[Slo]:
    """Its own, and its classes'."""
    classes = (scenario.workload and scenario.workload.classes) or {}
    return [slo for slo in (scenario.slo, *(one.slo for one in classes.values())) if slo]


def check_slo(scenario: Scenario, source: Source) -> None:
    if not any(slo.ttft_ms or slo.tpot_ms or slo.e2e_ms for slo in slos_of(scenario)):
        raise InputError(
            f"{source.place()}: there is no SLO to meet. Add one, as in `slo: {{ttft_ms: 500, tpot_ms: 40}}`."
        )


def percentile(slo: Slo | None) -> str:
    """The lowest in a summary that covers the share of requests that must meet the SLO."""
    return "p90" if slo is None or slo.attainment <= 0.9 else "p95" if slo.attainment <= 0.95 else "p99"


def refused(summary: Json) -> dict[str, int]:
    return {reason: count for reason, count in summary["rejected_by_reason"].items() if reason not in _NOT_REFUSED}


def why_missed(result: Result, scenario: Scenario) -> str | None:
    summary = result.summary
    if summary["meets_slo"] is not False:
        return None
    if reasons := refused(summary):
        remedy = " Raise the context length, or leave them out of the workload." if "too-long" in reasons else ""
        return f"It refuses {sum(reasons.values()):,} requests ({', '.join(reasons)}).{remedy}"
    if summary["queue_grows"]:
        return f"Its queue keeps growing: it serves only {summary['request_throughput']:.3g} requests a second."
    attained, name, slo = min(_worst_hours(result.results, scenario), key=lambda one: one[0] - one[2].attainment)
    figures = summary["classes"].get(name, summary)
    in_one_hour = attained < figures["slo_attainment"]
    whose = (f" of class {name}" if name else "") + (" in the worst hour" if in_one_hour else "")
    shown = min(attained, max(slo.attainment - 0.001, 0))  # not rounded up to the share that is asked for
    reason = f"Only {shown:.1%} of the requests{whose} meet the SLO"
    if excess := _excess(figures, slo):
        return f"{reason}{'. Over the whole run,' if in_one_hour else ':'} {excess}."
    return f"{reason}."


def _excess(figures: Json, slo: Slo) -> str:
    """The limits that the lowest percentile exceeds, of those that exceed any."""
    for statistic in ("median", "p90", "p95", "p99"):
        over = [
            f"{statistic} {title} is {value:{'.4g' if value < 1000 else ',.0f'}} ms against {limit:,g}"
            for key, (name, title) in _LIMITS.items()
            if (limit := getattr(slo, key)) and (value := figures[f"{statistic}_{name}_ms"] or 0) > limit
        ]
        if over:
            return ", and ".join(over)
    return ""


def is_at_risk(result: Result, scenario: Scenario) -> bool:
    """Whether it meets the SLO, but would not with every latency at the top of its error bar."""
    summary, bars = result.summary, result.summary["error_bars"]
    if not (summary["meets_slo"] and bars):
        return False
    ttft, tpot = (bars[key][1] / summary[key] if bars.get(key) else 1 for key in ("mean_ttft_ms", "mean_tpot_ms"))
    first = summary["mean_ttft_ms"] / summary["mean_e2e_latency_ms"]
    stretch = ttft, tpot, first * ttft + (1 - first) * tpot
    return any(attained < slo.attainment for attained, _, slo in _worst_hours(result.results, scenario, stretch))


def _worst_hours(
    results: Results, scenario: Scenario, stretch: tuple[float, float, float] = (1, 1, 1)
) -> list[tuple[float, str, Slo]]:
    """Each class's attainment, name and SLO, were its TTFT, TPOT and end-to-end latency longer by those factors."""
    classes = (scenario.workload and scenario.workload.classes) or {}
    found = []
    for group, name in enumerate(results.classes or [""]):
        if slo := (classes[name].slo if name in classes else None) or scenario.slo:
            ttft, tpot, e2e = ((getattr(slo, key) or inf) / by for key, by in zip(_LIMITS, stretch, strict=True))
            if (attained := worst_hour(results, Targets(ttft, tpot, e2e, slo.attainment), group)) is not None:
                found.append((attained, name, slo))
    return found
