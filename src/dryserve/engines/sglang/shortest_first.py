"""`--schedule-policy shortest-prefill-first`: by uncached tokens, with those last that follow another's start."""

from typing import Final

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.engines.sglang.band import Band, Group
from dryserve.engines.sglang.bands import BandedQueue
from dryserve.engines.sglang.line import request_at
from dryserve.engines.sglang.sequence import IN_BATCH_PREFIX, Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.workload.request import Run

_AHEAD: Final = 0
_FOLLOWING: Final = 1


class ShortestFirstQueue(BandedQueue):
    """Of the requests that have the same start and little of it cached, the first in the queue leads the others."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._leaders: dict[Run, SglangSequence] = {}
        # In a band of many starts, the followers of each form a group, so that the next to lead is known.
        self._followers: dict[Run, dict[str, Group]] = {}  # by start and adapter
        self._rivals: dict[Run, list[Place]] = {}  # for the starts whose leader the next sort chooses

    def remove(self, sequence: SglangSequence) -> None:
        self._resign(sequence)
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

    def _first_tier(self, newcomer: SglangSequence) -> i64:
        return _FOLLOWING + newcomer.entry

    def _rank(self) -> None:
        tiers = [self._tier(band) for band in self._bands]
        leaders = [self._first_rival(start, rivals) for start, rivals in self._rivals.items()]
        self._rivals = {}
        for at, band in enumerate(self._bands):
            band.tier, band.saved = tiers[at], band.hit
        for leader in leaders:
            if leader is not None:
                self._appoint(leader)

    def _tier(self, band: Band) -> i64:
        """The new one, were no member to lead. Its first becomes a rival, if it may."""
        if _has_many_starts(band):
            return band.tier
        head = band.head()
        if band.node.end <= IN_BATCH_PREFIX <= head.known():
            self._rivals.setdefault(head.start(), []).append(band.in_queue(band.first))
            return _FOLLOWING
        self._resign(head)
        return _AHEAD

    def _first_rival(self, start: Run, rivals: list[Place]) -> SglangSequence | None:
        if start in self._leaders:
            rivals.append(self.place(self._leaders[start]))
        if start in self._followers:
            rivals.extend([self.place(group.head()) for group in self._followers[start].values() if group.size])
        if rivals:
            return request_at(min(rivals))
        self._followers.pop(start, None)
        return None

    def _appoint(self, leader: SglangSequence) -> None:
        start = leader.start()
        former = self._leaders.get(start, leader)
        self._leaders[start] = leader
        if former is not leader:
            self._put_in_tier(former, _FOLLOWING)
        self._put_in_tier(leader, _AHEAD)

    def _resign(self, sequence: SglangSequence) -> None:
        start = sequence.start()
        if self._leaders.get(start) is sequence:
            del self._leaders[start]
            self._rivals.setdefault(start, [])

    def _put_in_tier(self, sequence: SglangSequence, tier: i64) -> None:
        band = self._band_of[sequence]
        if band.outermost().tier != tier:
            self._set_apart(band)
            band.tier = tier

    def _nest(self, band: Band, group: Group) -> None:
        if band.tier == _AHEAD or _has_many_starts(band) or not _has_many_starts(group):
            group.add(band)
            return
        head = band.head()
        by_adapter = self._followers.setdefault(head.start(), {})
        followers = by_adapter.get(head.adapter)
        if followers is not None and followers.size:
            followers.add(band)
        else:
            followers = by_adapter[head.adapter] = Group(group.depth, group.node)
            followers.add(band)
            group.add(followers)


def _has_many_starts(band: Band) -> bool:
    """Its members have too little cached to stop following or leading, whatever is evicted."""
    return isinstance(band, Group) and band.depth < IN_BATCH_PREFIX
