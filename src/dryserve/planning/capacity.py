"""The highest load at which a deployment still meets its SLO."""

from math import inf

from dryserve.errors import InputError
from dryserve.planning.break_even import break_even
from dryserve.planning.commands import launch_command
from dryserve.planning.load import Bisection, scaled
from dryserve.planning.slo import Json, check_slo, percentile
from dryserve.planning.space import Point
from dryserve.planning.trials import simulate_points
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source
from dryserve.simulation import workload_of

_PRECISION = 1.02
_RANGE = 1024  # how far the load is scaled, either way


def capacity(source: Source, workers: Workers) -> Json:
    scenario = source.load()
    check_slo(scenario, source)
    workload = workload_of(scenario)
    points: dict[str, Point] = {}
    trials: dict[float, Json] = {}
    for scale in (search := Bisection(_RANGE, _PRECISION)):
        settings = scaled(workload, scale)
        if (point := points.get(repr(settings))) is None:  # clients come in whole numbers
            point = points[repr(settings)] = Point(settings, source.load(settings))
            simulate_points([point], workers, later=search.steps_left())
        trials[scale] = _trial(point, scale)
        search.note(scale, holds=point.passes)
    notes = list(trials[1.0]["summary"]["notes"])
    if search.high == inf:
        notes.append("No load that was tried misses the SLO: the workload is too short or too light to find the limit.")
    if workload.trace and not workload.replaces_times:
        notes.append("The trace is played faster or slower, which also shortens or lengthens its peaks.")
    return {
        "best": trials.get(search.low),
        "first_miss": trials.get(search.high),
        "percentile": percentile(scenario.slo),
        "serve": launch_command(scenario.serve),
        "candidates": [trials[scale] for scale in sorted(trials)],
        "speculation": break_even(source, {}, workers, points),
        "notes": notes,
    }


def _trial(point: Point, scale: float) -> Json:
    if point.summary is None:
        raise InputError(point.reason)
    return {
        "scale": scale,
        "settings": point.settings,
        "rate": point.settings.get("workload.rate") or point.summary["request_throughput"],
        "peak_hour_rate": point.peak_hour_rate,
        "meets_slo": point.passes,
        "reason": point.reason,
        "summary": point.summary,
    }
