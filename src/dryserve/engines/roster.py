"""The requests of a fast scheduler, from its inbox to their ends: which run, which ride, and what KV they claim."""

from typing import cast

from mypy_extensions import i64

from dryserve.cost.base import Cost
from dryserve.engines.base import Claim, Row
from dryserve.engines.cohort import Cohort
from dryserve.engines.door import Door
from dryserve.engines.sequence import (
    ARRIVING,
    DETACHED,
    ENDED,
    RUNNING,
    Sequence,
    Step,
    insert_in_order,
    remove_in_order,
)
from dryserve.engines.server import Server, gap
from dryserve.metrics.results import COMPLETED, UNKNOWN, Outcome, Results, leaving_status
from dryserve.workload.request import Extras


class Roster(Server):
    """Without `spans`, no request joins the cohort: every step is scheduled, and visits each of its requests."""

    def __init__(
        self, replica: i64, results: Results, cost: Cost, door: Door, page_size: i64, stages: i64, spans: bool
    ) -> None:
        super().__init__(replica, results, cost, door, stages)
        self.running: list[Sequence] = []
        self.solo: list[Sequence] = []  # the running requests that are not in the cohort, in the same order
        self.cohort = Cohort(page_size, cost.window)
        self.hands_over = False  # whether it is a prefill replica, which keeps a request's KV until that has moved
        self._spans = spans
        self._step = Step()  # the one being scheduled; between passes, the one that the host waits for
        self._riders_with_extras: i64 = 0
        self._ridden = self._step  # the last that the cohort took
        self._in_flight: i64 = 0
        self._present: i64 = 0  # requests that the scheduler has read, and that have not ended
        self._claims: i64 = 0  # that are open
        self._changes: i64 = 0  # counts what a pass can do besides launching a step
        self._logged: list[Row] = []
        self._inbox: list[Sequence] = []  # a request is in it a second time once its client has left
        self._streams_each = door.stream_interval == 1  # if not, riders leave the cohort to send a chunk

    # What an engine's own rules decide.

    def _enqueue(self, sequence: Sequence) -> None:
        raise NotImplementedError

    def _abort(self, sequence: Sequence) -> None:
        raise NotImplementedError

    def _keeps_token(self, sequence: Sequence) -> bool:
        """Whether a token counts that comes back for a request which has not ended."""
        return True

    def _sampled(self, sequence: Sequence) -> i64:
        """How many tokens come back with it, accepted drafts included."""
        return 1

    def _took_token(self, sequence: Sequence) -> None:
        raise NotImplementedError

    def _may_ride(self, sequence: Sequence, extras: Extras) -> bool:
        """Whether a step needs no more of a request's extras than the tallies' count of the riders."""
        return extras.route is None

    def _left_cohort(self, sequence: Sequence) -> None:
        """It has ridden at least one step."""

    def _remove(self, sequence: Sequence) -> None:
        """Forget a request that has ended, wherever it is, and free its KV unless that is claimed."""
        raise NotImplementedError

    def _free(self, sequence: Sequence) -> None:
        """Free the KV of a request that is not in the running batch."""
        raise NotImplementedError

    def _received_kv(self, sequence: Sequence) -> None:
        """On a decode replica, the KV that it claimed room for has come."""
        raise NotImplementedError

    # What the server calls.

    def settle(self, sequence: Sequence, prefill: Outcome, status: i64, now: int) -> None:
        """Close a claim. The scheduler acts on it in its next pass."""
        if self.hands_over:
            self._free(sequence)
        elif sequence.state == ENDED:
            return
        elif status == COMPLETED:
            sequence.queued_at, sequence.admitted_at = prefill.queued_at, prefill.admitted_at
            sequence.cached_tokens = prefill.cached_tokens
            sequence.host_tokens, sequence.storage_tokens = prefill.host_tokens, prefill.storage_tokens
            sequence.preemptions += prefill.preemptions
            self._received_kv(sequence)
        else:
            sequence.fate = status
            self._inbox.append(sequence)
            self.wake(now)
            return
        sequence.claimed = False
        self._claims -= 1
        self.wake(now)

    def _accept(self, outcome: Outcome) -> None:
        self._inbox.append(cast(Sequence, outcome))

    def _cancel(self, outcome: Outcome) -> None:
        self._inbox.append(cast(Sequence, outcome))

    # What an engine's rules work with.

    def generated(self, sequence: Sequence) -> i64:
        """The tokens that have come back, for a rider too."""
        if not sequence.riding or self.cohort.clock == sequence.boarded:
            return sequence.generated
        return sequence.generated + self.cohort.clock - sequence.boarded - i64(self._cohort_in_flight())

    def _read_inbox(self) -> None:
        for sequence in self._inbox:
            if sequence.state == ARRIVING:
                self._present += 1
                self._enqueue(sequence)
            elif sequence.state != ENDED:
                if sequence.fate == COMPLETED:
                    sequence.fate = leaving_status(sequence.request)
                self._abort(sequence)
        self._inbox.clear()

    def _ride(self) -> None:
        """Put the cohort in the step."""
        self.cohort.add_to(self.batch)
        self._take_cohort(1)
        if self._riders_with_extras:
            self._tallied = True
            for tally in self._tallies:
                tally.ride()

    def _add(self, sequence: Sequence, tokens: i64, verifies: bool = False) -> None:
        """Put a request in the step. It samples a token once it has caught up."""
        sequence.computed += tokens
        self._count(sequence, tokens, sequence.computed, verifies)
        if self.logs_steps:
            self._logged.append((sequence.request.index, tokens, sequence.computed))
        if sequence.computed >= sequence.known() + sequence.in_flight:
            sequence.in_flight += 1
            insert_in_order(self._step.rows, sequence)

    def _admitted(self, sequence: Sequence, hit: i64) -> None:
        sequence.computed = hit
        if sequence.admitted_at == UNKNOWN:
            sequence.admitted_at = self.now
            sequence.cached_tokens = hit

    def _start_running(self, sequence: Sequence) -> None:
        sequence.state = RUNNING
        insert_in_order(self.running, sequence)
        insert_in_order(self.solo, sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        if sequence.riding:
            self._alight(sequence)
        else:
            remove_in_order(self.solo, sequence)
        remove_in_order(self.running, sequence)

    def _go_solo(self, rider: Sequence) -> None:
        self._alight(rider)
        insert_in_order(self.solo, rider)

    def _disband(self) -> None:
        """Make every running request solo, for a pass in which they are not all treated alike."""
        riders = self.cohort.riders
        while riders:
            self._alight(riders[-1])
        self.solo = self.running.copy()

    def _end(self, sequence: Sequence, status: i64) -> None:
        if self.hands_over and status == COMPLETED:
            if sequence.state == RUNNING:
                self._stop_running(sequence)
                sequence.state = DETACHED
            self._claim(sequence, sequence.input_tokens)
        elif sequence.claimed:
            sequence.claimed = False
            self._claims -= 1
        self._remove(sequence)
        sequence.state = ENDED
        self._present -= 1
        self._changes += 1
        self._report(sequence, status, self.now)

    def _claim(self, sequence: Sequence, tokens: i64) -> None:
        sequence.claimed = True
        self._claims += 1
        for listener in self.listeners:
            listener.claimed(sequence, _SequenceClaim(self, sequence, tokens))

    # What a step does to its requests.

    def _take_cohort(self, steps: i64) -> None:
        self.cohort.advance(steps)
        self._step.decodes = True
        self._step.riders = self.cohort.size

    def _regroup(self, step: Step) -> None:
        """Those that shared this step with the cohort join it, and those that are due leave."""
        cohort = self.cohort
        if self._spans:
            for sequence in step.rows:
                sampled = sequence.generated + sequence.in_flight
                steps = sequence.length - sampled
                if not self._streams_each:
                    steps = min(steps, self.door.stream_interval - (sampled - 1) % self.door.stream_interval)
                if steps > 0 and sequence.state == RUNNING:
                    self._board(sequence, steps)
        while cohort.size and cohort.riders[-1].due == cohort.clock:
            self._go_solo(cohort.riders[-1])

    def _board(self, sequence: Sequence, steps: i64) -> None:
        extras = sequence.request.extras
        if extras is not None:
            if not self._may_ride(sequence, extras):
                return
            self._count_rider(extras, 1)
        remove_in_order(self.solo, sequence)
        self.cohort.join(sequence, steps)

    def _count_rider(self, extras: Extras, riders: i64) -> None:
        self._riders_with_extras += riders
        for tally in self._tallies:
            tally.board(extras, riders)

    def _cohort_in_flight(self) -> bool:
        return self._ridden.launched and self._ridden.decodes

    def _alight(self, sequence: Sequence) -> None:
        """Take a rider out of the cohort, with the token that it may have in flight."""
        steps = self.cohort.leave(sequence)
        if sequence.request.extras is not None:
            self._count_rider(sequence.request.extras, -1)
        if steps == 0:
            return
        if self._cohort_in_flight():
            steps -= 1
            sequence.in_flight += 1
            sequence.rode = self._ridden
            self._ridden.riders -= 1
            insert_in_order(self._ridden.rows, sequence)
        elif self._streams_each:
            sequence.token_at = self.cohort.token_at
        sequence.generated += steps
        if self._streams_each:
            sequence.sent += steps
        self._left_cohort(sequence)

    def _deliver(self, step: Step) -> None:
        now = self.now
        ridden_at = self.cohort.token_at
        if step.decodes:
            self.cohort.token_at = now
            if step.riders and self._streams_each:
                self.results.gaps.add(gap(ridden_at, now), 0, 1, step.riders)
        self._in_flight -= 1
        step.launched = step.decodes = False
        step.riders = 0
        if not step.rows:
            return
        for sequence in step.rows:
            sequence.in_flight -= 1
            if sequence.rode is step:
                sequence.rode = None
                if self._streams_each:
                    sequence.token_at = ridden_at
            if sequence.state != ENDED and self._keeps_token(sequence):
                self._deliver_token(sequence)
        step.rows.clear()

    def _deliver_token(self, sequence: Sequence) -> None:
        self._generated(sequence, min(sequence.generated + self._sampled(sequence), sequence.length))
        last = sequence.generated == sequence.length
        self._stream(sequence, self.now, last)
        self._took_token(sequence)
        if last:
            self._end(sequence, sequence.fate)


class _SequenceClaim(Claim):
    def __init__(self, engine: Roster, sequence: Sequence, tokens: i64) -> None:
        super().__init__(tokens, engine.rank)
        self._engine = engine
        self._sequence = sequence

    def settle(self, prefill: Outcome, now: int) -> None:
        self._engine.settle(self._sequence, prefill, COMPLETED, now)

    def refuse(self, status: i64, now: int) -> None:
        self._engine.settle(self._sequence, self._sequence, status, now)
