"""SGLang as the decode side of a pair. It keeps no prefixes, and reserves a request's memory before its prefill."""

from collections import OrderedDict
from typing import Final, cast

from mypy_extensions import i64

from dryserve.cost.base import Cost
from dryserve.engines.sequence import DETACHED, ENDED, WAITING, Sequence
from dryserve.engines.sglang.scheduler import SglangEngine
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.metrics.results import Results

_RESERVED: Final = 512  # --num-reserved-decode-tokens, for each request that holds memory


class SglangDecoder(SglangEngine):
    """A retracted request's KV goes to host memory, and comes back at no cost when there is room."""

    def __init__(
        self, replica: i64, results: Results, cost: Cost, settings: SglangSettings, seed: int, spans: bool
    ) -> None:
        super().__init__(replica, results, cost, settings, seed, spans)
        self.memory.caching = False
        self._retracted: OrderedDict[SglangSequence, None] = OrderedDict()
        self._unplaced: OrderedDict[SglangSequence, None] = OrderedDict()
        self._received: list[SglangSequence] = []
        self._holders: i64 = 0
        self._no_room = False

    def queued(self) -> i64:
        return len(self._retracted) + len(self._unplaced)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state = WAITING
        self._queue_of(sequence)[cast(SglangSequence, sequence)] = None

    def _queue_of(self, sequence: Sequence) -> OrderedDict[SglangSequence, None]:
        return self._retracted if sequence.generated else self._unplaced

    def _received_kv(self, sequence: Sequence) -> None:
        self._received.append(cast(SglangSequence, sequence))

    def _abort(self, sequence: Sequence) -> None:
        if sequence.generated:
            super()._abort(sequence)
        else:
            self._end(sequence, sequence.fate)

    def _horizon(self) -> i64:
        return 0 if self._received or (self.queued() and not self._no_room) else super()._horizon()

    def _admit_requests(self) -> None:
        for sequence in self._received:
            if sequence.state != ENDED:
                self._deliver_token(sequence)  # the one that the prefill side sampled
            if sequence.state != ENDED:
                self._join_running(sequence)
        self._received.clear()
        while self._retracted and self._place(next(iter(self._retracted))):
            self._join_running(self._retracted.popitem(last=False)[0])
        while self._unplaced and not self._retracted and self._place(next(iter(self._unplaced))):
            placed = self._unplaced.popitem(last=False)[0]
            self._claim(placed, placed.input_tokens)
        self._no_room = self.queued() > 0

    def _place(self, sequence: SglangSequence) -> bool:
        tokens = max(sequence.known() - 1, sequence.input_tokens)
        needed = self.cache.ceil(tokens) + _RESERVED * (self._holders + 1)
        if self._holders and (needed > self.cache.free or self._holders >= self._max_running):
            return False
        self.cache.free -= self.cache.ceil(tokens)
        self.cache.lock(sequence.node)
        self._holders += 1
        sequence.computed = tokens
        sequence.state = DETACHED
        return True

    def _join_running(self, sequence: SglangSequence) -> None:
        sequence.position = self._next_position
        self._next_position += 1
        self._start_running(sequence)

    def _remove(self, sequence: Sequence) -> None:
        if sequence.state == WAITING:
            del self._queue_of(sequence)[cast(SglangSequence, sequence)]
            self._no_room = False
        else:
            super()._remove(sequence)

    def _free(self, sequence: Sequence) -> None:
        super()._free(sequence)
        self._holders -= 1
        self._no_room = False
