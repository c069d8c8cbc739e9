"""`--schedule-policy shortest-prefill-first`: by uncached tokens, with those last that follow another's start."""

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.engines.sglang.bands import FEW, SETTLED, BandedQueue
from dryserve.engines.sglang.sequence import IN_BATCH_PREFIX, Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.workload.request import Run


class ShortestFirstQueue(BandedQueue):
    """Followers are in tier 1. Those with the same start are all in settled bands, or none of them is."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._by_start: dict[Run, dict[SglangSequence, None]] = {}

    def add(self, sequence: SglangSequence) -> None:
        self._unsettle(sequence)
        self._by_start.setdefault(sequence.start(), {})[sequence] = None
        super().add(sequence)

    def remove(self, sequence: SglangSequence) -> None:
        self._unsettle(sequence)
        start = sequence.start()
        del self._by_start[start][sequence]
        if not self._by_start[start]:
            del self._by_start[start]
        super().remove(sequence)

    def room_for_chunk(self, chunked: SglangSequence, budget: i64) -> i64:
        """Shorter prefills go first."""
        cache, left = self._cache, chunked.known() - chunked.computed
        reserved: i64 = 0
        read: list[SglangSequence] = []
        for at in range(self.size):
            if at == len(read):
                read = self.start(2 * at + 4)
            work: i64 = self.place(read[at])[2]
            if work >= left or reserved + cache.ceil(work) > budget - cache.page_size:
                break
            reserved += cache.ceil(work)
        return cache.floor(budget - reserved) if reserved else budget

    def _first_place(self, newcomer: SglangSequence) -> Place:
        return newcomer.known(), newcomer.entry, newcomer

    def _uncached_run(self, sequence: SglangSequence, reach: i64) -> Run | None:
        """The members of a band that is not settled have the same start."""
        return super()._uncached_run(sequence, max(reach, IN_BATCH_PREFIX - sequence.lag))

    def _rank(self, visits: list[SglangSequence], reaches: dict[SglangSequence, int]) -> None:
        self._put_followers_last([one for one in visits if not self._band_of[one].settled()])
        early: dict[Run, list[tuple[SglangSequence, Run]]] = {}  # those that leave the cache within their start
        for one, reach in reaches.items():
            self._branch_at(one, self._uncached_run(one, reach))
            own = super()._uncached_run(one, reach)
            if own is not None and own.start + one.lag < IN_BATCH_PREFIX:
                early.setdefault(one.start(), []).append((one, own))
        for start, kin in early.items():
            if len(kin) == len(self._by_start[start]) <= FEW:
                for one, own in kin:
                    self._branch_at(one, own, SETTLED)

    def _put_followers_last(self, visits: list[SglangSequence]) -> None:
        """The other members of a band fare like its last, but its first may lead them."""
        starts: set[Run] = set()
        tiers = [int(sequence.follows(starts)) for sequence in visits]
        for at, sequence in enumerate(visits):
            self._band_of[sequence].tier = tiers[at]
        for at, sequence in enumerate(visits):
            if self._band_of[sequence].tier != tiers[at]:
                super()._single_out(sequence)
                self._band_of[sequence].tier = tiers[at]

    def _single_out(self, sequence: SglangSequence) -> None:
        self._unsettle(sequence)
        super()._single_out(sequence)

    def _unsettle(self, sequence: SglangSequence) -> None:
        kin = self._by_start.get(sequence.start())
        if kin is not None and len(kin) <= FEW:
            for one in kin:
                if one in self._band_of and self._band_of[one].settled():
                    super()._single_out(one)
