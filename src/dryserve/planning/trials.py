"""Simulating points on the workers."""

import gc
from collections.abc import Sequence

import msgspec

from dryserve.errors import InputError
from dryserve.metrics.results import ARRIVAL, COMPLETED, STATUS, WIDTH
from dryserve.planning.load import peak_hour_rate
from dryserve.planning.referee import Hopeless, Referee
from dryserve.planning.slo import Json, is_at_risk, why_missed
from dryserve.planning.space import Point
from dryserve.planning.workers import Workers
from dryserve.runtime import hot_section
from dryserve.scenario.schema import Scenario
from dryserve.simulation import run


def simulate_points(points: Sequence[Point], workers: Workers, allowance: Json | None = None, later: int = 0) -> None:
    """With a referee's `allowance`, hopeless runs stop early. About `later` runs will follow these."""
    tasks = [{"scenario": msgspec.to_builtins(point.scenario), "allowance": allowance} for point in points]
    for position, outcome in workers.map(trial, tasks, later):
        for name, value in outcome.items():
            setattr(points[position], name, value)


def trial(task: Json) -> Json:
    """Runs on a worker, and gives attributes of the point. The scenario comes as it was loaded, with no secret."""
    with hot_section():
        outcome = _outcome(task)
        # A fleet is full of cycles. Left to age, a dozen would pile up, and each be traversed three times.
        gc.collect(0)
    return outcome


def _outcome(task: Json) -> Json:
    scenario = msgspec.convert(task["scenario"], Scenario)
    try:
        result = run(scenario, watch=task["allowance"] and Referee(**task["allowance"]))
    except Hopeless as stop:
        return {"status": "stopped-early", "reason": stop.reason, "reached": stop.reached}
    except InputError as error:
        return {"status": "cannot-run", "reason": str(error), "reached": 0.0}
    table = result.results.table
    arrivals = (table[at + ARRIVAL] for at in range(0, len(table), WIDTH) if table[at + STATUS] == COMPLETED)
    return {
        "status": "simulated",
        "reason": why_missed(result, scenario),
        "reached": 1.0,
        "summary": result.summary,
        "at_risk": is_at_risk(result, scenario),
        "peak_hour_rate": peak_hour_rate(arrivals) if result.summary["duration"] > 3600 else None,
    }
