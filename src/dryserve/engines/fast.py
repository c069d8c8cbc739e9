"""The event loop that vLLM and SGLang have in common, with work done only where something changes.

A pass schedules a step and launches it. With overlap the host then waits for the step before it, and without for this
one; a pipeline has one more in flight for each further stage. Passes that would only repeat a decode are taken
together, as a span.
"""

from collections import deque

from mypy_extensions import i64

from dryserve.cost.base import Batch, Cost
from dryserve.engines.base import Row
from dryserve.engines.door import Door
from dryserve.engines.roster import Roster
from dryserve.engines.sequence import OpenStep, Step
from dryserve.engines.server import gap
from dryserve.engines.span import Span
from dryserve.metrics.meter import Meter
from dryserve.metrics.results import Discarded, Results
from dryserve.units import NEVER


class FastEngine(Roster):
    def __init__(
        self,
        replica: i64,
        results: Results,
        cost: Cost,
        door: Door,
        page_size: i64,
        overlap: bool,
        stages: i64,
        spans: bool,
    ) -> None:
        super().__init__(replica, results, cost, door, page_size, stages, spans)
        self.overlap = overlap
        self.depth = stages + 1 if overlap else stages
        self.meter = Meter(results.timeline, replica, isinstance(results, Discarded))
        self._span = Span(overlap)
        # A ring, in which a pass that launches nothing takes a place.
        self._steps = [self._step] + [Step() for _ in range(self.depth - 1)]
        self._turn: i64 = 0
        self._open: deque[OpenStep] = deque()
        self._waiting_since = 0  # for one of those

    # What an engine's own rules decide.

    def _schedule(self) -> None:
        """Take in requests with `_read_inbox`, and fill the step with `_ride` and `_add`."""
        raise NotImplementedError

    def _horizon(self) -> i64:
        """How many passes would only decode the cohort, given that all that run are in it. Changes nothing."""
        raise NotImplementedError

    def _settle(self, steps: i64) -> None:
        """Do what that many of those passes would do, before the cohort takes them."""
        raise NotImplementedError

    def _at_limit(self) -> bool:
        """Whether about as many requests run as may, or those that wait lack an adapter's slot or a grammar."""
        raise NotImplementedError

    def _asleep_until(self) -> int:
        """After a pass that did nothing, with requests waiting and no step in flight: when another could do more.

        NEVER leaves it to something from outside to wake the engine.
        """
        return NEVER if self._claims else self.now

    # What the server calls.

    def take_rank(self, rank: i64) -> None:
        self.rank = self.meter.rank = rank

    def propose(self, now: int) -> Batch:
        self.now = now
        self.batch.clear()
        self._changes = 0
        self._schedule()
        return self._close_batch()

    def commit(self, launched_at: int, start: int, end: int) -> None:
        batch, step = self.batch, self._step
        if not (batch.decodes or batch.prefills):
            step.decodes = False
            if self._in_flight == 0 and not self._inbox:
                self._sleep()
        elif self.open_ended:
            self._open.append(OpenStep(step, launched_at - self.now, batch, self._rows(0) if self.logs_steps else []))
            self.batch = Batch(batch.window)
            self._launch(launched_at, end)
            step.end = NEVER
        else:
            if self.logs_steps:
                self._log(start, end, 0)
            self._measure(batch, launched_at - self.now, start, end, end - start, 1)
            self._launch(launched_at, end)
        self._next_step()

    def finish(self, start: int, end: int) -> None:
        done = self._open.popleft()
        done.step.end = end
        if done.step is self._step:
            self.now = max(self._waiting_since, end)
        if self.logs_steps and self._wants_steps(start, end):
            self._log_step(start, end, done.rows)
        self._measure(done.batch, done.host, start, end, end - start, 1)

    def _run(self, until: int) -> None:
        while not self.idle:
            if self._step.launched:
                if self.now > until:
                    return
                self._deliver(self._step)
            if self.now >= until or self.led:
                return
            self._pass(until)

    def _next_event(self) -> int:
        if self._step.launched:
            return self.now
        if self.idle or self.led:
            return NEVER
        if self.stops_at_first_tokens and self._in_flight and self._ridden.rows:
            return self.now + 1  # a rider's first token is in flight
        if self._plan_span() and self._span.steps > 1:
            return self._span.last_scheduled_at() + 1
        return self.now + 1

    # The loop.

    def _pass(self, until: int) -> None:
        if self._plan_span():
            self._run_span(until)
            return
        batch = self.propose(self.now)
        launched_at = start = end = self.now
        if batch.decodes or batch.prefills:
            launched_at += int(self.cost.host_time(batch) + batch.extra_host)
            duration = self.cost.gpu_time(batch)[0] + batch.extra_gpu
            start, end = self.pipeline.run(self.earliest_start(launched_at, duration), duration)
        self.commit(launched_at, start, end)

    def _sleep(self) -> None:
        until = NEVER if self._present == 0 else self.now if self._changes or self.running else self._asleep_until()
        self.idle = until > self.now
        if self.now < until < NEVER:
            self._set_timer(until, None)

    def _next_step(self) -> None:
        self._turn += 1
        if self._turn == self.depth:
            self._turn = 0
        step = self._step = self._steps[self._turn]
        if step.launched and step.end > self.now:
            self._waiting_since = self.now
            self.now = step.end

    def _plan_span(self) -> bool:
        if self.solo or self.cohort.size == 0:
            return False
        steps = self._horizon()
        if steps == 0:
            return False
        batch = self.batch
        batch.clear()
        self.cohort.add_to(batch)
        if self._riders_with_extras:
            for tally in self._tallies:
                if not tally.repeat(batch):
                    return False
        gpu, slope, holds = self.cost.gpu_time(batch)
        host = self.cost.host_time(batch) + batch.extra_host
        self._span.plan(self.now, self.pipeline.free_at, host, gpu + batch.extra_gpu, slope, min(steps, holds))
        return True

    def _run_span(self, until: int) -> None:
        """Only the span's last step stays in flight."""
        span = self._span
        span.cut(until)
        self._settle(span.steps)
        self._take_cohort(span.steps)
        last = span.steps - 1
        if self.logs_steps and self._wants_steps(span.origin, span.end(last)):
            for step in range(span.steps):
                self._log(span.start(step), span.end(step), last - step)
        self._measure(self.batch, span.host, span.start(0), span.end(last), span.gpu_time(), span.steps)
        if last:
            self._deliver_inner_steps()
        self.pipeline.free_at = span.end(last)
        self._launch(span.start(last) if last else self.now + int(span.host), self.pipeline.free_at)
        self._next_step()

    def _measure(self, batch: Batch, host: i64, start: int, end: int, gpu: i64, steps: i64) -> None:
        queued = self.queued()
        self.meter.state(max(self._present - queued - batch.prefills, 0), queued, self.kv_usage(), self._at_limit())
        self.meter.launch(
            host, start, end, gpu, steps, batch.decodes, batch.decode_context, batch.prefills, batch.prefill_tokens
        )

    def _launch(self, launched_at: int, end: int) -> None:
        step = self._step
        self.now = launched_at
        self._in_flight += 1
        step.end = end
        step.launched = True
        if step.decodes:
            self._ridden = step
            self._regroup(step)

    def _deliver_inner_steps(self) -> None:
        span = self._span
        cohort = self.cohort
        if self._in_flight:
            self.now = span.origin
            self._deliver(self._steps[1 - self._turn])
        first = gap(cohort.token_at, span.mark(1))
        cohort.token_at = span.mark(span.steps - 1)
        if not self._streams_each:
            return
        if first == span.period:
            self.results.gaps.add(first, span.slope, span.steps - 1, cohort.size)
        else:
            self.results.gaps.add(first, 0, 1, cohort.size)
            if span.steps > 2:
                self.results.gaps.add(span.period + span.slope, span.slope, span.steps - 2, cohort.size)

    def _log(self, start: int, end: int, steps_ago: i64) -> None:
        if self._wants_steps(start, end):
            self._log_step(start, end, self._rows(steps_ago))
        self._logged.clear()

    def _rows(self, steps_ago: i64) -> list[Row]:
        clock = self.cohort.clock - steps_ago
        riders = self.cohort.riders if self._step.decodes else []
        rows = [(int(one.request.index), 1, int(one.computed + clock - one.boarded)) for one in riders]
        rows += self._logged
        self._logged.clear()
        return rows
