"""SGLang's running batch: its KV, its decode steps, and the retractions when those do not fit."""

from typing import cast

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.cost.base import Cost
from dryserve.engines.fast import FastEngine
from dryserve.engines.sequence import DETACHED, WAITING, Sequence
from dryserve.engines.sglang.door import SglangDoor
from dryserve.engines.sglang.hybrid import allows_spans, memory_for
from dryserve.engines.sglang.memory import Memory
from dryserve.engines.sglang.ratio import RETRACT_STEPS, NewTokenRatio
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.sglang.speculation import Drafts, is_eagle
from dryserve.metrics.results import POOL_TOO_SMALL, Outcome, Results
from dryserve.workload.request import Request, Run


class RunningSglang(FastEngine):
    """The half of `SglangEngine` that does not admit requests."""

    def __init__(
        self,
        replica: i64,
        results: Results,
        cost: Cost,
        settings: SglangSettings,
        spans: bool,
        cache: RadixCache | None,
    ) -> None:
        stages, speculation = settings.pp_size, settings.features.speculation
        overlap = stages == 1 and settings.overlaps
        spans = spans and stages == 1 and speculation is None and allows_spans(settings)
        super().__init__(replica, results, cost, SglangDoor(settings), settings.page_size, overlap, stages, spans)
        self.capacity: i64 = settings.max_total_tokens
        self.memory = memory_for(self, settings) if cache is None else Memory(self, settings, cache)
        self.cache = self.memory.cache
        self._drafts = None if speculation is None else Drafts(self, self.memory, speculation)
        self._keys_pairs = is_eagle(speculation) and self.memory.takes_pairs
        self._rank_sign: i64 = 0
        if settings.enable_priority_scheduling:
            self._rank_sign = 1 if settings.schedule_low_priority_values_first else -1
        self._retracts_by_rank: bool = settings.retraction_policy == "priority"
        self._ratio = NewTokenRatio(settings.schedule_conservativeness)
        self._full = False  # SGLang's `batch_is_full`: no admission is tried until a request leaves
        self._next_position: i64 = 0

    def kv_usage(self) -> float:
        return self.memory.usage()

    def cached(self, request: Request) -> tuple[i64, i64, i64]:
        return self.cache.peek(self._keys(request).lineage(), request.input_tokens - i64(self._keys_pairs)), 0, 0

    def _keys(self, request: Request) -> Run:
        return request.text.pairs() if self._keys_pairs else request.text

    def _outcome(self, request: Request, now: int) -> Outcome:
        return self._ranked_and_keyed(self.memory.sequence(request, now, self.door.max_tokens(request)))

    def _ranked_and_keyed(self, sequence: SglangSequence) -> SglangSequence:
        sequence.rank = sequence.request.priority * self._rank_sign
        if self._keys_pairs:
            sequence.runs, sequence.lag = self._keys(sequence.request).lineage(), 1
        return sequence

    def _start_running(self, sequence: Sequence) -> None:
        super()._start_running(sequence)
        self.memory.reserve.count(sequence, 1)

    def _stop_running(self, sequence: Sequence) -> None:
        super()._stop_running(sequence)
        self.memory.reserve.count(sequence, -1)

    # Decode.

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

    def _decode_fits(self) -> bool:
        drafts = self._drafts
        return self.memory.make_room(self.memory.decode_tokens() if drafts is None else drafts.decode_tokens())

    def _decode_running(self, mixed: bool) -> None:
        if self._drafts is not None:
            self._drafts.decode(mixed)
            return
        room: i64 = len(self.running) * self.cache.page_size
        self.memory.allocate_decode(self.memory.decode_tokens(), room, mixed)
        self._ride()
        for sequence in self.solo:
            self._add(sequence, 1)

    def _retract(self) -> None:
        """Send the requests that have generated least to the back of the queue, until the rest can decode."""
        self._disband()
        self.running.sort(key=lambda sequence: (-sequence.generated, sequence.input_tokens))
        if self._retracts_by_rank:
            self.running.sort(key=lambda sequence: cast(SglangSequence, sequence).rank)
        for sequence in self.running:
            sequence.position = self._next_position
            self._next_position += 1
        self.solo = self.running.copy()
        self._full = False
        victims = []
        while len(self.running) > 1:
            victims.append(cast(SglangSequence, self.running[-1]))
            self._evict_request(victims[-1])
            if self._decode_fits():
                break
        if not self._decode_fits():
            self.running[0].preemptions += 1
            self._end(self.running[0], POOL_TOO_SMALL)
        self._ratio.estimate(self.running)
        for victim in victims:
            self._enqueue(victim)

    def _evict_request(self, victim: SglangSequence) -> None:
        self._stop_running(victim)
        self._free(victim)
        self._changes += 1
        self.memory.make_room(len(self.running) * RETRACT_STEPS)
        victim.preemptions += 1

    # Results.

    def _keeps_token(self, sequence: Sequence) -> bool:
        return sequence.state != WAITING

    def _sampled(self, sequence: Sequence) -> i64:
        return 1 if self._drafts is None else self._drafts.sampled(sequence)

    def _took_token(self, sequence: Sequence) -> None:
        if self._drafts is not None:
            self._drafts.took_token(cast(SglangSequence, sequence))
        self.memory.took_token(cast(SglangSequence, sequence))

    def _free(self, sequence: Sequence) -> None:
        if self._drafts is not None:
            self._drafts.forget(sequence)
        self.memory.free(cast(SglangSequence, sequence))
