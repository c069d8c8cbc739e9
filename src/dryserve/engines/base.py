"""The Engine seam: one replica, as the cluster sees it."""

from heapq import heappop, heappush
from typing import Final

from mypy_extensions import i64, mypyc_attr

from dryserve.engines.door import Door
from dryserve.metrics.results import COMPLETED, NO_TOKENS, UNKNOWN, Outcome, Results
from dryserve.units import NS
from dryserve.workload.request import Request

NEVER: Final = 1 << 100
_LONGEST_GAP: Final = (1 << 62) - 1

Row = tuple[int, int, int]  # request, new tokens, context with them


@mypyc_attr(allow_interpreted_subclasses=True)
class Listener:
    """Hears what an engine does. Steps are spelled out only for a listener that asks for them."""

    def __init__(self, wants_steps: bool = False) -> None:
        self.wants_steps = wants_steps

    def ended(self, request: Request, now: int) -> None:
        """A request has completed, was refused, or was given up."""

    def step(self, replica: int, start: int, end: int, rows: list[Row]) -> None:
        """A step was launched, with these rows in order of request."""


class Engine:
    """Runs only when it is advanced. At one instant the order is completions, then all arrivals, then scheduling."""

    def __init__(self, replica: i64, results: Results, door: Door) -> None:
        self.replica = replica
        self.results = results
        self.door = door
        self.unfinished: i64 = 0
        self.prefilling_tokens: i64 = 0  # in the prompts of requests that have had no token yet
        self.logs_steps = False
        self._listeners: list[Listener] = []
        self._deadlines: list[tuple[int, int, Outcome]] = []  # when clients leave

    def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)
        self.logs_steps = self.logs_steps or listener.wants_steps

    def submit(self, request: Request, now: int) -> None:
        """Take a request at the time to which the engine was last advanced."""
        empty = request.input_tokens < 1 or request.output_tokens < 1 or request.max_tokens < 1
        status: i64 = NO_TOKENS if empty else self.door.refusal(request, self.unfinished, self.prefilling_tokens)
        self.unfinished += 1
        self.prefilling_tokens += request.input_tokens
        if status != COMPLETED:
            self._report(Outcome(request, now), status, now)
            return
        outcome = self._accept(request, now)
        if request.patience_ns:
            heappush(self._deadlines, (now + int(request.patience_ns) * NS, int(request.index), outcome))

    def advance(self, until: int) -> None:
        """Deliver the results that are due by `until`, and schedule whatever is scheduled before it."""
        while self._deadlines and self._deadlines[0][0] <= until:
            deadline, _, outcome = heappop(self._deadlines)
            if not outcome.ended:
                self._run(deadline)
            if not outcome.ended:
                self._cancel(outcome, deadline)
        self._run(until)

    def next_event(self) -> int:
        """A time worth advancing to, before which no request ends unless more arrive; NEVER for an idle engine."""
        due = self._next_event()
        return min(due, self._deadlines[0][0]) if self._deadlines and due != NEVER else due

    # What a scheduler, fast or real, provides.

    def _accept(self, request: Request, now: int) -> Outcome:
        raise NotImplementedError

    def _cancel(self, outcome: Outcome, now: int) -> None:
        """The client has left. The request ends when the scheduler has heard of it."""
        raise NotImplementedError

    def _run(self, until: int) -> None:
        raise NotImplementedError

    def _next_event(self) -> int:
        raise NotImplementedError

    # What it reports with.

    def _stream(self, outcome: Outcome, now: int, flush: bool) -> None:
        """The request has generated more. Tokens that are sent together share their gap equally."""
        unsent = outcome.generated - outcome.sent
        if outcome.first_token_at == UNKNOWN:
            outcome.first_token_at = now
            self.prefilling_tokens -= outcome.request.input_tokens
        elif flush or unsent >= self.door.stream_interval:
            self.results.gaps.add(gap(outcome.token_at, now) // unsent, 0, 1, unsent)
        else:
            return
        outcome.token_at = now
        outcome.sent = outcome.generated

    def _report(self, outcome: Outcome, status: i64, now: int) -> None:
        outcome.ended = True
        self.unfinished -= 1
        if outcome.first_token_at == UNKNOWN:
            self.prefilling_tokens -= outcome.request.input_tokens
        self.results.add(outcome, status, self.replica, now)
        for listener in self._listeners:
            listener.ended(outcome.request, now)

    def _log_step(self, start: int, end: int, rows: list[Row]) -> None:
        rows.sort()
        for listener in self._listeners:
            listener.step(self.replica, start, end, rows)


def gap(start: int, end: int) -> i64:
    return min(end - start, _LONGEST_GAP)
