"""dfs-weight and shortest-prefill-first, which match every waiting request at every pass however many there are.

Requests whose matches end at the same token of the same text match alike until the cache gets the next page of one of
them. Of such a band, only the first in the queue can split a node and only the last decides recency, so the rest need
no match. A band whose node is evicted goes into the band before it as a whole, and comes out again as a whole.
"""

from heapq import heapify, heappop, heappush
from typing import cast

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.cache.window_tree import WindowCache
from dryserve.engines.sequence import Sequence
from dryserve.engines.sglang.band import Band, Group
from dryserve.engines.sglang.line import request_at, requests_at
from dryserve.engines.sglang.queue import WaitingQueue
from dryserve.engines.sglang.sequence import Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.workload.request import Run


class BandedQueue(WaitingQueue):
    """Its order is that of the bands' members. Only newcomers stand in the queue's own line."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._bands: dict[Band, None] = {}  # those that are in no other
        self._band_of: dict[SglangSequence, Band] = {}  # of the request alone
        self._awaiting: dict[Run, dict[Band, None]] = {}
        self._grown: list[Run] = []
        cache.grown = self._grown

    def remove(self, sequence: SglangSequence) -> None:
        band = self._band_of.pop(sequence, None)
        if band is None:
            super().remove(sequence)
        else:
            self.size -= 1
            self._detach(band)

    def sort(self, running: list[Sequence]) -> None:
        self._hear_of_growth()
        if self.size == 0:
            return
        cache = self._cache
        for one in self._visits():
            self._match(one, self._band_of[one].outermost())
        for one in self._take_newcomers():
            band = self._band_of[one] = Band(self._first_place(one), cache.floor(one.known() - one.lag), cache.root)
            band.tier = self._first_tier(one)
            self._bands[band] = None
            self._match(one, band)
        self._rank()
        self._gather()

    def start(self, count: i64, adapters: list[str] | None = None) -> list[SglangSequence]:
        heads = [(band.in_queue(band.first), band, band, 0) for band in self._foremost(count, adapters)]
        heapify(heads)
        sequences: list[SglangSequence] = []
        while heads and len(sequences) < count:
            place, outermost, band, at = heappop(heads)
            sequences.append(request_at(place))
            while isinstance(band, Group):
                if at + 1 < band.firsts.size:
                    heappush(heads, (outermost.in_queue(band.firsts.at(at + 1)), outermost, band, at + 1))
                band, at = cast(Band, band.firsts.at(at)[-1]), 0
        return sequences + super().start(count - len(sequences), adapters)

    def place(self, sequence: SglangSequence) -> Place:
        band = self._band_of.get(sequence)
        return sequence.place if band is None else band.outermost().in_queue(band.first)

    def _first_place(self, newcomer: SglangSequence) -> Place:
        raise NotImplementedError

    def _first_tier(self, newcomer: SglangSequence) -> i64:
        """One that puts it behind all that came before."""
        raise NotImplementedError

    def _rank(self) -> None:
        """Give the bands, which have been matched, their new order."""
        raise NotImplementedError

    def _foremost(self, count: i64, adapters: list[str] | None) -> list[Band]:
        """Bands that have the first `count` requests among them."""
        return [band for band in self._bands if adapters is None or band.head().adapter in adapters]

    def _hear_of_growth(self) -> None:
        if self._awaiting:
            for text in self._grown:
                for run in text.lineage():
                    if run in self._awaiting:
                        for band in list(self._awaiting[run]):
                            self._set_apart(band)
        self._grown.clear()

    def _visits(self) -> list[SglangSequence]:
        """The members whose matches leave a trace, in the queue's order."""
        crowded = [band for band in self._bands if band.size > 1]
        places = [band.in_queue(band.first) for band in self._bands if band.size == 1 or not band.ends_with_node()]
        splits = self._splitting(places) if crowded else []
        places.extend([band.in_queue(band.last) for band in crowded])
        if splits:
            places = list({*places, *[cast(Group, band).last_before(place) for place in splits for band in crowded]})
        places.sort()
        return requests_at(places)

    def _splitting(self, places: list[Place]) -> list[Place]:
        """Half of a node keeps its window's recency from before a split, so the last use before that counts too."""
        cache = self._cache
        if not isinstance(cache, WindowCache):
            return []
        return [self.place(one) for one in requests_at(places) if cache.splits(one.runs, one.known() - one.lag)]

    def _match(self, member: SglangSequence, band: Band) -> None:
        member.match(self._cache, member.known())
        band.node, band.hit = member.node, member.node.end + member.host_hit
        band.reach = self._cache.reached(member.node)

    def _gather(self) -> None:
        """Those with nothing left to prefill stay apart, as they tie with those that have one token left."""
        alike: dict[tuple[str, int, Run | None, int, bool], list[Band]] = {}
        for band in self._bands:
            head, reach = band.head(), band.reach
            text = head.runs[-1].at(reach - 1) if reach else None
            alike.setdefault((head.adapter, int(band.tier), text, int(reach), band.first[0] == reach), []).append(band)
        self._bands = {self._merged(bands): None for bands in alike.values()}

    def _merged(self, bands: list[Band]) -> Band:
        if len(bands) == 1 and self._stays_alone(bands[0]):
            return bands[0]
        reach = bands[0].reach
        group = Group(reach, bands[0].node)
        for band in bands:
            if isinstance(band, Group) and band.depth == reach and band.size > group.size:
                group = band
        group.stand_like(bands[0])
        for band in bands:
            if band is not group:
                if band.depth > reach:
                    run = band.awaits = band.head().runs[-1].at(reach + self._cache.page_size - 1)
                    self._awaiting.setdefault(run, {})[band] = None
                self._nest(band, group)
        return group

    def _stays_alone(self, band: Band) -> bool:
        return True

    def _nest(self, band: Band, group: Group) -> None:
        group.add(band)

    def _set_apart(self, band: Band) -> None:
        if band.outer is not None and band.size:
            band.stand_like(band.outermost())
            self._detach(band)
            self._bands[band] = None

    def _detach(self, band: Band) -> None:
        """Groups that this leaves empty go too."""
        outer = band.outer
        self._forget(band)
        if outer is not None:
            outer.remove(band)
        while outer is not None and outer.size == 0:
            self._forget(outer)
            outer = outer.outer

    def _forget(self, band: Band) -> None:
        if band.outer is None:
            del self._bands[band]
        elif band.awaits is not None:
            others = self._awaiting[band.awaits]
            del others[band]
            if not others:
                del self._awaiting[band.awaits]
            band.awaits = None
