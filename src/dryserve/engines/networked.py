"""Schedulers whose steps cross a shared fabric, so that a step's end is not known when it is launched."""

from collections import deque
from collections.abc import Callable

from mypy_extensions import i64

from dryserve.cost.base import Batch, Cost
from dryserve.engines.data_parallel import Lockstep
from dryserve.engines.server import Server
from dryserve.network.collectives.exchange import Use
from dryserve.units import NEVER

# Takes a step's exchanges, its closed-form duration, when it is ready, and what to call with its start and end.
Runner = Callable[[list[Use], int, int, Callable[[int, int], None]], None]


class _Flight:
    def __init__(self, ranks: list[Server], uses: list[Use], duration: int, ready_at: int, expected_end: int) -> None:
        self.ranks = ranks
        self.uses = uses
        self.duration = duration
        self.ready_at = ready_at
        self.expected_end = expected_end  # which also names it to the schedulers
        self.after: _Flight | None = None  # in a pipeline, the step that samples the tokens which this one takes in
        self.end = NEVER


class Networked(Lockstep):
    """Schedulers commit a step with its closed-form times, and wait for its result until it has really ended."""

    def __init__(self, ranks: list[Server], by_load: bool, cost: Cost, stages: i64, runner: Runner) -> None:
        super().__init__(ranks, by_load, cost, stages)
        self._runner = runner
        self._held: deque[_Flight] = deque()
        self._flying: deque[_Flight] = deque()
        self._recent: deque[_Flight] = deque(maxlen=2 * stages + 2)
        self._landed_at = 0
        for rank in ranks:
            rank.open_ended = True

    def _launch(self, stepping: list[Server], batches: list[Batch], launched_at: int) -> tuple[int, int]:
        duration = int(self._duration(batches))
        inputs_at = max([rank.earliest_start(0, duration) for rank in stepping])
        stages = int(self._pipeline.stages)
        after = next((one for one in self._recent if stages > 1 and one.expected_end == inputs_at), None)
        ready_at = launched_at if after else max(launched_at, inputs_at)
        free_at = self._landed_at if stages == 1 else 0
        for earlier in [*self._flying, *self._held]:
            free_at = max(free_at, earlier.ready_at) + earlier.duration // stages
        start = max(ready_at, free_at)
        end = max(start + duration, self._recent[-1].expected_end + 1 if self._recent else 1)
        flight = _Flight(stepping, self._cost.traffic(batches), duration, ready_at, end)
        flight.after = after
        self._recent.append(flight)
        self._held.append(flight)
        self._release()
        self._pipeline.free_at = start + duration // stages
        return start, end

    def _release(self) -> None:
        while self._held:
            flight = self._held[0]
            if flight.after is not None:
                if flight.after.end == NEVER:
                    return
                flight.ready_at = max(flight.ready_at, flight.after.end)
                flight.after = None
            self._flying.append(self._held.popleft())
            self._runner(flight.uses, flight.duration, flight.ready_at, self._land)

    def _land(self, start: int, end: int) -> None:
        flight = self._flying.popleft()
        self._landed_at = flight.end = end
        for rank in flight.ranks:
            rank.finish(start, end)
        self._release()
        for listener in self.ranks[0].listeners:
            listener.stirred()
