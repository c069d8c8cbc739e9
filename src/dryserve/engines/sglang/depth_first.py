"""`--schedule-policy dfs-weight`: the queue is in the order of a walk through the cache's tree."""

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.radix import RadixCache
from dryserve.engines.sglang.bands import FEW, Band, BandedQueue
from dryserve.engines.sglang.line import request_at
from dryserve.engines.sglang.sequence import Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings


class DepthFirstQueue(BandedQueue):
    """Those at one node keep the order that they had, which tickets stand for within a tier."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._tickets: i64 = 0

    def _first_place(self, newcomer: SglangSequence) -> Place:
        self._tickets += 1
        return 0, self._tickets, newcomer

    def _rank(self, visits: list[SglangSequence], reaches: dict[SglangSequence, int]) -> None:
        for one, reach in reaches.items():
            self._branch_at(one, self._uncached_run(one, reach))
        counts: dict[Node, int] = {}
        tiers: dict[Node, dict[int, list[Band]]] = {}
        for band in self._bands:
            counts[band.node] = counts.get(band.node, 0) + band.members.size
            tiers.setdefault(band.node, {}).setdefault(band.tier, []).append(band)
        tier: i64 = -len(self._bands)  # newcomers have 0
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
        if max([band.members.last()[1] for band in earlier]) < min([band.members.at(0)[1] for band in later]):
            return True
        for bands, sign in ((later, 1), (earlier, -1)):
            if sum([int(band.members.size) for band in bands]) <= FEW:
                for member in sorted([one for band in bands for one in band.members.first(FEW)], reverse=sign < 0):
                    self._tickets += 1
                    sequence = request_at(member)
                    self._join(sequence, self._leave(sequence), (0, sign * self._tickets, sequence))
                return True
        return False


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
