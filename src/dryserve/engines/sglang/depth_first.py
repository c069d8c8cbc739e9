"""`--schedule-policy dfs-weight`: the queue is in the order of a walk through the cache's tree."""

from typing import Final, cast

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.radix import RadixCache
from dryserve.engines.sglang.band import Band, Group
from dryserve.engines.sglang.bands import BandedQueue
from dryserve.engines.sglang.sequence import Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings

_FEW: Final = 64  # so many requests are worth a new ticket each, to keep the bands few


class DepthFirstQueue(BandedQueue):
    """Those at one node keep the order that they had, which tickets stand for within a tier."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._tickets: i64 = 0

    def _first_place(self, newcomer: SglangSequence) -> Place:
        self._tickets += 1
        return 0, self._tickets, newcomer

    def _first_tier(self, newcomer: SglangSequence) -> i64:
        return 0

    def _rank(self) -> None:
        counts: dict[Node, int] = {}
        tiers: dict[Node, dict[int, list[Band]]] = {}
        for band in self._bands:
            counts[band.node] = counts.get(band.node, 0) + band.size
            tiers.setdefault(band.node, {}).setdefault(band.tier, []).append(band)
        tier: i64 = -len(self._bands)
        for node in depth_first(counts, self._cache.root):
            earlier: list[Band] = []
            for _, bands in sorted(tiers.get(node, {}).items()):
                if earlier and self._line_up(earlier, bands):
                    earlier.extend(bands)
                else:
                    earlier = bands
                    tier += 1
                for band in bands:
                    band.tier = tier - 1

    def _line_up(self, earlier: list[Band], later: list[Band]) -> bool:
        """Whether tickets can tell the order of two tiers, which then become one. That keeps the bands few."""
        if max([band.last[1] for band in earlier]) < min([band.first[1] for band in later]):
            return True
        for bands, sign in ((later, 1), (earlier, -1)):
            if sum([int(band.size) for band in bands]) <= _FEW:
                for member in sorted(_members(bands), key=_ticket, reverse=sign < 0):
                    self._tickets += 1
                    member.move((0, sign * self._tickets, member.head()))
                return True
        return False


def _members(bands: list[Band]) -> list[Band]:
    nested = bands.copy()
    for band in nested:
        if isinstance(band, Group):
            nested.extend([cast(Band, place[-1]) for place in band.firsts.first(band.firsts.size)])
    return [band for band in nested if not isinstance(band, Group)]


def _ticket(member: Band) -> int:
    return cast(int, member.first[1])


def depth_first(counts: dict[Node, int], root: Node) -> list[Node]:
    """Subtrees with more requests come first, and a node after its children."""
    weights: dict[Node, int] = {}
    children: dict[Node, list[Node]] = {}
    for node, count in counts.items():
        while node.parent is not None:
            if node not in weights:
                children.setdefault(node.parent, []).append(node)
            weights[node] = weights.get(node, 0) + count
            node = node.parent
    backwards: list[Node] = []
    stack = [root]
    while stack:
        node = stack.pop()
        backwards.append(node)
        stack.extend(sorted(children.get(node, []), key=lambda child: (-weights[child], child.born)))
    backwards.reverse()
    return backwards
