"""The load at which speculative decoding stops paying: where requests take no less time with it than without."""

from collections.abc import Mapping
from math import inf
from operator import itemgetter

from dryserve.deployment.features import speculates, without_speculation
from dryserve.errors import InputError
from dryserve.planning.load import Bisection, scaled
from dryserve.planning.slo import Json
from dryserve.planning.space import Point
from dryserve.planning.trials import simulate_points
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source

_PRECISION = 1.1
_RANGE = 128  # how far the load is scaled, either way
_ENOUGH_S = 60  # of arrivals, for a mean latency; or
_LIFETIMES = 50  # times as long as a request takes, if that is more
_MOSTLY = 0.5  # of the requests' time


def break_even(
    source: Source, settings: Json, workers: Workers, simulated: Mapping[str, Point] | None = None
) -> Json | None:
    """None if the scenario does not speculate, has no load to change, or cannot run both ways.

    `simulated` has the runs with speculation that are there already, by the `repr` of their load.
    """
    scenario = source.load(settings)
    if scenario.workload is None or not speculates(scenario.serve):
        return None
    by_load: dict[str, Json | None] = {}
    by_scale: dict[float, Json] = {}
    enough_s = inf
    for scale in (search := Bisection(_RANGE, _PRECISION)):
        try:
            load = scaled(scenario.workload, scale, enough_s)
        except InputError:
            return None
        if repr(load) not in by_load:  # clients come in whole numbers
            point = (simulated or {}).get(repr(load)) or Point(load, source.load(settings | load))
            by_load[repr(load)] = _compare(point, scale, workers, later=2 * search.steps_left())
        if (trial := by_load[repr(load)]) is None:
            return None
        by_scale[scale] = trial
        if scale == 1:
            enough_s = max(_ENOUGH_S, _LIFETIMES * trial["plain_e2e_ms"] / 1000)
        search.note(scale, holds=trial["e2e_ms"] < trial["plain_e2e_ms"])
        if trial["saturated"] and search.high == inf:
            break
    trials = sorted(filter(None, by_load.values()), key=itemgetter("scale"))
    return {"pays_at": by_scale.get(search.low), "stops_at": by_scale.get(search.high), "trials": trials}


def _compare(point: Point, scale: float, workers: Workers, later: int) -> Json | None:
    assert point.scenario is not None
    without = Point(point.settings, without_speculation(point.scenario))
    simulate_points([without] if point.summary else [point, without], workers, later=later)
    drafted, plain = point.summary, without.summary
    if not (drafted and plain and drafted["accept_length"] and plain["completed"]):
        return None
    return {
        "scale": scale,
        "settings": point.settings,
        "rate": point.settings.get("workload.rate") or drafted["request_throughput"],
        "e2e_ms": drafted["mean_e2e_latency_ms"],
        "plain_e2e_ms": plain["mean_e2e_latency_ms"],
        "saturated": _is_saturated(drafted) and _is_saturated(plain),
    }


def _is_saturated(summary: Json) -> bool:
    """More load then only lengthens the queue."""
    return bool(summary["queue_grows"] or summary["mean_queue_ms"] > _MOSTLY * summary["mean_e2e_latency_ms"])
