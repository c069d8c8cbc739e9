"""SGLang's scheduler. A pass runs a prefill batch if one forms, and decodes only otherwise."""

from typing import cast

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.cost.base import Batch, Cost
from dryserve.engines.sequence import ARRIVING, DETACHED, ENDED, RUNNING, WAITING, Sequence
from dryserve.engines.sglang.budget import CONTINUE, NO_COMPUTE, NO_MEMORY, SKIPPED
from dryserve.engines.sglang.grammars import GrammarQueue
from dryserve.engines.sglang.outlook import project
from dryserve.engines.sglang.pipelined import MicroBatch
from dryserve.engines.sglang.policies import waiting_queue
from dryserve.engines.sglang.queue import Scan
from dryserve.engines.sglang.receiver import Receiver
from dryserve.engines.sglang.reserve import OUTPUT_CLIP
from dryserve.engines.sglang.running import RunningSglang
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.metrics.results import POOL_TOO_SMALL, QUEUE_FULL, Results


class SglangEngine(RunningSglang):
    def __init__(
        self,
        replica: i64,
        results: Results,
        cost: Cost,
        settings: SglangSettings,
        seed: int = 0,
        spans: bool = True,
        cache: RadixCache | None = None,
    ) -> None:
        super().__init__(replica, results, cost, settings, spans, cache)
        self._grammars = GrammarQueue()
        self._others = [MicroBatch(self.memory.budget()) for _ in range(settings.pp_size - 1)]
        self._micro_batch_size: i64 = max(settings.max_running_requests // settings.pp_size, 1)
        self._max_running: i64 = settings.max_running_requests
        self._max_queued: i64 = settings.max_queued_requests
        self._mixing: bool = settings.enable_mixed_chunk and settings.chunked_prefill_size > 0
        self._preempting: bool = settings.enable_priority_scheduling and not settings.disable_priority_preemption
        self._preemption_threshold: i64 = settings.priority_scheduling_preemption_threshold
        self._receiver = Receiver(settings.scheduler_recv_interval)
        self._waiting = waiting_queue(self.cache, settings, seed)
        self._scan = Scan(self._waiting, settings)
        self._budget = self.memory.budget()  # between passes, it holds the last prefill batch
        self._chunked: SglangSequence | None = None
        self._preempted: list[SglangSequence] = []
        self._mixed = False
        self._first_position: i64 = 0

    def queued(self) -> i64:
        return self._waiting.size + self._grammars.size

    def _at_limit(self) -> bool:
        passed_over = bool(self._tallies) and not self._full  # for an adapter or a grammar, since there is memory
        return passed_over or self._present - self.queued() >= self._max_running

    def _enqueue(self, sequence: Sequence) -> None:
        """A full queue turns away the newest of the least urgent, also if that is a retracted request."""
        if sequence.request.extras is not None and sequence.state == ARRIVING and self._grammars.holds(sequence):
            sequence.state = DETACHED
            return
        sequence.state = WAITING
        self._waiting.add(cast(SglangSequence, sequence))
        if self._waiting.size > self._max_queued:
            self._end(self._waiting.least_urgent(cast(SglangSequence, sequence)), QUEUE_FULL)

    def _abort(self, sequence: Sequence) -> None:
        if sequence.state == WAITING or sequence is self._chunked or self._grammars.has(sequence):
            self._end(sequence, sequence.fate)
            return
        if sequence.riding:
            self._go_solo(sequence)
        sequence.length = sequence.generated + 1

    def _remove(self, sequence: Sequence) -> None:
        if self._grammars.size and self._grammars.remove(sequence):
            return
        if sequence.state == WAITING:
            self._waiting.remove(cast(SglangSequence, sequence))
            return
        if sequence.state == RUNNING:
            self._stop_running(sequence)
            self._full = False
        if sequence is self._chunked:
            self._chunked = None
        if not sequence.claimed:
            self._free(sequence)

    # A pass.

    def _schedule(self) -> None:
        if self._drafts is not None and self._drafts.launch_held():
            return
        if self._receiver.reads(bool(self._budget.batch)):
            self._read_inbox()
        self._admit_requests()
        if self._budget.batch:
            self._prefill()
        elif self.running:
            if self.asks_to_decode:
                self.undecided = True
            else:
                self._decode()
        elif self._present == 0 and self._in_flight == 0 and not self._in_transit():
            self._ratio.reset()
            self._receiver.idled()

    def decide(self, decodes: bool) -> Batch:
        self.undecided = False
        if decodes:
            self._decode()
        return self._close_batch()

    def _in_transit(self) -> bool:
        """Whether KV moves between cache tiers."""
        return False

    def _admit_requests(self) -> None:
        if self._chunked is not None:
            self.memory.checkpoint(self._chunked, self._chunked.computed)
        if self._budget.batch:
            self._merge_last_prefill()
        if self._grammars.size:
            self._poll_grammars()
        if self._preempting or self.memory.retries or not self.running:
            self._full = False
        if self._chunked is not None or (self._waiting.size and not self._full):
            self._choose_prefills()

    def _poll_grammars(self) -> None:
        self._wait_until(self._grammars.poll(self.now))
        self._changes += 1
        for sequence in self._grammars.ready:
            self._enqueue(sequence)

    def _wait_until(self, now: int) -> None:
        self.now = now

    def _decode(self) -> None:
        dropped = self._drop_finishing()
        if not self.running:
            return
        if self._decode_fits():
            self._ratio.decay(1)
        elif dropped:
            return  # their KV is about to be freed
        else:
            self._retract()
        if self.running:
            self._waiting.count_decodes(1)
            self._decode_running(False)

    def _next_step(self) -> None:
        super()._next_step()
        if self._others:
            other = self._others.pop(0)
            self.running, other.running = other.running, self.running
            self.solo, other.solo = other.solo, self.solo
            self._budget, other.budget = other.budget, self._budget
            self._full, other.full = other.full, self._full
            self._mixed, other.mixed = other.mixed, self._mixed
            waiting = self._waiting
            waiting.tokens_per_decode, other.tokens_per_decode = other.tokens_per_decode, waiting.tokens_per_decode
            self._others.append(other)

    def _horizon(self) -> i64:
        if self._grammars.size:
            return 0
        if self._budget.batch or self._chunked is not None or (self._waiting.size and self._would_try_admission()):
            return 0
        steps = self.cohort.horizon()
        if self._inbox:
            steps = min(steps, self._receiver.passes_before_reading())
        return self.memory.horizon(steps)

    def _would_try_admission(self) -> bool:
        return self._preempting or not self._full or (self.memory.retries and self._slots() > 0)

    def _settle(self, steps: i64) -> None:
        self.memory.settle(steps)
        self._ratio.decay(steps)
        self._receiver.decoded(steps)
        self._waiting.count_decodes(steps)

    # Prefill.

    def _merge_last_prefill(self) -> None:
        if self._mixed or not self.running:
            self._full = False
        for sequence in self._budget.batch:
            if sequence is self._budget.cut or sequence.state == ENDED:
                self._full = False
            else:
                self._start_running(sequence)
        self._budget.batch.clear()

    def _choose_prefills(self) -> None:
        if self._slots() <= 0 and self._chunked is None and not self._preempting:
            self._full = True
            return
        budget = self._budget
        waiting = self._waiting
        waiting.sort(self.running)
        budget.open(self._ratio.value(), len(self.running) if self._mixing else 0)
        if self._chunked is not None:
            budget.continue_chunk(self._chunked, waiting.room_for_chunk(self._chunked, budget.chunk_left))
        self._admit_waiting()
        self._chunked = budget.cut
        parked = None if budget.batch else self._chunked  # for want of room in a pool of windows
        others = self._present - waiting.size - i64(parked is not None)
        if others == 0 and self._in_flight == 0 and self._claims == 0 and not self._in_transit():
            # SGLang would wait for ever for room that an empty pool does not have.
            self._end(waiting.start(1)[0] if parked is None else parked, POOL_TOO_SMALL)
        for victim in self._preempted:
            self._enqueue(victim)
        self._preempted.clear()

    def _slots(self) -> i64:
        slots = self._micro_batch_size - len(self.running) - len(self._budget.batch)
        if self._others:
            return min(slots, self._max_running - (self._present - self.queued() - len(self._preempted)))
        return slots

    def _admit_waiting(self) -> None:
        verdict: i64 = CONTINUE
        scan = self._scan
        scan.begin(self.running, self._chunked)
        while verdict == CONTINUE and self._budget.state() != NO_COMPUTE:
            head = scan.next()
            if head is None:
                return
            if self._slots() <= 0:
                self._full = True
            if self._full and not (self._preempting and self._preempt_for(head)):
                return
            verdict = self._admit(head)
            if verdict == SKIPPED:
                scan.skip(head)
                verdict = CONTINUE
        if verdict == NO_MEMORY:
            self._full = True

    def _preempt_for(self, urgent: SglangSequence) -> bool:
        """Retract enough requests that are far less urgent, the newest first, or else none."""
        least = urgent.rank + self._preemption_threshold
        candidates = [one for one in cast(list[SglangSequence], self.running) if one.rank > least]
        candidates.sort(key=lambda one: (one.rank, one.entry), reverse=True)
        # SGLang goes by the length that it last measured, which is none for a request that has only waited.
        short = float(urgent.measured - urgent.node.end + min(urgent.max_tokens, OUTPUT_CLIP)) - self._budget.room()
        for count, candidate in enumerate(candidates, 1):
            short -= self.memory.reserve.expected_output(candidate)
            if short <= 0:
                for victim in sorted(candidates[:count], key=lambda one: one.position):
                    self.memory.reserve.release(victim)
                    self._evict_request(victim)
                    self._preempted.append(victim)
                return True
        return False

    def _admit(self, sequence: SglangSequence) -> i64:
        sequence.measured = sequence.known()
        self.memory.match(sequence)
        return self._take(sequence)

    def _take(self, sequence: SglangSequence) -> i64:
        budget = self._budget
        self.memory.hold(sequence)
        before = len(budget.batch)
        if budget.has_all_requests():
            verdict: i64 = NO_COMPUTE
        elif sequence.request.ignore_eos and not self.memory.caching:
            project(self, budget, sequence, self._ratio.value())
            verdict = budget.add_projected(sequence)
        else:
            verdict = budget.add(sequence)
        if len(budget.batch) == before:
            self.memory.pass_over(sequence)
        else:
            self._scan.admit(sequence)
            sequence.state = DETACHED
            self._admitted(sequence, sequence.node.end)
        return verdict

    def _prefill(self) -> None:
        batch = self._budget.batch
        tokens = self.memory.allocate_prefill(batch)
        self._mixed = False
        if self._mixing and self.running:
            self._drop_finishing()
            self._mixed = bool(self.running) and self._decode_fits()
        # A mixed batch has its prefills first, and becomes the running batch as it is.
        if self._mixed:
            if self._preempting:
                for decoding in cast(list[SglangSequence], self.running):
                    decoding.measured = decoding.input_tokens + self.generated(decoding)
            self._decode_running(True)
            tokens += len(self.running)
            self._first_position -= len(batch)
            position = self._first_position
        else:
            position = self._next_position
            self._next_position += len(batch)
        self._waiting.count_prefill(tokens, self._mixed or not self.running)
        for sequence in batch:
            sequence.position = position
            sequence.uncached = True
            position += 1
            self._add(sequence, sequence.chunk)
