"""dfs-weight and shortest-prefill-first, which match every waiting request at every pass however many there are.

Requests that branch off the same text at the same token, into runs that the cache does not have, all match alike. Of
such a band, only the first in the queue can split a node and only the last decides recency, so the rest need no match.
"""

from bisect import bisect_left
from heapq import heapify, heappop, heapreplace
from typing import Final

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.radix import RadixCache
from dryserve.cache.window_tree import WindowCache
from dryserve.engines.sequence import Sequence
from dryserve.engines.sglang.line import Line, request_at, requests_at
from dryserve.engines.sglang.queue import SORTED, WaitingQueue
from dryserve.engines.sglang.sequence import Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.workload.request import Run

Branch = tuple[str, Run | None, int, int]  # an adapter, a text, the token at which members leave it, and a kind
_OWN: Final = 0  # they go on in runs of their own
_WHOLE: Final = 1  # they end there
SETTLED: Final = 2  # as the first, and their starts differ, so the tier says once and for all whether they follow
FEW: Final = 64  # so many requests are worth a visit each, to keep the bands few


class Band:
    def __init__(self, node: Node, matched: i64, tier: i64) -> None:
        self.members = Line()  # each at (length, ticket), its length being 0 unless the shortest go first
        self.node = node  # where they matched at the last sort
        self.matched = matched  # tokens, those on the host included
        self.tier = tier  # lower ones come first, and the members of equal ones mingle
        self.branch: Branch | None = None  # None where no others may join

    def first(self) -> SglangSequence:
        return request_at(self.members.at(0))

    def settled(self) -> bool:
        return self.branch is not None and self.branch[3] == SETTLED

    def in_queue(self, member: Place) -> Place:
        return SORTED, self.tier, max(member[0] - self.matched, 1), member[1], member[2]

    def last_before(self, place: Place) -> Place:
        """In the queue. It is the first member's, if none comes before."""
        before = bisect_left(range(self.members.size), place, key=lambda at: self.in_queue(self.members.at(at)))
        return self.in_queue(self.members.at(max(before - 1, 0)))


