"""One scheduler, fast or real, with the API server before it and the clients that wait on it."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Final

from mypy_extensions import i64

from dryserve.cache.bus import Bus
from dryserve.cost.base import Batch, Cost
from dryserve.engines.base import Engine, Listener, Row
from dryserve.engines.door import Door
from dryserve.engines.features.acceptance import Acceptance
from dryserve.engines.features.tally import Tally
from dryserve.engines.pipeline import Pipeline
from dryserve.metrics.results import COMPLETED, NO_TOKENS, UNKNOWN, Outcome, Results
from dryserve.units import NS
from dryserve.workload.request import Extras, Request
from dryserve.workload.sample import Sample

_LONGEST_GAP: Final = (1 << 62) - 1


class Server(Engine):
    def __init__(self, replica: i64, results: Results, cost: Cost, door: Door, stages: i64) -> None:
        self.replica = replica
        self.rank: i64 = 0
        self.results = results
        self.cost = cost
        self.door = door
        self.pipeline = Pipeline(stages)
        self.batch = Batch(cost.window)
        self.now = 0  # the scheduler's own time, which is ahead while it waits for a step
        self.idle = True
        self.led = False  # whether its passes are made from outside, with `propose` and `commit`
        self.asks_to_decode = False  # whether such a pass stops short of a decode, `undecided`, until `decide`
        self.undecided = False
        self.open_ended = False  # whether the times given to `commit` are forecasts, which `finish` replaces
        self.unfinished: i64 = 0
        self.prefilling_tokens: i64 = 0  # in the prompts of requests that have had no token yet
        self.logs_steps = False
        self.stops_at_first_tokens = False  # whether `next_event` does
        self.listeners: list[Listener] = []
        self.make_tallies: Callable[[], list[Tally]] | None = None  # called for the first request with extras
        self.acceptance: Acceptance | None = None  # under speculation
        self.bus: Bus | None = None  # that its cache tier's copies cross
        self._tallies: list[Tally] = []
        self._tallied = False  # whether the step being formed has such a request
        self._reader: Listener | None = None  # the one that wants tokens
        self._followed: dict[Request, tuple[Outcome, int]] = {}  # its requests and any samples, with when they queue
        self._timers: list[tuple[int, int, Outcome | None]] = []  # arrivals at the scheduler, clients leaving, alarms
        self._timers_set = 0
        self._intake_free_at = 0

    def listen(self, listener: Listener) -> None:
        self.listeners.append(listener)
        self.logs_steps = self.logs_steps or listener.wants_steps
        self.stops_at_first_tokens = self.stops_at_first_tokens or listener.wants_first_tokens
        if listener.wants_tokens:
            self._reader = listener

    def take_rank(self, rank: i64) -> None:
        self.rank = rank

    def load(self) -> i64:
        return self.unfinished

    def submit(self, request: Request, now: int) -> None:
        empty = request.input_tokens < 1 or request.output_tokens < 1 or request.max_tokens < 1
        status: i64 = NO_TOKENS if empty else self._refusal(request)
        self.unfinished += 1
        self.prefilling_tokens += request.input_tokens
        if status != COMPLETED:
            self._report(Outcome(request, now), status, now)
            return
        outcome = self._outcome(request, now)
        busy, latency = self.cost.intake_time(request.input_tokens, self.unfinished - 1)
        if isinstance(request, Sample):
            self._take_in_sample(request, busy, now)
        else:
            self._intake_free_at = max(now, self._intake_free_at) + int(busy)
        ready_at = self._intake_free_at if request.extras is None else self._prepare(request, request.extras)
        queued_at = ready_at + int(latency)
        if self._reader is not None or isinstance(request, Sample):
            self._followed[request] = outcome, queued_at
        if queued_at == now:
            self._fire(outcome, now)
        else:
            self._set_timer(queued_at, outcome)
        if request.patience_ns:
            self._set_timer(max(queued_at, outcome.arrived_at + int(request.patience_ns) * NS), outcome)

    def _prepare(self, request: Request, extras: Extras) -> int:
        """When its images are processed, which is once for all its samples."""
        if self.make_tallies is not None and (extras.route is None or extras.adapter or extras.schema):
            self._tallies, self.make_tallies = self.make_tallies(), None
            for tally in self._tallies:
                tally.counts = self.results.counts
        ready_at = self._intake_free_at
        if isinstance(request, Sample) and request.first is not None:
            return max(ready_at, request.first.prepared_at)
        for tally in self._tallies:
            ready_at = tally.prepare(extras, ready_at)
        if isinstance(request, Sample):
            request.prepared_at = ready_at
        return ready_at

    def _refusal(self, request: Request) -> i64:
        if not isinstance(request, Sample):
            return self.door.refusal(request, self.unfinished, self.prefilling_tokens)
        if request.first is not None:  # all are let in, or none
            return COMPLETED
        return self.door.refusal(request.parent, self.unfinished + request.parent.samples - 1, self.prefilling_tokens)

    def _take_in_sample(self, sample: Sample, busy: i64, now: int) -> None:
        """The prompt is tokenized once, whichever ranks its samples go to."""
        free_at = max(now, self._intake_free_at)
        sample.tokenized_at = free_at + int(busy) if sample.first is None else max(free_at, sample.first.tokenized_at)
        self._intake_free_at = sample.tokenized_at

    def cancel(self, request: Request, now: int) -> None:
        if request in self._followed:
            outcome, queued_at = self._followed[request]
            self._set_timer(max(now, queued_at), outcome)

    def advance(self, until: int) -> None:
        timers = self._timers
        while True:
            while timers and (stale := timers[0][2]) is not None and stale.ended:
                heappop(timers)
            self._run(min(until, timers[0][0]) if timers else until)  # which may set an earlier timer
            if not timers or timers[0][0] > until:
                return
            due, _, outcome = heappop(timers)
            if outcome is None:
                self.wake(due)
            elif not outcome.ended:
                self._fire(outcome, due)

    def next_event(self) -> int:
        due = self._next_event()
        return min(due, self._timers[0][0]) if self._timers else due

    def _set_timer(self, due: int, outcome: Outcome | None) -> None:
        """Without a request, it only wakes the scheduler."""
        self._timers_set += 1
        heappush(self._timers, (due, self._timers_set, outcome))

    def _fire(self, outcome: Outcome, now: int) -> None:
        if outcome.queued_at == UNKNOWN:
            outcome.queued_at = now
            if outcome.request.extras is not None:
                self._accept_extras(outcome, now)
            self._accept(outcome)
        else:
            self._cancel(outcome)
        self.wake(now)

    def _accept_extras(self, outcome: Outcome, now: int) -> None:
        for tally in self._tallies:
            tally.accept(outcome, now)

    def wake(self, now: int) -> None:
        """Something has changed, so an idle scheduler makes a pass."""
        if self.idle:
            self.idle = False
            self.now = max(self.now, now)

    # What a scheduler, fast or real, provides.

    def propose(self, now: int) -> Batch:
        """Make a scheduling pass. The batch may be empty."""
        raise NotImplementedError

    def decide(self, decodes: bool) -> Batch:
        """Go on with a pass that is undecided."""
        raise NotImplementedError

    def commit(self, launched_at: int, start: int, end: int) -> None:
        """Finish that pass: the host is done with its step at `launched_at`, and the GPU at `end`."""
        raise NotImplementedError

    def finish(self, start: int, end: int) -> None:
        """The oldest open-ended step has ended. While the scheduler waits for one, its own time is NEVER."""
        raise NotImplementedError

    def earliest_start(self, launched_at: int, duration: i64) -> int:
        """A step may have to wait for KV from the host, or in a pipeline for the tokens that its decodes take in."""
        return launched_at

    def _outcome(self, request: Request, now: int) -> Outcome:
        return Outcome(request, now)

    def _accept(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def _cancel(self, outcome: Outcome) -> None:
        """The client has left. The request ends when the scheduler has heard of it."""
        raise NotImplementedError

    def _run(self, until: int) -> None:
        raise NotImplementedError

    def _next_event(self) -> int:
        raise NotImplementedError

    # What it reports with.

    def _count(self, outcome: Outcome, tokens: i64, context: i64, verifies: bool) -> None:
        """Add a request to the batch."""
        if verifies:
            self.batch.add_verify(tokens, context)
        else:
            self.batch.add(tokens, context)
        if outcome.request.extras is not None:
            self._tallied = True
            for tally in self._tallies:
                tally.add(outcome, tokens, context)
            outcome.encoding = None
            if (route := outcome.request.extras.route) is not None:
                if self.batch.routes is None:
                    self.batch.routes = []
                self.batch.routes.append((outcome.request.index, context - tokens, context, route))

    def _close_batch(self) -> Batch:
        if self._tallied:
            self._tallied = False
            for tally in self._tallies:
                tally.close(self.batch)
        return self.batch

    def _generated(self, outcome: Outcome, total: i64) -> None:
        """One step has brought the answer to that length."""
        if self.acceptance is not None and 0 < outcome.generated < total:
            self.results.speculated_steps += 1
            self.results.speculated_tokens += total - outcome.generated
        outcome.generated = total

    def _stream(self, outcome: Outcome, now: int, flush: bool) -> None:
        """The request has generated more. Tokens that are sent together share their gap equally."""
        unsent = outcome.generated - outcome.sent
        if outcome.first_token_at == UNKNOWN:
            outcome.first_token_at = now
            self.prefilling_tokens -= outcome.request.input_tokens
            for listener in self.listeners:
                listener.first_token(outcome.request)
        elif flush or unsent >= self.door.stream_interval:
            self.results.gaps.add(gap(outcome.token_at, now) // unsent, 0, 1, unsent)
        else:
            return
        outcome.token_at = now
        outcome.sent = outcome.generated
        if self._reader is not None:
            self._reader.tokens(outcome)

    def _report(self, outcome: Outcome, status: i64, now: int) -> None:
        outcome.ended = True
        if self._followed:
            self._followed.pop(outcome.request, None)
        self.unfinished -= 1
        if outcome.first_token_at == UNKNOWN:
            self.prefilling_tokens -= outcome.request.input_tokens
        self.results.add(outcome, status, self.replica, now)
        for listener in self.listeners:
            listener.ended(outcome, status, now)

    def _wants_steps(self, start: int, end: int) -> bool:
        return any(one.wants_steps and one.steps_from <= end and start <= one.steps_until for one in self.listeners)

    def _log_step(self, start: int, end: int, rows: list[Row]) -> None:
        rows.sort()
        for listener in self.listeners:
            listener.step(self.replica, self.rank, start, end, rows)


def gap(start: int, end: int) -> i64:
    return min(end - start, _LONGEST_GAP)
