"""A storage tier: pages of KV under the name of their whole prefix, of which the least recently used go first."""

from collections import OrderedDict
from heapq import heappop, heappush

from mypy_extensions import i64

from dryserve.workload.request import Run


class _Extent:
    """Neighbouring pages whose last tokens lie in one run."""

    def __init__(self, run: Run, start: i64, end: i64) -> None:
        self.run = run
        self.start = start
        self.end = end


class Storage:
    """A page can be there without those before it. A capacity of 0 is no limit."""

    def __init__(self, tokens: i64, page_size: i64) -> None:
        self.used: i64 = 0
        self._capacity = tokens
        self._page_size = page_size
        self._extents: dict[Run, list[_Extent]] = {}
        self._by_age: OrderedDict[_Extent, None] = OrderedDict()
        self._arriving: list[tuple[int, int, Run, int, int]] = []
        self._writes = 0

    def write(self, text: Run, start: i64, end: i64, now: int, due: int) -> None:
        self._settle(now)
        self._writes += 1
        heappush(self._arriving, (due, self._writes, text, int(start), int(end)))

    def find(self, text: Run, start: i64, end: i64, now: int, uses: bool) -> i64:
        """How many tokens from `start` on are there without a gap."""
        self._settle(now)
        found: list[_Extent] = []
        at = start
        for piece in self._pieces(text, start, end):
            extents = self._extents.get(piece.run)
            if extents is None:
                break
            index = _first_past(extents, at)
            while at < piece.end and index < len(extents) and extents[index].start <= at:
                found.append(extents[index])
                at = min(extents[index].end, piece.end)
                index += 1
            if at < piece.end:
                break
        while uses and self._capacity and found:
            self._by_age.move_to_end(found.pop())
        return at - start

    def _pieces(self, run: Run, start: i64, end: i64) -> list[_Extent]:
        pieces = []
        while end > start:
            run = run.at(end - 1)
            first = max(start, run.start - run.start % self._page_size)
            pieces.append(_Extent(run, first, end))
            end = first
        pieces.reverse()
        return pieces

    def _settle(self, now: int) -> None:
        while self._arriving and self._arriving[0][0] <= now:
            _, _, text, start, end = heappop(self._arriving)
            for piece in self._pieces(text, start, end):
                self._add(piece)
            while 0 < self._capacity < self.used:
                self._trim(next(iter(self._by_age)))

    def _add(self, piece: _Extent) -> None:
        """Fill the gaps between the extents that are there."""
        extents = self._extents.get(piece.run)
        if extents is None:
            extents = self._extents[piece.run] = []
        at = piece.start
        index = _first_past(extents, at)
        while at < piece.end:
            until = min(extents[index].start, piece.end) if index < len(extents) else piece.end
            if until <= at:
                at = extents[index].end
                index += 1
                continue
            self.used += until - at
            if self._capacity == 0 and index and extents[index - 1].end == at:
                extents[index - 1].end = until  # without a limit, their ages do not matter
            else:
                extents.insert(index, _Extent(piece.run, at, until))
                if self._capacity:
                    self._by_age[extents[index]] = None
                index += 1
            at = until

    def _trim(self, oldest: _Extent) -> None:
        tokens = min(oldest.end - oldest.start, self.used - self._capacity)
        self.used -= tokens
        oldest.end -= tokens
        if oldest.end == oldest.start:
            del self._by_age[oldest]
            extents = self._extents[oldest.run]
            extents.remove(oldest)
            if not extents:
                del self._extents[oldest.run]


def _first_past(extents: list[_Extent], token: i64) -> i64:
    low: i64 = 0
    high: i64 = len(extents)
    while low < high:
        middle = (low + high) >> 1
        if extents[middle].end <= token:
            low = middle + 1
        else:
            high = middle
    return low
