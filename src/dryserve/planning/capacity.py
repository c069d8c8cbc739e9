"""The highest load at which a deployment still meets its SLO."""

from math import ceil, inf, sqrt
from typing import Any

from dryserve.errors import InputError
from dryserve.planning.commands import launch_command
from dryserve.planning.space import Point
from dryserve.planning.trials import Json, check_slo, simulate_points
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source
from dryserve.workload.spec import WorkloadSpec

_PRECISION = 1.02
_RANGE = 1024  # how far the load is scaled, either way
_LONGEST = 200_000  # requests, past which a run is not lengthened
_MOST_PROGRAMS = 5000
_ROUNDS = 10  # of a closed loop's clients


def capacity(source: Source, workers: Workers) -> Json:
    """Doubles or halves the load until the verdict turns, and then bisects."""
    scenario = source.load()
    check_slo(scenario, source)
    if scenario.workload is None:
        raise InputError("The scenario has no workload. Give a trace, or describe requests under `workload`.")
    points: dict[str, Point] = {}
    trials: dict[float, Json] = {}
    met, missed, scale = 0.0, inf, 1.0
    while 1 / _RANGE <= scale <= _RANGE and missed > met * _PRECISION:
        settings = _scaled(scenario.workload, scale, "workload")
        if (point := points.get(repr(settings))) is None:  # clients come in whole numbers
            point = points[repr(settings)] = Point(settings, source.load(settings), None)
            simulate_points([point], workers)
        if point.summary is None:
            raise InputError(point.reason)
        trials[scale] = _trial(point, scale)
        met, missed = (scale, missed) if point.passes else (met, scale)
        scale = 2 * met if missed == inf else missed / 2 if not met else sqrt(met * missed)
    notes = list(trials[1.0]["summary"]["notes"])
    if missed == inf:
        notes.append("No load that was tried misses the SLO: the workload is too short or too light to find the limit.")
    if scenario.workload.trace and not scenario.workload.replaces_times:
        notes.append("The trace is played faster or slower, which also shortens or lengthens its peaks.")
    return {
        "best": trials.get(met),
        "first_miss": trials.get(missed),
        "serve": launch_command(scenario.serve),
        "candidates": [trials[scale] for scale in sorted(trials)],
        "notes": notes,
    }


def _trial(point: Point, scale: float) -> Json:
    assert point.summary is not None
    return {
        "scale": scale,
        "settings": point.settings,
        "rate": point.settings.get("workload.rate") or point.summary["request_throughput"],
        "meets_slo": point.passes,
        "reason": point.reason,
        "summary": point.summary,
    }


def _scaled(spec: WorkloadSpec, scale: float, prefix: str) -> dict[str, Any]:
    """A generated workload grows with its rate: if it were over sooner, its queue would not have time to show."""
    if spec.classes and not spec.trace:
        parts = [_scaled(one, scale, f"{prefix}.classes.{name}") for name, one in spec.classes.items()]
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
        wanted = _ROUNDS * keys["concurrency"] if spec.concurrency else ceil(spec.requests * scale)
        keys["requests"] = max(spec.requests, min(wanted, _LONGEST))
    elif agents and agents.programs:
        keys["agents.programs"] = max(agents.programs, min(ceil(agents.programs * scale), _MOST_PROGRAMS))
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
