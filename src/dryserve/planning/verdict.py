"""From the points of a search to its answer: the best, the finalists and the Pareto front."""

from math import inf

from msgspec import to_builtins

from dryserve.planning.commands import benchmark_command, launch_command
from dryserve.planning.slo import Json, percentile, refused
from dryserve.planning.space import Point, Space

_LATENCY = "mean_e2e_latency_ms"
_FINALISTS = 4
_COMPARED = ("mean_ttft_ms", "mean_tpot_ms", "output_throughput")
_SAME_WITHOUT_BARS = 0.01


def _figure(point: Point, key: str, absent: float = inf) -> float:
    value = (point.summary or {}).get(key)
    return absent if value is None else float(value)


def by_cost(point: Point) -> tuple[float, ...]:
    return point.cost, _figure(point, _LATENCY)


def _by_goodput(point: Point) -> tuple[float, ...]:
    """Refusing requests is no way to a high goodput."""
    return not point.passes, bool(point.summary and refused(point.summary)), -_figure(point, "goodput", 0), point.cost


def _by_closeness(point: Point) -> tuple[float, ...]:
    return not _is_sound(point), -_figure(point, "worst_hour_attainment", 0), _figure(point, _LATENCY), point.cost


def _is_sound(point: Point) -> bool:
    return point.summary is not None and not refused(point.summary) and not point.summary["queue_grows"]


def usable(space: Space) -> list[Point]:
    """The simulated points that can be the answer, best first."""
    done = _eligible(space)
    if all(point.summary and point.summary["meets_slo"] is None for point in done):
        return sorted(filter(_is_sound, done), key=by_cost)
    if space.scenario.owned_gpus:
        return sorted((point for point in done if _figure(point, "goodput", 0)), key=_by_goodput)
    return sorted((point for point in done if point.passes), key=by_cost)


def _eligible(space: Space) -> list[Point]:
    return [point for point in space.points if point.summary and point.ranked and _is_owned(point)]


def _is_owned(point: Point) -> bool:
    return point.scenario is not None and sum(point.gpus.values()) <= (point.scenario.owned_gpus or inf)


def reject_unfit(space: Space) -> None:
    """Points that cannot be the answer, however they would fare."""
    for point in space.points:
        if point.scenario is None or point.reason:
            continue
        if not _is_owned(point):
            point.reason = f"It needs {sum(point.gpus.values()):,} GPUs, and you own {point.scenario.owned_gpus:,}."
        elif not point.ranked:
            point.reason = "Not ranked: it differs in a cache setting, and the trace says nothing of prefixes."


def answer(space: Space) -> Json:
    """What `--json` prints."""
    reject_unfit(space)
    ranked = usable(space)
    best = ranked[0] if ranked else None
    front = _front(ranked)
    finalists = _finalists(ranked, front, bool(space.scenario.owned_gpus))
    simulated = _eligible(space)
    closest = min(simulated, key=_by_closeness) if simulated and not best else None
    for point in space.points:
        if point is not best and not point.reason:
            point.reason = _why_not(point, best)
    candidates = {point: _candidate(point) for point in space.points}
    numbers = {point: number for number, point in enumerate(space.points)}
    for point in finalists:
        alike = [other for other in finalists if other is not point and _alike(point, other)]
        candidates[point]["indistinguishable_from"] = [numbers[other] for other in alike]
    judged = any(point.summary and point.summary["meets_slo"] is not None for point in simulated) or space.scenario.slo
    return {
        "best": candidates[best] if best else None,
        "candidates": list(candidates.values()),
        "goal": "no-slo" if not judged else "goodput" if space.scenario.owned_gpus else "cost",
        "finalists": [numbers[point] for point in finalists],
        "pareto": [numbers[point] for point in front],
        "closest": candidates[closest] if closest else None,
        "percentile": percentile(space.scenario.slo),
        "search": space.shown,
        "slo": None if "slo" in space.searched else to_builtins(space.scenario.slo),
        "prices": space.prices,
        "notes": space.notes,
    }


def _finalists(ranked: list[Point], front: list[Point], owned: bool) -> list[Point]:
    """One stands for all whose settings made no difference, such as the routers of a single replica."""
    distinct: dict[tuple[float, ...], Point] = {}
    for point in ranked:
        distinct.setdefault((point.cost, *(_figure(point, key) for key in _COMPARED)), point)
    ranked = list(distinct.values())
    rivals = [point for point in ranked[1:] if owned or point.cost == ranked[0].cost]
    return list(dict.fromkeys([*ranked[:1], *rivals[:2], *front, *ranked]))[:_FINALISTS]


def _front(points: list[Point]) -> list[Point]:
    front: list[Point] = []
    for point in sorted(points, key=by_cost):
        if _is_sound(point) and (not front or _figure(point, _LATENCY) < _figure(front[-1], _LATENCY)):
            front.append(point)
    return front


def _why_not(point: Point, best: Point | None) -> str:
    if point.summary and not _is_sound(point):
        return "Its queue keeps growing." if point.summary["queue_grows"] else "It refuses requests."
    if best is None:
        return "Not simulated."
    if point.summary and point.scenario and point.scenario.owned_gpus and point.summary["goodput"] is not None:
        return "Its goodput is no higher than the best's."
    if point.cost > best.cost:
        return "It costs more than the best." if point.summary else "Not simulated: it costs more than the best."
    if point.summary:
        return "It costs as much as the best, and is no faster."
    return "Not simulated: it costs no less than the best."


def _alike(one: Point, other: Point) -> bool:
    """Whether they cost the same, and each one's figures lie within the other's error bars."""
    return one.cost == other.cost and all(_within(one, other, key) and _within(other, one, key) for key in _COMPARED)


def _within(one: Point, other: Point, key: str) -> bool:
    assert other.summary is not None
    own = _figure(other, key, 0)
    close = own * (1 - _SAME_WITHOUT_BARS), own * (1 + _SAME_WITHOUT_BARS)
    low, high = (other.summary["error_bars"] or {}).get(key) or close
    return bool(low <= _figure(one, key, 0) <= high)


def _candidate(point: Point) -> Json:
    scenario, summary = point.scenario, point.summary
    candidate = {
        "settings": point.settings,
        "serve": scenario and launch_command(scenario.serve),
        "engine_version": scenario and scenario.serve.version,
        "gpus": sum(point.gpus.values()) or None,
        "cost_per_hour": point.cost_per_hour,
        "meets_slo": summary["meets_slo"] if summary else None if point.status == "not-simulated" else False,
        "status": point.status,
        "reason": point.reason,
    }
    if scenario and scenario.prefill:
        candidate["prefill_serve"] = launch_command(scenario.prefill.serve or scenario.serve)
    if scenario and summary:
        candidate["benchmark"], candidate["benchmark_note"] = benchmark_command(scenario, summary, point.peak_hour_rate)
        candidate["at_risk"] = point.at_risk
    return candidate | {"summary": summary}
