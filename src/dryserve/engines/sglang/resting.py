"""shortest-prefill-first without a second pool, where a pass costs nothing for bands that have not changed."""

from typing import cast

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.radix import RadixCache
from dryserve.engines.sequence import Sequence
from dryserve.engines.sglang.band import Band
from dryserve.engines.sglang.line import Line
from dryserve.engines.sglang.sequence import IN_BATCH_PREFIX, Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.sglang.shortest_first import ShortestFirstQueue


class RestingQueue(ShortestFirstQueue):
    """The groups at a node rest until a member comes or goes. The cache makes up for their matches before it evicts."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._resting: dict[Node, list[Band]] = {}
        self._woken: dict[Node, list[Band]] = {}  # since the last sort began
        self._heads: dict[str, Line] = {}  # of those that rest, by adapter

    def sort(self, running: list[Sequence]) -> None:
        cache, late = self._cache, self._cache.late
        for node, groups in self._woken.items():
            if all(group.size == 0 for group in groups) and not _used_since(node, late.until):
                cache.catch_up()  # no later use takes the place of the one that it owes
        if not late.turns:
            for node in list(self._resting):
                self._wake(node)
        self._hear_of_growth()
        while self._woken:
            late.turns.pop(self._woken.popitem()[0], None)
        for band in list(self._bands):
            if band.reach > IN_BATCH_PREFIX and band.ends_with_node():
                self._rest(band)
        late.begin_sort()
        super().sort(running)
        cache.leave_gap(None)

    def _foremost(self, count: i64, adapters: list[str] | None) -> list[Band]:
        bands = super()._foremost(count, adapters)
        for adapter in list(self._heads) if adapters is None else adapters:
            if adapter in self._heads:
                bands.extend([cast(Band, head[-1]) for head in self._heads[adapter].first(count)])
        return bands

    def _match(self, member: SglangSequence, band: Band) -> None:
        self._cache.leave_gap(self.place(member))
        super()._match(member, band)

    def _gather(self) -> None:
        for band in list(self._bands):
            self._wake(band.node)
        super()._gather()

    def _stays_alone(self, band: Band) -> bool:
        """Only a group can rest, as those in it await the cache's growth."""
        return band.reach <= IN_BATCH_PREFIX or band.node.end < band.reach

    def _detach(self, band: Band) -> None:
        self._wake(band.outermost().node)
        super()._detach(band)

    def _rest(self, group: Band) -> None:
        del self._bands[group]
        self._resting.setdefault(group.node, []).append(group)
        adapter, turns = group.head().adapter, self._cache.late.turns
        if adapter not in self._heads:
            self._heads[adapter] = Line()
        self._heads[adapter].add(_head_of(group))
        turns[group.node] = max(turns.get(group.node, ()), group.in_queue(group.last))

    def _wake(self, node: Node) -> None:
        groups = self._resting.pop(node, None)
        if groups is not None:
            self._woken[node] = groups
            for group in groups:
                self._bands[group] = None
                self._heads[group.head().adapter].remove(_head_of(group))


def _used_since(node: Node, time: i64) -> bool:
    """With all the nodes before it."""
    while node.parent is not None and node.used > time:
        node = node.parent
    return node.parent is None


def _head_of(band: Band) -> Place:
    return (*band.in_queue(band.first), band)
