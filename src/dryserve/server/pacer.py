"""Moves the simulation with the wall clock, and tells each request's handler of its tokens."""

import asyncio
from collections.abc import Callable
from time import monotonic_ns

from dryserve.live import Ask, Live
from dryserve.server.choices import Choice
from dryserve.server.metrics import Metrics
from dryserve.units import NEVER, NS, SECOND

_SHORTEST_SLEEP = 0.001  # the event loop counts milliseconds, and would spin through anything shorter
MOST_YEARS = 200  # results hold nanoseconds in 64 bits, which end at 292


class Pacer:
    def __init__(self, live: Live, metrics: Metrics, time_scale: float) -> None:
        self._live = live
        self.open: set[Choice] = set()
        self.stopped = False
        self.error: Exception | None = None  # what stopped the simulation, if it failed
        self._metrics = metrics
        self._scale = time_scale
        self.started_ns: int | None = None
        self.reached = 0  # the simulated time
        self._timer: asyncio.TimerHandle | None = None
        self._timer_for = NEVER

    def _simulated(self, wall_ns: int) -> int:
        """The clock starts with the first request, as a run's does."""
        return 0 if self.started_ns is None else int((wall_ns - self.started_ns) * self._scale) * NS

    def out_of_time(self) -> bool:
        return self._simulated(monotonic_ns()) > MOST_YEARS * 365 * 86400 * SECOND

    def submit(self, arrived_ns: int, asks: list[Ask], streams: bool, wake: Callable[[Choice], None]) -> list[Choice]:
        if self.started_ns is None:
            self.started_ns = arrived_ns
        now = self._simulated(arrived_ns)
        self.reached = max(self.reached, now)
        firsts = [(ask, self._live.submit(now, ask)) for ask in asks]
        calls = [(ask, call) for ask, first in firsts for call in (first, *first.others)]
        choices = [Choice(index, ask, call, streams, wake) for index, (ask, call) in enumerate(calls)]
        self.open.update(choices)
        for choice in choices:
            choice.call.owner = choice
            if choice.call.status is not None:
                self._hear(choice)
        self._set_timer()
        return choices

    def cancel(self, choices: list[Choice]) -> None:
        unfinished = [choice for choice in choices if choice in self.open]
        if not unfinished or self.error:
            return
        self.catch_up()
        for choice in unfinished:
            if choice.call.status is None:
                self._live.cancel(choice.call, self.reached)
        self.catch_up()

    def catch_up(self) -> None:
        """Everything that is overdue happens at once, so lateness never adds up."""
        if self.stopped:
            return
        self.reached = self._simulated(monotonic_ns())
        try:
            for call in self._live.advance(self.reached):
                if call.owner is not None:
                    self._hear(call.owner)
        except Exception as error:  # nobody awaits a timer, and every client would hang
            self.error = error
            self.stop()
        else:
            self._set_timer()

    def stop(self) -> None:
        self.stopped = True
        for choice in self.open:
            choice.wake(choice)

    def _hear(self, choice: Choice) -> None:
        call = choice.call
        if call.sent > choice.counted:
            self._metrics.count_tokens(choice)
            choice.counted, choice.token_at = call.sent, call.outcome.token_at
        if call.status is not None:
            self._metrics.count_end(choice)
            self.open.remove(choice)
            call.owner = None
        choice.wake(choice)

    def _set_timer(self) -> None:
        due = self._live.next_event()
        if due >= self._timer_for or self.started_ns is None:
            return
        if self._timer is not None:
            self._timer.cancel()
        delay = due / SECOND / self._scale - (monotonic_ns() - self.started_ns) / 1e9
        self._timer = asyncio.get_running_loop().call_later(max(delay, _SHORTEST_SLEEP), self._ring)
        self._timer_for = due

    def _ring(self) -> None:
        self._timer, self._timer_for = None, NEVER
        self.catch_up()
