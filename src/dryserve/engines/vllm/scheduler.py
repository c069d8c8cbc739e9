"""vLLM's scheduler. There are no phases: each step lets requests catch up on the tokens that they have."""

from typing import Final, cast

from mypy_extensions import i64

from dryserve.cost.base import Cost
from dryserve.engines.sequence import RUNNING, WAITING, Sequence
from dryserve.engines.vllm.adapters import Adapters
from dryserve.engines.vllm.cadence import Cadence
from dryserve.engines.vllm.grammars import Grammars
from dryserve.engines.vllm.queue import FcfsQueue, queue_for
from dryserve.engines.vllm.running import RunningVllm
from dryserve.engines.vllm.sequence import VllmSequence
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.metrics.results import Outcome, Results
from dryserve.units import NEVER, UNLIMITED

SKIPPED: Final = -1  # in place of a chunk
_LONG_QUEUE: Final = 256


class VllmEngine(RunningVllm):
    def __init__(self, replica: i64, results: Results, cost: Cost, settings: VllmSettings, spans: bool = True) -> None:
        super().__init__(replica, results, cost, settings, spans)
        self._max_batched: i64 = settings.max_num_batched_tokens
        self._max_seqs: i64 = min(settings.max_num_seqs, settings.max_num_active_seqs)
        self._chunking: bool = settings.enable_chunked_prefill
        self._reserve_full_prompt: bool = settings.scheduler_reserve_full_isl
        self._watermark: i64 = int(settings.watermark * settings.num_gpu_blocks)
        self._threshold: i64 = settings.long_prefill_token_threshold
        self._adaptive: bool = settings.long_prefill_token_threshold_adaptive
        self._holding = queue_for(settings.scheduling_policy)  # those that wait with blocks, and go first
        lora = settings.features.lora
        self._adapters = Adapters(UNLIMITED if lora is None else lora.slots, self._waiting)
        self._grammars = Grammars(self._waiting)
        self._cadence = Cadence(settings.prefill_schedule_interval)
        self._connected = False
        self._has_extras = False  # whether any request has had them
        self._deferred: i64 = 0
        self._admissions: i64 = 0
        self._aside: i64 = 0  # requests that are neither running nor in the queue, as they wait for KV from elsewhere

    def connect(self) -> None:
        """Before any request: it has a KV connector, with which an EAGLE drafter gives up the last block of a hit."""
        self._connected = True
        if self._drafts is not None:
            self.memory.speculate(self._drafts.lookahead, 0, self._drafts.reads_ahead)

    def queued(self) -> i64:
        return self._present - len(self.running)

    def _at_limit(self) -> bool:
        return len(self.running) >= self._max_seqs or (self._has_extras and self._deferred >= self.queued())

    def _queue_length(self) -> i64:
        return self._present - self._aside - len(self.running)

    def _backlog(self) -> bool:
        return self._present - self._deferred > len(self.running)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state = WAITING
        self._waiting.add(cast(VllmSequence, sequence))
        extras = sequence.request.extras
        if extras is not None and extras.schema:
            self._defer(cast(VllmSequence, sequence))

    def _accept_extras(self, outcome: Outcome, now: int) -> None:
        super()._accept_extras(outcome, now)
        self._has_extras = True
        if outcome.grammar_at > now:
            self._set_timer(outcome.grammar_at, None)

    def _abort(self, sequence: Sequence) -> None:
        self._end(sequence, sequence.fate)

    def _remove(self, sequence: Sequence) -> None:
        if sequence.state == RUNNING:
            self._stop_running(sequence)
            self._free(sequence)
        elif self._deferred:
            self._defer(cast(VllmSequence, sequence), False)
        if self._images is not None:
            self._images.release(cast(VllmSequence, sequence))
        self._stalled = False

    # A pass.

    def _schedule(self) -> None:
        self._read_inbox()
        self._begin_pass()
        if self.cohort.size and not self._cohort_goes_first():
            self._disband()
        self.memory.ride()
        self._ride()
        self._budget -= self.cohort.size
        if self._schedule_running():
            self._schedule_waiting()
        if self._prefilled:
            self._cadence.prefilled()
        elif self.batch.decodes or self.batch.prefills:
            self._cadence.decoded(1)

    def _begin_pass(self) -> None:
        self.memory.begin_pass()
        self._budget = self._max_tokens if self._drafts is None else self._drafts.begin_pass()
        if self._has_extras:
            self._grammars.begin_pass(self.now)
            if self._images is not None:
                self._images.begin_pass()
        self._stalled = self._prefilled = False
        self._longest_chunk = UNLIMITED
        if self._threshold and self._present > 1:
            self._longest_chunk = max(self._threshold, self._max_batched // self._present if self._adaptive else 0)
        self._decodes_only = self._cadence.holds_back() and (
            self.cohort.size > 0 or not all(cast(VllmSequence, one).prefilling for one in self.solo)
        )

    def _asleep_until(self) -> int:
        return super()._asleep_until() if self._grammars.next_at == NEVER else NEVER

    def _horizon(self) -> i64:
        cohort = self.cohort
        admits = self._queue_length() > 0 and cohort.size < min(self._max_seqs, self._max_tokens)
        if self._inbox or (admits and not self._stalled) or self._grammars.next_at <= self.now:
            return 0
        return self.memory.horizon()

    def _settle(self, steps: i64) -> None:
        self.memory.settle(steps)
        if not self._cadence.holds_back(steps - 1):
            self._cadence.saw_queue(self._backlog())
        self._cadence.decoded(steps)

    # Admission.

    def _schedule_waiting(self) -> None:
        if self._present > len(self.running):
            self._stalled = True  # unless something below shows that decoding can change the outcome
            self._visit_queues()
            self._stalled = self._stalled and not self.solo
        if not self._decodes_only:
            self._cadence.saw_queue(self._backlog())

    def _visit_queues(self) -> None:
        if self._drafts is not None:
            self._drafts.beside_decodes, self._drafts.beside_prefills = self.batch.decodes > 0, self._prefilled
        goes_on = True
        while goes_on and self._budget > 0 and len(self.running) < self._max_seqs:
            head = self._holding.head()
            if head is not None:
                goes_on = self._admit_holder(head)
            else:
                head = self._waiting.head()
                goes_on = head is not None and (self._skips(head, self._waiting) or self._admit(head))
        self._holding.end_pass()
        self._waiting.end_pass()

    def _skips(self, head: VllmSequence, queue: FcfsQueue) -> bool:
        """Skip it, if it has to wait for something other than budget and blocks."""
        if head.request.extras is None or (head.grammar_at <= self.now and self._adapters.admits(head.adapter)):
            return False
        if queue is self._holding:
            self._stalled = False
            queue.pass_over(head)
        elif head.grammar_at > self.now:
            self._grammars.skip(head)
        else:
            self._adapters.skip(head)
        self._defer(head)
        return True

    def _pass_over(self, head: VllmSequence, queue: FcfsQueue) -> None:
        queue.pass_over(head)
        self._defer(head)

    def _defer(self, sequence: VllmSequence, deferred: bool = True) -> None:
        self._deferred += i64(deferred) - i64(sequence.deferred)
        sequence.deferred = deferred

    def _admit_holder(self, head: VllmSequence) -> bool:
        raise NotImplementedError

    def _admit(self, head: VllmSequence) -> bool:
        """Returns whether the scan goes on."""
        hit, growing = self._lookup(head)
        if growing or not self.memory.only_grows:
            self._stalled = False
        tokens = self._first_chunk(head, hit, self._waiting)
        if tokens <= 0 or not self._has_room(head, self.memory.needs_to_start(head, hit, tokens)):
            return tokens == SKIPPED
        self.memory.start(head, hit)
        self._waiting.pop()
        self._start(head, hit, tokens)
        return True

    def _lookup(self, sequence: VllmSequence) -> tuple[i64, bool]:
        """The tokens that it hits, and whether decoding can add to them."""
        growing = self._caching and self._publish_riders(sequence)
        return self.memory.lookup(sequence), growing

    def _first_chunk(self, head: VllmSequence, computed: i64, queue: FcfsQueue) -> i64:
        """The tokens that it can be admitted with if their blocks fit; 0 to end the scan, or SKIPPED."""
        left = wanted = head.known() - computed
        if self._decodes_only and left > 1:
            self._stalled = False
            return 0
        if self._drafts is not None and left == 1 and self._drafts.pads(computed):
            wanted = self._drafts.width
            if wanted > self._budget:
                return 0
        wanted = min(wanted, self._longest_chunk)
        if wanted > self._budget and not self._chunking:
            return 0
        tokens = self.memory.clip(head, computed, min(wanted, self._budget))
        if left < tokens < wanted:
            tokens = left
        if self._images is None or tokens == 0:
            return tokens
        tokens = self._fit_images(head, computed, tokens)
        if tokens == 0:
            if not (queue is self._waiting and self._speaks_for_others(computed) and self._images.skip(head, computed)):
                queue.pass_over(head)
            self._defer(head)
        return tokens or SKIPPED

    def _speaks_for_others(self, hit: i64) -> bool:
        """Whether those with the head's prefix surely get no further than it. In a long queue that is assumed."""
        sure = self._chunking and self.memory.only_grows and not (self._connected or (hit and self.memory.unused))
        return sure or self._queue_length() > _LONG_QUEUE

    def _has_room(self, head: VllmSequence, blocks: i64) -> bool:
        fits = self._fits(blocks)
        if self._images is not None and not fits:
            self._images.release(head)
        return fits

    def _fits(self, blocks: i64) -> bool:
        return blocks + (self._watermark if self.running else 0) <= self.memory.free()

    def _start(self, sequence: VllmSequence, computed: i64, tokens: i64) -> None:
        self._admitted(sequence, computed)
        self._join_running(sequence)
        self._grant(sequence, tokens)
        self._commit(sequence)
        self._prefilled = self._prefilled or computed < sequence.known() - 1

    def _join_running(self, sequence: Sequence) -> None:
        self._admissions += 1
        sequence.position = self._admissions
        self._start_running(sequence)
        if self._deferred:
            self._defer(cast(VllmSequence, sequence), False)
        if sequence.adapter:
            self._adapters.join(sequence.adapter)

    def _stop_running(self, sequence: Sequence) -> None:
        super()._stop_running(sequence)
        if sequence.adapter:
            self._adapters.leave(sequence.adapter)
