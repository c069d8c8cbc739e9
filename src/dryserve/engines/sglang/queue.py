"""SGLang's waiting queue, first come first served, and the scan that admits from it.

SGLang sorts and visits the whole queue in every pass. Here a policy works out only the start of its order that a pass
reads, so that a long queue costs no more for each request.
"""

from typing import Final

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.engines.sequence import Sequence
from dryserve.engines.sglang.line import Line, requests_at
from dryserve.engines.sglang.sequence import Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings

MOST_MATCHES: Final = 128
SORTED: Final = 0  # a place begins with one of these two
NEW: Final = 1
_REFRESH_INTERVAL: Final = 32
_READ_AHEAD: Final = 8


class WaitingQueue:
    """Until the next sort, newcomers stand behind all the others."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        self.size: i64 = 0
        self.tokens_per_decode: i64 = 0
        self._prefilled: i64 = 0  # SGLang's count of prefilled tokens, which is hrrn's clock
        self._cache = cache
        self._refreshing: bool = not settings.disable_radix_cache and settings.radix_eviction_policy == "lru"
        self._refreshes: i64 = 0
        self._entries: i64 = 0
        self._line = Line()
        self._by_adapter: dict[str, Line] | None = None if settings.features.lora is None else {}

    def add(self, sequence: SglangSequence) -> None:
        self._entries += 1
        sequence.entry = self._entries
        sequence.prefilled_before = self._prefilled
        self.size += 1
        self._put(sequence, (NEW, sequence.entry, sequence))

    def remove(self, sequence: SglangSequence) -> None:
        self.size -= 1
        self._take_out(sequence)

    def sort(self, running: list[Sequence]) -> None:
        """Now and then, it keeps the prefixes of the next requests from being evicted."""
        if self.size and self._refreshing:
            if self._refreshes % _REFRESH_INTERVAL == 0:
                for sequence in reversed(self.start(MOST_MATCHES)):
                    self._cache.match(sequence.runs, sequence.known() - sequence.lag)
            self._refreshes += 1

    def start(self, count: i64, adapters: list[str] | None = None) -> list[SglangSequence]:
        """The first `count` requests, or the first of those that have one of the adapters."""
        if adapters is None:
            return self._start_of(self._line, count)
        sequences = [one for line in self._lines(adapters) for one in self._start_of(line, count)]
        return sorted(sequences, key=self.place)[:count]

    def place(self, sequence: SglangSequence) -> Place:
        """It rises along the queue."""
        return sequence.place

    def least_urgent(self, newest: SglangSequence) -> SglangSequence:
        """The one that a full queue turns away."""
        return newest

    def room_for_chunk(self, chunked: SglangSequence, budget: i64) -> i64:
        """What the policy leaves of the chunk budget to the open chunk."""
        return budget

    def count_prefill(self, tokens: i64, becomes_running_batch: bool) -> None:
        self._prefilled += tokens
        if becomes_running_batch:
            self.tokens_per_decode = tokens

    def count_decodes(self, steps: i64) -> None:
        """The running batch keeps the token count of the prefill that began it, and SGLang adds that at every step."""
        self._prefilled += steps * self.tokens_per_decode

    def _put(self, sequence: SglangSequence, place: Place) -> None:
        sequence.place = place
        self._line.add(place)
        if self._by_adapter is not None:
            if sequence.adapter not in self._by_adapter:
                self._by_adapter[sequence.adapter] = Line()
            self._by_adapter[sequence.adapter].add(place)

    def _take_out(self, sequence: SglangSequence) -> None:
        self._line.remove(sequence.place)
        if self._by_adapter is not None:
            self._by_adapter[sequence.adapter].remove(sequence.place)
        sequence.place = ()

    def _take_newcomers(self) -> list[SglangSequence]:
        newcomers = requests_at(self._line.first(self.size, (NEW,)))
        for sequence in newcomers:
            self._take_out(sequence)
        return newcomers

    def _arrange(self, sequences: list[SglangSequence]) -> None:
        """Put all that wait in this order."""
        self._line = Line()
        if self._by_adapter is not None:
            self._by_adapter.clear()
        for at, sequence in enumerate(sequences):
            self._put(sequence, (SORTED, at, sequence))

    def _lines(self, adapters: list[str] | None) -> list[Line]:
        lines = self._by_adapter
        if adapters is None or lines is None:
            return [self._line]
        return [lines[adapter] for adapter in adapters if adapter in lines]

    def _start_of(self, line: Line, count: i64) -> list[SglangSequence]:
        return requests_at(line.first(count))


class Scan:
    """One pass over the queue. Once the batch has `--max-loras-per-batch` adapters, it passes over the others."""

    def __init__(self, waiting: WaitingQueue, settings: SglangSettings) -> None:
        self._waiting = waiting
        self._slots: i64 = 0 if settings.features.lora is None else settings.features.lora.slots
        self._adapters: set[str] = set()  # of the batch; the base model counts as one
        self._ahead: list[SglangSequence] = []  # the next is the last
        self._skipped: set[SglangSequence] = set()

    def begin(self, running: list[Sequence], chunked: Sequence | None) -> None:
        self._ahead.clear()
        if self._skipped:
            self._skipped.clear()
        if self._slots:
            self._adapters = {sequence.adapter for sequence in running}
            if chunked is not None:
                self._adapters.add(chunked.adapter)

    def next(self) -> SglangSequence | None:
        """The last one has left the queue, or been skipped."""
        if len(self._skipped) == self._waiting.size:
            return None
        limited = 0 < self._slots <= len(self._adapters)
        while limited and self._ahead and self._ahead[-1].adapter not in self._adapters:
            self._ahead.pop()
        if not self._ahead:
            start = self._waiting.start(
                2 * len(self._skipped) + _READ_AHEAD, sorted(self._adapters) if limited else None
            )
            self._ahead = [one for one in start if one not in self._skipped] if self._skipped else start
            self._ahead.reverse()
        return self._ahead.pop() if self._ahead else None

    def skip(self, sequence: SglangSequence) -> None:
        self._skipped.add(sequence)

    def admit(self, sequence: SglangSequence) -> None:
        self._waiting.remove(sequence)
        if self._slots:
            self._adapters.add(sequence.adapter)