class BandedQueue(WaitingQueue):
    """Its order is that of the bands' members. Only newcomers stand in the queue's own line."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._bands: dict[Band, None] = {}
        self._band_of: dict[SglangSequence, Band] = {}
        self._own: dict[SglangSequence, Run] = {}  # the run that its band takes the cache not to have
        self._owners: dict[Run, dict[SglangSequence, None]] = {}
        self._grown: list[Run] = []
        cache.grown = self._grown

    def remove(self, sequence: SglangSequence) -> None:
        if sequence in self._band_of:
            self.size -= 1
            self._disown(sequence)
            self._leave(sequence)
        else:
            super().remove(sequence)

    def sort(self, running: list[Sequence]) -> None:
        self._hear_of_growth()
        if self.size == 0:
            return
        visits = self._visits()
        for one in self._take_newcomers():
            self._join(one, Band(one.node, 0, 0), self._first_place(one))
            visits.append(one)
        reaches: dict[SglangSequence, int] = {}  # of those that are free to join a band
        for one in visits:
            one.match(self._cache, one.known())
            band = self._band_of[one]
            band.node, band.matched = one.node, one.node.end + one.host_hit
            if band.members.size == 1 and not band.settled():
                reaches[one] = self._cache.reached(one.node)
            elif band.members.size <= FEW:
                self._move_up(band, self._uncached_run(one, self._cache.reached(one.node)))
        self._rank(visits, reaches)
        self._merge_alike()

    def start(self, count: i64, adapters: list[str] | None = None) -> list[SglangSequence]:
        bands = [band for band in self._bands if adapters is None or band.first().adapter in adapters]
        heads = [(band.in_queue(band.members.at(0)), 1, band) for band in bands]
        heapify(heads)
        sequences: list[SglangSequence] = []
        while heads and len(sequences) < count:
            place, read, band = heads[0]
            sequences.append(request_at(place))
            if read < band.members.size:
                heapreplace(heads, (band.in_queue(band.members.at(read)), read + 1, band))
            else:
                heappop(heads)
        return sequences + super().start(count - len(sequences), adapters)

    def place(self, sequence: SglangSequence) -> Place:
        band = self._band_of.get(sequence)
        return sequence.place if band is None else band.in_queue(sequence.place)

    def _first_place(self, newcomer: SglangSequence) -> Place:
        raise NotImplementedError

    def _rank(self, visits: list[SglangSequence], reaches: dict[SglangSequence, int]) -> None:
        """Give the bands their tiers, and those that are alone their branches."""
        raise NotImplementedError

    def _uncached_run(self, sequence: SglangSequence, reach: i64) -> Run | None:
        """Its first run that begins where the cache's reach ends or later, unless the request has ended by then."""
        for run in sequence.runs:
            if run.start >= reach:
                return run if run.start < sequence.known() - sequence.lag else None
        return None

    def _hear_of_growth(self) -> None:
        if self._owners:
            for text in self._grown:
                for run in text.lineage():
                    if run in self._owners:
                        for owner in list(self._owners[run]):
                            self._single_out(owner)
        self._grown.clear()

    def _visits(self) -> list[SglangSequence]:
        """The members whose matches leave a trace, in the queue's order."""
        crowded = [band for band in self._bands if band.members.size > 1]
        places = [band.in_queue(band.members.at(0)) for band in self._bands]
        splits = self._splitting(places) if crowded else []
        places.extend([band.in_queue(band.members.last()) for band in crowded])
        if splits:
            places = list({*places, *[band.last_before(place) for place in splits for band in crowded]})
        places.sort()
        return requests_at(places)

    def _splitting(self, places: list[Place]) -> list[Place]:
        """Half of a node keeps its window's recency from before a split, so the last use before that counts too."""
        cache = self._cache
        if not isinstance(cache, WindowCache):
            return []
        return [self.place(one) for one in requests_at(places) if cache.splits(one.runs, one.known() - one.lag)]

    def _branch_at(self, sequence: SglangSequence, own: Run | None, kind: int = _OWN) -> None:
        """Let a request that is alone be joined by those that leave its text where `own` does, or else end with it."""
        band = self._band_of[sequence]
        if own is not self._own.get(sequence):
            self._disown(sequence)
            if own is not None:
                self._own[sequence] = own
                self._owners.setdefault(own, {})[sequence] = None
        if own is None:
            keys = sequence.known() - sequence.lag
            band.branch = sequence.adapter, sequence.runs[-1].at(max(keys - 1, 0)), int(keys), _WHOLE
        else:
            band.branch = sequence.adapter, own.parent, int(own.start), kind

    def _move_up(self, band: Band, uncached: Run | None) -> None:
        """Once a run that its members share has been evicted, they can join those that branch off before that."""
        if uncached is not None and band.branch is not None and uncached.start < band.branch[2]:
            for member in requests_at(band.members.first(FEW)):
                self._branch_at(member, uncached)

    def _merge_alike(self) -> None:
        alike: dict[tuple[int, Branch], Band] = {}
        bands = list(self._bands)
        for band in bands:
            if band.branch is None:
                continue
            key = int(band.tier), band.branch
            other = alike.setdefault(key, band)
            if other is not band:
                smaller, alike[key] = (band, other) if band.members.size <= other.members.size else (other, band)
                del self._bands[smaller]
                for member in smaller.members.first(smaller.members.size):
                    self._join(request_at(member), alike[key], member)
        if len(self._bands) < len(bands):  # a dict is as slow to go through as when it was largest
            self._bands = dict.fromkeys(self._bands)

    def _join(self, sequence: SglangSequence, band: Band, place: Place) -> None:
        sequence.place = place
        band.members.add(place)
        self._bands[band] = None
        self._band_of[sequence] = band

    def _leave(self, sequence: SglangSequence) -> Band:
        band = self._band_of.pop(sequence)
        band.members.remove(sequence.place)
        sequence.place = ()
        if band.members.size == 0:
            del self._bands[band]
        return band

    def _single_out(self, sequence: SglangSequence) -> None:
        place = sequence.place
        self._disown(sequence)
        band = self._leave(sequence)
        self._join(sequence, Band(band.node, band.matched, band.tier), place)

    def _disown(self, sequence: SglangSequence) -> None:
        own = self._own.pop(sequence, None)
        if own is not None:
            del self._owners[own][sequence]
            if not self._owners[own]:
                del self._owners[own]
