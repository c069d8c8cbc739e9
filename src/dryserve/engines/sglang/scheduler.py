"""SGLang's scheduler. A pass runs a prefill batch if one forms, and decodes only otherwise."""

from operator import itemgetter
from typing import cast

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.cost.base import Cost
from dryserve.engines.fast import FastEngine
from dryserve.engines.sequence import DETACHED, ENDED, RUNNING, WAITING, Sequence
from dryserve.engines.sglang.budget import CONTINUE, NO_COMPUTE, NO_MEMORY, OUTPUT_CLIP, PrefillBudget
from dryserve.engines.sglang.queue import WaitingQueue
from dryserve.engines.sglang.ratio import RETRACT_STEPS, NewTokenRatio
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.metrics.results import COMPLETED, POOL_TOO_SMALL, TOO_LONG, Results
from dryserve.workload.request import Request


class SglangEngine(FastEngine):
    def __init__(
        self, replica: i64, results: Results, cost: Cost, settings: SglangSettings, ignore_eos: bool, spans: bool = True
    ) -> None:
        super().__init__(replica, results, cost, settings.page_size, not settings.disable_overlap_schedule, spans)
        self.capacity: i64 = settings.max_total_tokens
        self.cache = RadixCache(self.capacity, settings.page_size)
        self._context_length: i64 = settings.context_length
        self._max_running: i64 = settings.max_running_requests
        self._caching: bool = not settings.disable_radix_cache
        self._mixing: bool = settings.enable_mixed_chunk and settings.chunked_prefill_size > 0
        self._ignore_eos = ignore_eos
        self._waiting = WaitingQueue(self.cache, settings)
        self._budget = PrefillBudget(self.cache, settings)  # between passes, it holds the last prefill batch
        self._ratio = NewTokenRatio(settings.schedule_conservativeness)
        self._chunked: SglangSequence | None = None
        self._full = False  # SGLang's `batch_is_full`: no admission is tried until a request leaves
        self._mixed = False
        self._first_position: i64 = 0
        self._next_position: i64 = 0

    def _enqueue(self, request: Request, now: int) -> i64:
        prompt = request.input_tokens
        if prompt + request.max_tokens > self._context_length or prompt >= self._context_length - 6:
            return TOO_LONG
        room = min(
            min(self._context_length, self.capacity) - prompt - 2,
            self.capacity - self.cache.ceil(prompt) - self.cache.page_size - 1,
        )
        if room < 1 or prompt >= self.capacity - 6:
            return POOL_TOO_SMALL
        self._waiting.append(SglangSequence(request, now, min(request.max_tokens, room), self.cache.root))
        return COMPLETED

    def _schedule(self) -> None:
        if self._budget.batch:
            self._merge_last_prefill()
        if not self.running:
            self._full = False
        if self._chunked is not None or (self._waiting.size and not self._full):
            self._choose_prefills()
        if self._budget.batch:
            self._prefill()
        elif self.running:
            self._decode()

    def _horizon(self) -> i64:
        if self._budget.batch or (self._waiting.size and not self._full):
            return 0
        cache = self.cache
        return self.cohort.steps_within((cache.free + cache.evictable) // cache.page_size, self.cohort.horizon())

    def _settle(self, steps: i64) -> None:
        cache = self.cache
        cohort = self.cohort
        cache.make_room((cohort.new_pages(steps - 1) + cohort.size) * cache.page_size)
        cache.free -= cohort.new_pages(steps) * cache.page_size
        self._ratio.decay(steps)

    def _rest(self) -> None:
        self._ratio.reset()

    # Prefill.

    def _merge_last_prefill(self) -> None:
        if self._mixed or not self.running:
            self._full = False
        for sequence in self._budget.batch:
            if sequence is self._chunked:
                self._checkpoint(sequence, sequence.computed)
            elif sequence.state != ENDED:
                self._start_running(sequence)
                continue
            self._full = False
        self._budget.batch.clear()

    def _choose_prefills(self) -> None:
        slots = self._max_running - len(self.running)
        if slots <= 0 and self._chunked is None:
            self._full = True
            return
        budget = self._budget
        waiting = self._waiting
        waiting.sort()
        budget.open(self._expected_output(), len(self.running) if self._mixing else 0)
        if self._chunked is not None:
            budget.continue_chunk(self._chunked)
        verdict: i64 = CONTINUE
        while verdict == CONTINUE and waiting.size and budget.state() != NO_COMPUTE:
            if len(budget.batch) >= slots:
                self._full = True
            if self._full:
                break
            verdict = self._admit(waiting.sequences[0])
        self._chunked = budget.cut
        if verdict == NO_MEMORY:
            self._full = True
        if not budget.batch and not self.running and not self._ahead.launched:
            # SGLang would wait for ever for room that an empty pool does not have.
            self._end(waiting.sequences[0], POOL_TOO_SMALL)

    def _expected_output(self) -> float:
        ratio = 1.0 if self._ignore_eos else self._ratio.value()
        total = 0.0
        for sequence in self.running:
            total += float(min(sequence.max_tokens - self.generated(sequence), OUTPUT_CLIP)) * ratio
        return total

    def _admit(self, sequence: SglangSequence) -> i64:
        budget = self._budget
        if self._caching:
            sequence.node = self.cache.match(sequence.runs, sequence.known() - 1)
        if budget.has_all_requests():
            return NO_COMPUTE
        self.cache.lock(sequence.node)
        before = len(budget.batch)
        if self._ignore_eos and not self._caching:
            self._project(sequence)
            verdict = budget.add_projected(sequence)
        else:
            verdict = budget.add(sequence)
        if len(budget.batch) == before:
            self.cache.unlock(sequence.node)
        else:
            self._waiting.pop()
            sequence.state = DETACHED
            self._admitted(sequence, sequence.node.end)
        return verdict

    def _project(self, candidate: Sequence) -> None:
        outlook = self._budget.outlook
        if outlook:
            # SGLang's search for the place stops before the last entry, even if the candidate outlasts it.
            entry = self._prospect(candidate)
            at = 0
            while at < len(outlook) - 1 and outlook[at][0] < entry[0]:
                at += 1
            outlook.insert(at, entry)
        else:
            outlook.extend([self._prospect(one) for one in [candidate, *self.running, *self._budget.batch]])
            outlook.sort(key=itemgetter(0))

    def _prospect(self, sequence: Sequence) -> tuple[int, int]:
        generated = self.generated(sequence)
        return sequence.max_tokens - generated, sequence.input_tokens + generated

    def _prefill(self) -> None:
        cache = self.cache
        batch = self._budget.batch
        tokens: i64 = 0
        paged: i64 = 0
        for sequence in batch:
            tokens += sequence.chunk
            paged += cache.ceil(sequence.computed + sequence.chunk) - cache.ceil(sequence.computed)
        cache.make_room(tokens if cache.page_size == 1 else tokens + len(batch) * cache.page_size)
        cache.free -= paged
        self._mixed = False
        if self._mixing and self.running:
            self._drop_finishing()
            self._mixed = bool(self.running) and cache.make_room(self._decode_tokens())
        # A mixed batch has its prefills first, and becomes the running batch as it is.
        if self._mixed:
            self._decode_running()
            self._first_position -= len(batch)
            position = self._first_position
        else:
            position = self._next_position
            self._next_position += len(batch)
        for sequence in batch:
            sequence.position = position
            sequence.uncached = True
            position += 1
            self._add(sequence, sequence.chunk)

    # Decode.

    def _decode(self) -> None:
        dropped = self._drop_finishing()
        if not self.running:
            return
        if self.cache.make_room(self._decode_tokens()):
            self._ratio.decay(1)
        elif dropped:
            return  # their KV is about to be freed
        else:
            self._retract()
        self._decode_running()

    def _drop_finishing(self) -> bool:
        """Requests whose token in flight reaches `max_tokens` take no further step."""
        dropped = False
        at: i64 = len(self.solo)
        while at:
            at -= 1
            sequence = self.solo[at]
            if sequence.reaches_max_tokens():
                self._stop_running(sequence)
                sequence.state = DETACHED
                self._full = False
                dropped = True
        return dropped

    def _decode_tokens(self) -> i64:
        pages = self.cohort.new_pages(1)
        for sequence in self.solo:
            if self.cache.floor(sequence.computed) == sequence.computed:
                pages += 1
        return pages * self.cache.page_size

    def _decode_running(self) -> None:
        self.cache.make_room(len(self.running) * self.cache.page_size)
        self.cache.free -= self._decode_tokens()
        self._ride()
        for sequence in self.solo:
            self._add(sequence, 1)

    def _retract(self) -> None:
        """Send the requests that have generated least to the back of the queue, until the rest can decode."""
        self._disband()
        self.running.sort(key=lambda sequence: (-sequence.generated, sequence.input_tokens))
        for sequence in self.running:
            sequence.position = self._next_position
            self._next_position += 1
        self.solo = self.running.copy()
        self._full = False
        while self.running:
            victim = cast(SglangSequence, self.running[-1])
            if len(self.running) == 1:
                self._end(victim, POOL_TOO_SMALL)
                break
            self._release(victim)
            self.cache.make_room(len(self.running) * RETRACT_STEPS)
            victim.state = WAITING
            victim.preemptions += 1
            self._waiting.append(victim)
            if self.cache.make_room(self._decode_tokens()):
                break
        self._ratio.estimate(self.running)

    # Results.

    def _keeps_token(self, sequence: Sequence) -> bool:
        return sequence.state != WAITING

    def _took_token(self, sequence: Sequence) -> None:
        own = cast(SglangSequence, sequence)
        if own.generated == own.length:
            self._checkpoint(own, own.computed)
        elif own.uncached:
            self._checkpoint(own, own.known() - 1)
        own.uncached = False

    def _checkpoint(self, sequence: SglangSequence, tokens: i64) -> None:
        if not self._caching:
            return
        sequence.node = self.cache.insert(sequence.runs, tokens, sequence.node)
        if 0 < self.cache.floor(sequence.input_tokens) < sequence.node.end:
            self.cache.match(sequence.runs, sequence.input_tokens)  # the answer becomes a node of its own

    def _remove(self, sequence: Sequence) -> None:
        if sequence.state == WAITING:
            self._waiting.pop()
            return
        if sequence.state == RUNNING:
            self._full = False
        self._release(cast(SglangSequence, sequence))

    def _release(self, sequence: SglangSequence) -> None:
        if sequence.state == RUNNING:
            self._stop_running(sequence)
        self.cache.free += self.cache.ceil(sequence.computed) - sequence.node.end
        self.cache.unlock(sequence.node)
        sequence.node = self.cache.root
        sequence.computed = 0
