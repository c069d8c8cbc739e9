"""vLLM's scheduler. There are no phases: each step lets requests catch up on the tokens that they have."""

from collections import deque
from typing import cast

from mypy_extensions import i64

from dryserve.cache.blocks import BlockPool, BlockTable
from dryserve.cost.base import Cost
from dryserve.engines.fast import FastEngine
from dryserve.engines.sequence import RUNNING, WAITING, Sequence
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.metrics.results import COMPLETED, POOL_TOO_SMALL, TOO_LONG, Results
from dryserve.workload.request import Request


class VllmSequence(Sequence):
    def __init__(self, request: Request, now: int, max_tokens: i64) -> None:
        super().__init__(request, now, max_tokens)
        self.table = BlockTable(request.text)

    def wanted(self) -> i64:
        return 0 if self.reaches_max_tokens() else self.known() + self.in_flight - self.computed

    def may_hold_answers(self) -> bool:
        """Whether its text can contain tokens that another request generates."""
        answers: i64 = 0
        for run in self.table.runs:
            answers += run.answers
        return answers > 1


class VllmEngine(FastEngine):
    def __init__(self, replica: i64, results: Results, cost: Cost, settings: VllmSettings, spans: bool = True) -> None:
        super().__init__(replica, results, cost, settings.block_size, settings.async_scheduling, spans)
        self.capacity: i64 = settings.num_gpu_blocks - 1
        self.pool = BlockPool(self.capacity, settings.block_size)
        self._block_size: i64 = settings.block_size
        self._max_model_len: i64 = settings.max_model_len
        self._max_tokens: i64 = settings.max_num_batched_tokens
        self._max_seqs: i64 = settings.max_num_seqs
        self._chunking: bool = settings.enable_chunked_prefill
        self._caching: bool = settings.enable_prefix_caching
        self._reserve_full_prompt: bool = settings.scheduler_reserve_full_isl
        self._waiting: deque[VllmSequence] = deque()
        self._budget: i64 = 0
        self._admissions: i64 = 0
        self._stalled = False  # decoding alone cannot make the head of the queue fit

    def _enqueue(self, request: Request, now: int) -> i64:
        room = self._max_model_len - request.input_tokens
        if room < 1 or request.max_tokens > self._max_model_len:
            return TOO_LONG
        sequence = VllmSequence(request, now, min(request.max_tokens, room))
        if sequence.input_tokens + sequence.length - 1 > self.capacity * self._block_size:
            return POOL_TOO_SMALL
        self._waiting.append(sequence)
        return COMPLETED

    def _schedule(self) -> None:
        if self.cohort.size and not self._cohort_goes_first():
            self._disband()
        self._settle(1)
        self._ride()
        self._budget = self._max_tokens - self.cohort.size
        self._stalled = False
        if self._schedule_running():
            self._schedule_waiting()

    def _horizon(self) -> i64:
        cohort = self.cohort
        if self.unfinished > cohort.size and not self._stalled and cohort.size < min(self._max_seqs, self._max_tokens):
            return 0
        return cohort.steps_within(self.pool.free, cohort.horizon())

    def _settle(self, steps: i64) -> None:
        self.pool.allocate(self.cohort.new_pages(steps))

    def _cohort_goes_first(self) -> bool:
        """Whether the running pass comes out the same if the riders are served before the rest."""
        blocks = self.cohort.new_pages(1)
        for solo in self.solo:
            sequence = cast(VllmSequence, solo)
            tokens = min(sequence.wanted(), self._max_tokens)
            blocks += self._blocks(sequence.computed + tokens) - self._blocks(sequence.computed)
            if tokens > 1 and sequence is not self.running[-1]:
                return False
        return blocks <= self.pool.free and len(self.running) <= self._max_tokens

    def _schedule_running(self) -> bool:
        """Returns whether it did without preemption."""
        preemptions = False
        at = 0
        while at < len(self.solo) and self._budget:
            sequence = cast(VllmSequence, self.solo[at])
            at += 1
            tokens = min(sequence.wanted(), self._budget)
            if tokens == 0:
                continue
            blocks = self._blocks(sequence.computed + tokens) - self._blocks(sequence.computed)
            while blocks > self.pool.free and sequence.state == RUNNING:
                self._preempt(cast(VllmSequence, self.running[-1]))
                preemptions = True
            if sequence.state == RUNNING:
                self._grant(sequence, tokens, blocks)
        return not preemptions

    def _schedule_waiting(self) -> None:
        while self._budget and len(self.running) < min(self.unfinished, self._max_seqs):
            if not self._admit(self._waiting[0]):
                return
            self._waiting.popleft()

    def _admit(self, sequence: VllmSequence) -> bool:
        known = sequence.known()
        hit: i64 = 0
        unused: i64 = 0
        growing = False
        if self._caching:
            growing = self._publish_riders(sequence)
            hit, unused = self.pool.lookup(sequence.table, (known - 1) // self._block_size)
        computed = hit * self._block_size
        tokens = min(known - computed, self._budget)
        needed = self._blocks(known if self._reserve_full_prompt else computed + tokens) - hit + unused
        if needed > self.pool.free or (not self._chunking and computed + tokens < known):
            self._stalled = not self.solo and not growing
            return False
        if hit:
            self.pool.reuse(sequence.table, hit)
        self._admissions += 1
        sequence.position = self._admissions
        self._admitted(sequence, computed)
        self._start_running(sequence)
        self._grant(sequence, tokens, self._blocks(computed + tokens) - hit)
        return True

    def _grant(self, sequence: VllmSequence, tokens: i64, blocks: i64) -> None:
        self.pool.allocate(blocks)
        self._budget -= tokens
        if self._caching and sequence.computed < sequence.input_tokens:
            self._publish_riders(sequence)
        self._add(sequence, tokens)
        self._publish(sequence, min(sequence.computed, sequence.known()))

    def _publish(self, sequence: Sequence, tokens: i64) -> None:
        if self._caching:
            self.pool.publish(cast(VllmSequence, sequence).table, tokens // self._block_size)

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

    def _left_cohort(self, sequence: Sequence) -> None:
        self._publish_ridden(sequence, sequence.computed)

    def _took_token(self, sequence: Sequence) -> None:
        if sequence.state == RUNNING:
            self._publish(sequence, sequence.known() - 1)

    def _preempt(self, victim: VllmSequence) -> None:
        """It keeps its tokens, the one in flight too, and may hit its own blocks when it returns."""
        self._release(victim)
        victim.state = WAITING
        victim.computed = 0
        victim.preemptions += 1
        self._waiting.appendleft(victim)

    def _remove(self, sequence: Sequence) -> None:
        if sequence.state == RUNNING:
            self._release(cast(VllmSequence, sequence))
        else:
            self._waiting.remove(cast(VllmSequence, sequence))
        self._stalled = False

    def _release(self, sequence: VllmSequence) -> None:
        self._stop_running(sequence)
        self.pool.release(sequence.table, self._blocks(sequence.computed))

    def _blocks(self, tokens: i64) -> i64:
        return (tokens + self._block_size - 1) // self._block_size
