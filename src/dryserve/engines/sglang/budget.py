"""What one SGLang prefill batch may still take: compute, and memory net of what running requests will need."""

from typing import Final

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.engines.sglang.reserve import OUTPUT_CLIP, Reserve
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings

CONTINUE: Final = 0
NO_MEMORY: Final = 1
NO_COMPUTE: Final = 2
SKIPPED: Final = 3  # it waits for storage, and others may pass it


class PrefillBudget:
    def __init__(self, cache: RadixCache, settings: SglangSettings, reserve: Reserve) -> None:
        self.batch: list[SglangSequence] = []
        self.cut: SglangSequence | None = None  # the request of which the batch takes only a chunk
        self.outlook: list[tuple[float, int]] = []  # see `add_projected`
        self._cache = cache
        self._max_input: i64 = settings.max_prefill_tokens
        self._chunk_size: i64 = settings.chunked_prefill_size
        self._max_requests: i64 = settings.prefill_max_requests
        self._input_left: i64 = 0
        self.chunk_left: i64 = 0
        self._reserve = reserve
        self._reserved_now: i64 = 0

    def open(self, ratio: float, mixed_decodes: i64) -> None:
        self.batch.clear()
        self.outlook.clear()
        self.cut = None
        self._input_left = self._max_input - mixed_decodes
        self.chunk_left = self._chunk_size - mixed_decodes
        self._reserve.open(ratio, mixed_decodes)
        self._reserved_now = mixed_decodes

    def state(self) -> i64:
        if self._lacks(0) or self._room_now() <= 0:
            return NO_MEMORY
        return NO_COMPUTE if self._input_left <= 0 or (self._chunk_size and self.chunk_left <= 0) else CONTINUE

    def has_all_requests(self) -> bool:
        return 0 < self._max_requests <= len(self.batch)

    def continue_chunk(self, sequence: SglangSequence, most: i64) -> None:
        """The open chunk always goes on, if need be into what was reserved."""
        room = self._within_room(most)
        left = sequence.known() - sequence.computed
        self._take(sequence, min(left, max(room if room > 0 else most, 1)), left)

    def add(self, sequence: SglangSequence) -> i64:
        """Take a request whose prefix is locked, if it fits. Returns whether others may follow."""
        verdict = self.check(sequence, 0)
        if verdict != CONTINUE:
            return verdict
        self._take(sequence, sequence.chunk, sequence.known() - sequence.node.end)
        return self.state()

    def check(self, sequence: SglangSequence, host_hit: i64) -> i64:
        """Whether it fits, and with which chunk. What the host has takes memory, but no compute."""
        cache = self._cache
        tokens = left = sequence.known() - sequence.node.end - host_hit
        output = min(sequence.max_tokens - sequence.generated, OUTPUT_CLIP)
        most = self._longest_chunk(left, output)
        if most < 0 or self._lacks(host_hit + left + output + cache.page_size):
            return NO_MEMORY
        if self._chunk_size == 0:
            if self.batch and cache.ceil(left) >= self._input_left:
                return NO_COMPUTE
        elif cache.ceil(left) > most:
            tokens = cache.floor(most)
            if tokens <= 0 or self.cut is not None:
                return NO_COMPUTE
        sequence.chunk = tokens
        return CONTINUE

    def _longest_chunk(self, left: i64, output: i64) -> i64:
        """Negative if a second pool has no room for the request."""
        return max(self.chunk_left, 0)

    def add_projected(self, sequence: SglangSequence) -> i64:
        """Without a cache, requests that ignore EOS are admitted if the pool holds them until each has finished.

        The outlook has (tokens left, tokens held) for this request and all others, the first to finish first.
        """
        left = sequence.known()
        needed = self._cache.ceil(left) + self._cache.page_size
        room = self._room_now() - needed
        if room < 0 or float(needed) > self.room():
            return NO_MEMORY
        alive: i64 = len(self.outlook)
        for to_come, held in self.outlook:
            if float(room) - to_come * float(alive) <= float(alive):
                return NO_MEMORY
            room += held
            alive -= 1
        self._take(sequence, min(left, self.chunk_left) if self._chunk_size else left, left)
        return self.state()

    def _take(self, sequence: SglangSequence, tokens: i64, left: i64) -> None:
        sequence.chunk = tokens
        self.batch.append(sequence)
        paged = self._cache.ceil(tokens)
        self._input_left -= paged
        self.chunk_left -= paged
        self._reserved_now += paged + self._cache.page_size
        if tokens < left:
            self.cut = sequence
        output: i64 = 0 if tokens < left else min(sequence.max_tokens, OUTPUT_CLIP)
        self._reserve.take(paged + self._cache.page_size + output)

    def room(self) -> float:
        return float(self._cache.free + self._cache.evictable) - self._reserve.exactly()

    def _lacks(self, tokens: i64) -> bool:
        """Whether the room is no more than that."""
        least = float(self._cache.free + self._cache.evictable) - self._reserve.at_most
        return float(tokens) >= least and float(tokens) >= self.room()

    def _within_room(self, tokens: i64) -> i64:
        return min(tokens, int(self.room())) if self._lacks(tokens) else tokens

    def _room_now(self) -> i64:
        return self._cache.free + self._cache.evictable - self._reserved_now
