"""Runs a scenario under the fast scheduler and the real one, and finds where they first differ."""

from array import array
from collections import defaultdict
from itertools import chain, zip_longest
from math import isclose
from typing import Any

from msgspec import Struct, structs

from dryserve.engines.base import Listener, Row
from dryserve.engines.real.launcher import Launcher
from dryserve.scenario.schema import Scenario
from dryserve.simulation import Progress, Result, run


class Step(Struct, frozen=True):
    start_ps: int
    end_ps: int
    rows: list[Row]


class Difference(Struct, frozen=True):
    where: str
    fast: Step | dict[str, Any] | None  # None where one side has no such step
    real: Step | dict[str, Any] | None


class Verdict(Struct, frozen=True):
    requests: int
    steps: int
    difference: Difference | None


class _Recording(Listener):
    def __init__(self) -> None:
        super().__init__(True)
        self.steps: dict[tuple[int, int], list[tuple[int, int, array[int]]]] = defaultdict(list)

    def step(self, replica: int, rank: int, start: int, end: int, rows: list[Row]) -> None:
        self.steps[replica, rank].append((start, end, array("i", chain.from_iterable(rows))))


def verify(scenario: Scenario, launcher: Launcher, progress: Progress | None = None) -> Verdict:
    fast, real = _Recording(), _Recording()
    fast_result = run(structs.replace(scenario, scheduler="fast"), listener=fast)
    real_result = run(structs.replace(scenario, scheduler="real"), progress, real, launcher=launcher)
    difference = _first_step(fast, real) or _first_request(fast_result, real_result) or _gaps(fast_result, real_result)
    return Verdict(real_result.results.size, sum(map(len, real.steps.values())), difference)


def _first_step(fast: _Recording, real: _Recording) -> Difference | None:
    """The earliest on any replica, since a difference on one can cause others."""
    found = []
    for replica, rank in sorted(fast.steps | real.steps):
        for number, pair in enumerate(zip_longest(fast.steps[replica, rank], real.steps[replica, rank])):
            if pair[0] != pair[1]:
                where = f"step {number} of replica {replica}" + (f", rank {rank}" if rank else "")
                found.append((min(step[0] for step in pair if step), where, Difference(where, *map(_step, pair))))
                break
    return min(found)[2] if found else None


def _step(recorded: "tuple[int, int, array[int]] | None") -> Step | None:
    if recorded is None:
        return None
    start, end, rows = recorded
    return Step(start, end, list(zip(rows[::3], rows[1::3], rows[2::3], strict=True)))


def _first_request(fast: Result, real: Result) -> Difference | None:
    pairs = zip(fast.requests(), real.requests(), strict=True)
    return next(
        (Difference(f"request {ours['request']}", ours, theirs) for ours, theirs in pairs if ours != theirs), None
    )


def _gaps(fast: Result, real: Result) -> Difference | None:
    ours, theirs = ({key: value for key, value in one.summary.items() if "_itl_" in key} for one in (fast, real))
    # Means are summed in another order.
    same = all(ours[key] == theirs[key] or isclose(ours[key] or 0, theirs[key] or 0, abs_tol=1e-6) for key in ours)
    return None if same else Difference("the gaps between tokens", ours, theirs)
