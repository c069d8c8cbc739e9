"""The prefill budget of a model with sliding windows, which has to fit both pools."""

from mypy_extensions import i64

from dryserve.cache.window_tree import WindowCache
from dryserve.engines.sglang.budget import NO_MEMORY, PrefillBudget
from dryserve.engines.sglang.reserve import OUTPUT_CLIP, Reserve
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings


class WindowBudget(PrefillBudget):
    """Nothing is reserved in the windows' pool for running requests, only for those of this batch."""

    def __init__(self, cache: WindowCache, settings: SglangSettings, reserve: Reserve) -> None:
        super().__init__(cache, settings, reserve)
        self._windows = cache
        self._windows_reserved: i64 = 0

    def open(self, ratio: float, mixed_decodes: i64) -> None:
        super().open(ratio, mixed_decodes)
        self._windows_reserved = 0

    def state(self) -> i64:
        return NO_MEMORY if self._window_room() <= 0 else super().state()

    def continue_chunk(self, sequence: SglangSequence, most: i64) -> None:
        """Without room, the open chunk sits this batch out."""
        most = min(self._within_room(most), self._window_room() - self._cache.page_size)
        if most > 0:
            super().continue_chunk(sequence, most)
        else:
            self.cut = sequence

    def add_projected(self, sequence: SglangSequence) -> i64:
        if (
            self._peak(sequence.known(), min(sequence.max_tokens - sequence.generated, OUTPUT_CLIP))
            > self._window_room()
        ):
            return NO_MEMORY
        self.outlook.clear()  # SGLang projects only a single pool
        return super().add_projected(sequence)

    def _longest_chunk(self, left: i64, output: i64) -> i64:
        most = super()._longest_chunk(left, output)
        peak = self._peak(self._cache.ceil(left), output)
        if peak < self._window_room():
            return most
        if self._chunk_size == 0 or peak < self._windows.second_size:
            return -1
        shorter = self._cache.floor(max(self._window_room() - self._peak(0, output), 0))  # waiting would not help
        return min(most, shorter) if shorter else -1

    def _take(self, sequence: SglangSequence, tokens: i64, left: i64) -> None:
        output: i64 = 0 if tokens < left else min(sequence.max_tokens, OUTPUT_CLIP)
        self._windows_reserved += self._peak(self._cache.ceil(tokens), output)
        super()._take(sequence, tokens, left)

    def _peak(self, tokens: i64, output: i64) -> i64:
        """SGLang's estimate of the most window keys that a request will hold."""
        window = self._windows.window
        at_once = min(tokens, self.chunk_left) if self._chunk_size else tokens
        return max(at_once - window, 0) + min(tokens + output, window) + self._cache.page_size

    def _window_room(self) -> i64:
        return self._windows.second_room() - self._windows_reserved
