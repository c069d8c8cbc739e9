"""vLLM's running requests: their turn in a pass, their blocks, and the preemptions when those run out."""

from typing import cast

from mypy_extensions import i64

from dryserve.cost.base import Cost
from dryserve.engines.cohort import Cohort
from dryserve.engines.fast import FastEngine
from dryserve.engines.sequence import RUNNING, WAITING, Sequence, Step
from dryserve.engines.vllm.door import VllmDoor
from dryserve.engines.vllm.drafts import Drafts
from dryserve.engines.vllm.encoder import Images
from dryserve.engines.vllm.memory import Memory
from dryserve.engines.vllm.queue import queue_for
from dryserve.engines.vllm.sequence import VllmSequence
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.metrics.results import Outcome, Results
from dryserve.units import UNLIMITED
from dryserve.workload.request import Extras, Request


class RunningVllm(FastEngine):
    """The half of `VllmEngine` that does not admit requests."""

    def __init__(self, replica: i64, results: Results, cost: Cost, settings: VllmSettings, spans: bool) -> None:
        door, stages = VllmDoor(settings), settings.pipeline_parallel_size
        speculation, encoder = settings.features.speculation, settings.features.encoder
        spans = spans and speculation is None
        super().__init__(replica, results, cost, door, settings.block_size, settings.overlaps, stages, spans)
        self.capacity: i64 = settings.num_gpu_blocks - 1
        self.memory = _memory_for(settings, self.cohort)
        self._block_size: i64 = settings.block_size
        self._max_tokens: i64 = min(settings.max_num_batched_tokens, settings.max_num_scheduled_tokens)
        self._caching: bool = settings.enable_prefix_caching
        self._waiting = queue_for(settings.scheduling_policy)
        self._drafts = None if speculation is None else Drafts(settings, speculation)
        longest, ahead = min(self._max_tokens, settings.long_prefill_token_threshold or UNLIMITED), 0
        if self._drafts is not None:
            longest, ahead = min(longest, self._drafts.most_tokens), int(self._drafts.reads_ahead)
            self.memory.speculate(self._drafts.lookahead, ahead, False)
        self._images = None if encoder is None else Images(encoder, self._waiting, longest, ahead)
        self._stalled = False  # decoding alone cannot make the head of the queue fit
        # Of the pass under way.
        self._budget: i64 = 0
        self._longest_chunk: i64 = 0
        self._decodes_only = False
        self._prefilled = False

    def kv_usage(self) -> float:
        return self.memory.usage()

    def cached(self, request: Request) -> tuple[i64, i64, i64]:
        if not self._caching:
            return 0, 0, 0
        reader = VllmSequence(request, 0, 0)
        self._publish_riders(reader)
        return self.memory.cached(reader), 0, 0

    def _outcome(self, request: Request, now: int) -> Outcome:
        return VllmSequence(request, now, self.door.max_tokens(request))

    # A pass.

    def _cohort_goes_first(self) -> bool:
        """Whether the running pass comes out the same if the riders are served before the rest."""
        blocks = self.memory.riders_need()
        for at in range(len(self.solo)):
            sequence = cast(VllmSequence, self.solo[at])
            blocks += self.memory.needs(sequence, min(sequence.wanted(), self._max_tokens))
            if sequence.prefilling and self.running[self.cohort.size + at] is not sequence:
                return False
        return blocks <= self.memory.free() and len(self.running) <= self._max_tokens

    def _schedule_running(self) -> bool:
        """Returns whether it did without preemption."""
        running = len(self.running)
        for solo in self.solo.copy():  # a victim may come before or after the request that needs its blocks
            sequence = cast(VllmSequence, solo)
            if self._budget <= 0:
                break
            if sequence.state != RUNNING or (self._decodes_only and sequence.prefilling):
                continue
            tokens = self._next_chunk(sequence)
            if tokens == 0:
                continue
            self.memory.trim(sequence)
            blocks = self.memory.needs(sequence, tokens)
            if blocks > self.memory.free() and not self._make_room(sequence, blocks):
                break
            if sequence.state == RUNNING:
                self._grant(sequence, tokens)
                self._prefilled = self._prefilled or sequence.prefilling
        self.memory.end_running()
        for solo in self.solo:
            if solo.chunk:
                self._commit(cast(VllmSequence, solo))
        return len(self.running) == running

    def _wanted(self, sequence: VllmSequence) -> i64:
        return sequence.wanted()

    def _next_chunk(self, sequence: VllmSequence) -> i64:
        tokens = self._wanted(sequence)
        if self._drafts is not None and tokens and not sequence.prefilling:
            tokens = self._drafts.wanted(sequence)
        tokens = self.memory.clip(sequence, sequence.computed, min(min(tokens, self._longest_chunk), self._budget))
        return tokens if self._images is None else self._fit_images(sequence, sequence.computed, tokens)

    def _fit_images(self, sequence: VllmSequence, computed: i64, tokens: i64) -> i64:
        extras = sequence.request.extras
        if self._images is None or extras is None or tokens == 0:
            return tokens
        self._stalled = False
        return self._images.fit(sequence, extras.images, computed, tokens)

    def _make_room(self, sequence: Sequence, blocks: i64) -> bool:
        """Preempt until the blocks are free or the request is itself the victim. If it cannot, the pass ends here."""
        while blocks > self.memory.free() and sequence.state == RUNNING:
            victim = self._waiting.victim(self.running)
            if not self._can_preempt(victim):
                return False
            self._preempt(cast(VllmSequence, victim))
        return True

    def _can_preempt(self, victim: Sequence) -> bool:
        return True

    def _preempt(self, victim: VllmSequence) -> None:
        """It keeps its tokens, the one in flight too, and may hit its own blocks when it returns."""
        self._stop_running(victim)
        self._free(victim)
        self._changes += 1
        self._budget += victim.chunk
        if self._drafts is not None and victim.chunk:
            self._budget += self._drafts.return_input()
        if self._images is not None:
            self._images.release(victim)
        victim.prefilling = True
        victim.state = WAITING
        victim.computed = victim.chunk = 0
        victim.preemptions += 1
        self._waiting.put_back(victim)

    def _grant(self, sequence: VllmSequence, tokens: i64) -> None:
        """Blocks can be hit as soon as they are allocated, even if their request is then preempted."""
        self.memory.allocate(sequence, tokens)
        self._budget -= tokens if self._drafts is None else tokens + self._drafts.take_input()
        if self._images is not None and sequence.request.extras is not None:
            self._images.take(sequence)
        sequence.chunk = tokens
        if self._caching and sequence.computed < sequence.input_tokens:
            self._publish_riders(sequence)
        self._publish(sequence, min(sequence.computed + tokens, sequence.known()))

    def _commit(self, sequence: VllmSequence) -> None:
        drafts = sequence.chunk - sequence.wanted()
        if self._drafts is not None and drafts >= 0:
            self._drafts.verify(sequence, drafts, sequence.prefilling)
        if self._images is not None and sequence.request.extras is not None:
            self._images.launch(self._step, sequence)
        sequence.prefilling = drafts < 0
        self._add(sequence, sequence.chunk, drafts > 0)
        sequence.chunk = 0

    # Results.

    def _deliver(self, step: Step) -> None:
        if self._images is not None:
            self._images.deliver(step, self.overlap)
        super()._deliver(step)

    def _sampled(self, sequence: Sequence) -> i64:
        return 1 if self._drafts is None else self._drafts.sampled(cast(VllmSequence, sequence))

    def _took_token(self, sequence: Sequence) -> None:
        if sequence.state == RUNNING:
            self._publish(sequence, sequence.known() - 1)

    def _free(self, sequence: Sequence) -> None:
        self.memory.release(cast(VllmSequence, sequence))
        self._stalled = False

    # Blocks that others may hit, and the cohort.

    def _publish(self, sequence: Sequence, tokens: i64) -> None:
        self.memory.publish(cast(VllmSequence, sequence), tokens)

    def _publish_ridden(self, sequence: Sequence, computed: i64) -> None:
        # With async scheduling, the token that a step takes in is not known when the step is scheduled.
        self._publish(sequence, computed - 1 if self.overlap else computed)

    def _publish_riders(self, reader: VllmSequence) -> bool:
        """Riders publish their blocks only for a request whose prompt has their answer. Returns whether one does."""
        found = False
        if reader.may_hold_answers():
            runs = reader.table.runs
            for rider in self.cohort.riders:
                text = rider.request.text
                if text.depth < len(runs) and runs[text.depth] is text:
                    self._publish_ridden(rider, rider.computed + self.cohort.clock - rider.boarded)
                    found = True
        return found

    def _may_ride(self, sequence: Sequence, extras: Extras) -> bool:
        holds_images = self._images is not None and self._images.holds(cast(VllmSequence, sequence))
        return not holds_images and super()._may_ride(sequence, extras)

    def _left_cohort(self, sequence: Sequence) -> None:
        self.memory.alighted(cast(VllmSequence, sequence))
        self._publish_ridden(sequence, sequence.computed)


def _memory_for(settings: VllmSettings, cohort: Cohort) -> Memory:
    if settings.hybrid is None:
        return Memory(settings, cohort)
    from dryserve.engines.vllm.hybrid_memory import HybridMemory

    return HybridMemory(settings, settings.hybrid, cohort)
