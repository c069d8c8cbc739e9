"""Waiting requests that the cache matches alike, nested so that any number of them can move at once."""

from bisect import bisect_left

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.engines.sglang.line import Line, request_at
from dryserve.engines.sglang.queue import SORTED
from dryserve.engines.sglang.sequence import Place, SglangSequence
from dryserve.workload.request import Run


class Band:
    """One request, unless it is a `Group`. It is at (length, ticket); lengths are 0 unless the shortest go first."""

    def __init__(self, place: Place, depth: i64, node: Node) -> None:
        self.first = place
        self.last = place
        self.size: i64 = 1 if place else 0
        self.depth = depth  # how many keys of the cache its members have in common
        self.outer: Group | None = None
        self.awaits: Run | None = None  # it matches like `outer` until the cache gets more of this run
        # The rest holds for a band that is in no other, and for all in it.
        self.node = node  # where they matched at the last sort
        self.hit: i64 = 0  # tokens, those on the host included
        self.reach: i64 = 0  # see `RadixCache.reached`
        self.saved: i64 = 0  # the hit by which they were sorted, if the shortest go first
        self.tier: i64 = 0  # lower ones come first, and the members of equal ones mingle

    def head(self) -> SglangSequence:
        return request_at(self.first)

    def outermost(self) -> "Band":
        band = self
        while band.outer is not None:
            band = band.outer
        return band

    def stand_like(self, other: "Band") -> None:
        self.node, self.hit, self.reach = other.node, other.hit, other.reach
        self.saved, self.tier = other.saved, other.tier

    def ends_with_node(self) -> bool:
        """Whether its members are known to end where a node does, so that none can split one."""
        return False

    def in_queue(self, member: Place) -> Place:
        return SORTED, self.tier, max(member[0] - self.saved, 1), member[1], member[2]

    def move(self, place: Place) -> None:
        """Give a single request another ticket."""
        outer = self.outer
        if outer is not None:
            outer.remove(self)
        self.first = self.last = place
        if outer is not None:
            outer.add(self)


class Group(Band):
    def __init__(self, depth: i64, node: Node) -> None:
        super().__init__((), depth, node)
        self.firsts = Line()  # each inner band's first place, followed by that band
        self._lasts = Line()
        self._groups: dict[Group, None] = {}  # among the inner bands

    def add(self, band: Band) -> None:
        band.outer = self
        self._replace(band, (), (), band.first, band.last)
        self._grow(band.size)

    def remove(self, band: Band) -> None:
        band.outer = None
        self._replace(band, band.first, band.last, (), ())
        self._grow(-band.size)

    def ends_with_node(self) -> bool:
        node = self.node
        if node.end != self.depth:
            return False
        return node.parent is None or (node.parent.children is not None and node.parent.children.get(node.key) is node)

    def last_before(self, place: Place) -> Place:
        """In the queue. It is the first member's, if none comes before."""
        best = self.in_queue(self.first)
        groups = [self]
        for group in groups:
            lasts = group._lasts
            before = bisect_left(range(lasts.size), place, key=lambda at: self.in_queue(lasts.at(at)))
            if before:
                best = max(best, self.in_queue(lasts.at(before - 1)))
            groups.extend([one for one in group._groups if self.in_queue(one.first) < place <= self.in_queue(one.last)])
        return best

    def _grow(self, requests: i64) -> None:
        group: Group | None = self
        while group is not None:
            group.size += requests
            first = group.firsts.at(0)[:-1] if group.size else ()
            last = group._lasts.last()[:-1] if group.size else ()
            if group.outer is not None:
                group.outer._replace(group, group.first, group.last, first, last)
            group.first, group.last = first, last
            group = group.outer

    def _replace(self, band: Band, old_first: Place, old_last: Place, first: Place, last: Place) -> None:
        _relist(self.firsts, band, old_first, first)
        _relist(self._lasts, band, old_last, last)
        if isinstance(band, Group):
            if first:
                self._groups[band] = None
            else:
                del self._groups[band]


def _relist(line: Line, band: Band, old: Place, new: Place) -> None:
    if old != new:
        if old:
            line.remove((old[0], old[1], old[2], band))
        if new:
            line.add((new[0], new[1], new[2], band))
