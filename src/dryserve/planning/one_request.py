"""Where one request's time went."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from dryserve.deployment.deploy import deploy
from dryserve.engines.base import Listener, Row
from dryserve.errors import InputError
from dryserve.metrics.results import INDEX, WIDTH, Results
from dryserve.metrics.rows import request_row
from dryserve.planning.explain import shared_launcher
from dryserve.scenario.schema import Scenario
from dryserve.simulation import run
from dryserve.units import MS, SECOND, US

if TYPE_CHECKING:
    from dryserve.engines.real.launcher import Launcher


class _Ended(Exception):
    """Its argument is the request's row."""


class _Steps(Listener):
    def __init__(self, replica: int, start: int, end: int) -> None:
        super().__init__(True)
        self.replica = replica
        self.steps_from, self.steps_until = start, end
        self.by_rank: dict[int, list[tuple[int, int, list[Row]]]] = defaultdict(list)

    def step(self, replica: int, rank: int, start: int, end: int, rows: list[Row]) -> None:
        if replica == self.replica and self.steps_from <= end and start <= self.steps_until:
            self.by_rank[rank].append((start, end, rows))


def explain_request(scenario: Scenario, number: int) -> dict[str, Any]:
    """The request's row, and `parts_ms`, which add up to its time from end to end."""
    with shared_launcher(scenario) as launcher:
        row = _run_until(scenario, number, launcher)
        start = round(row["arrival_s"] * SECOND)
        steps = _Steps(row["replica"], start - US, start + round(row["e2e_ms"] * MS) + US)
        _run_until(scenario, number, launcher, steps)
    speculation = deploy(scenario).settings.features.speculation
    parts: dict[str, float] = defaultdict(float)
    if row["queue_ms"] is not None:
        parts["waiting in the queue"] = row["queue_ms"]
    for taken in steps.by_rank.values():
        _add_steps(parts, taken, row, speculation.verified if speculation else 1)
    elsewhere = "the prefill pool, moving KV, " if scenario.prefill else ""
    parts[f"{elsewhere}the API server and the host"] = max(row["e2e_ms"] - sum(parts.values()), 0)
    return row | {"parts_ms": {name: round(time, 6) for name, time in parts.items() if time > 1e-6}}


def _run_until(
    scenario: Scenario, number: int, launcher: "Launcher | None", steps: _Steps | None = None
) -> dict[str, Any]:
    """The request's row. What follows its end is not simulated."""
    seen = 0

    def watch(results: Results, *_: object) -> None:
        nonlocal seen
        for at in range(seen, len(results.table), WIDTH):
            if results.table[at + INDEX] == number:
                raise _Ended(request_row(results, at))
        seen = len(results.table)

    try:
        results = run(scenario, launcher=launcher, listener=steps, watch=watch).results
        watch(results)
    except _Ended as ended:
        return dict(ended.args[0])
    raise InputError(f"--request {number}: the workload's requests are 0 to {results.size - 1}.")


def _add_steps(
    parts: dict[str, float], steps: list[tuple[int, int, list[Row]]], row: dict[str, Any], verified: int
) -> None:
    """A decode has up to `verified` tokens, and its context falls back when drafts are rejected."""
    own = [next((one for one in rows if one[0] == row["request"]), None) for _, _, rows in steps]
    taken = [at for at, one in enumerate(own) if one is not None]
    if not taken:
        return
    counted, finish = 0, round(row["arrival_s"] * SECOND + row["e2e_ms"] * MS)
    computed = 0
    for at in range(taken[0], taken[-1] + 1):
        (start, end, rows), mine = steps[at], own[at]
        prefills = any(new > verified for _, new, _ in rows)
        if mine is None:
            part = "held up by others' prefills" if prefills else "waiting to run again"
        elif mine[2] <= computed and not (mine[1] == verified > 1 and mine[2] > row["input_tokens"]):
            part = "computing again after a preemption"
        elif mine[2] <= row["input_tokens"]:
            part = "its prefill"
        else:
            part = "decoding beside others' prefills" if prefills else "decoding"
        computed = max(computed, mine[2] if mine else 0)
        parts[part] += max(min(end, finish) - max(start, counted), 0) / MS  # a pipeline's steps overlap
        counted = max(counted, end)
