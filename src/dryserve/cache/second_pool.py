"""A radix cache whose nodes may also keep something in a second pool: a sliding window's keys, or a state."""

from typing import cast

from mypy_extensions import i64

from dryserve.cache.eviction import Lru
from dryserve.cache.leaves import Node
from dryserve.cache.radix import RadixCache, parent_of
from dryserve.workload.request import Run


class HybridNode(Node):
    def __init__(self, parent: Node | None, key: Run, text: Run, start: i64, end: i64, born: i64) -> None:
        super().__init__(parent, key, text, start, end, born)
        self.kept: i64 = 0  # what it has in the second pool; with nothing it is a tombstone
        self.pins: i64 = 0  # requests that need that
        self.older: HybridNode | None = None  # among those that keep something
        self.newer: HybridNode | None = None

    def new_child(self, key: Run, text: Run, end: i64, born: i64) -> Node:
        return HybridNode(self, key, text, self.end, end, born)


class SecondPoolCache(RadixCache):
    """The second pool has an order of use of its own, and gives up inner nodes too."""

    def __init__(self, tokens: i64, page_size: i64, policy: Lru, second: i64) -> None:
        super().__init__(tokens, page_size, policy)
        self.second_size = second
        self.second_free = second
        self.second_evictable: i64 = 0
        self.reach: i64 = 0  # how far the keys of full attention went in the last match
        self.root = HybridNode(None, self.root.key, self.root.text, 0, 0, 0)
        self.root.locks = 1
        self.oldest: HybridNode | None = None
        self.newest: HybridNode | None = None

    def match(self, runs: list[Run], tokens: i64, held: Node | None = None) -> Node:
        """The last node on the way from which a request can go on."""
        last = self._descend(self._set_out(tokens, None), runs, tokens)
        self.reach = last.end
        best = self._usable(last)
        self._use(best)
        self._touch_path(best, self.root)
        return best

    def reached(self, matched: Node) -> i64:
        return self.reach

    def second_room(self) -> i64:
        return self.second_free + self.second_evictable

    def make_second_room(self, amount: i64) -> bool:
        node = self.oldest
        while self.second_free < amount:
            while node is not None and node.pins:
                node = node.newer
            if node is None:
                return False
            victim, node = node, node.newer
            if victim.slot >= 0:
                self._evict(victim)
            else:
                self._give_up(victim)
        return True

    def pin(self, node: HybridNode) -> None:
        if node.pins == 0:
            self.second_evictable -= node.kept
        node.pins += 1

    def unpin(self, node: HybridNode) -> None:
        node.pins -= 1
        if node.pins == 0:
            self.second_evictable += node.kept

    def _usable(self, last: HybridNode) -> HybridNode:
        raise NotImplementedError

    def _use(self, node: HybridNode) -> None:
        """Count as used what a request needs to go on from this node."""
        raise NotImplementedError

    def _overlap(self, runs: list[Run], end: i64, held: Node) -> HybridNode:
        """An insertion's way through what the tree has. Its own keys for that are freed."""
        start = self._set_out(end, held)
        node = self._descend(start, runs, end)
        self._touch_path(node, start)
        self.free += node.end - held.end
        return node

    def _descend(self, start: Node, runs: list[Run], tokens: i64) -> HybridNode:
        """As far as the tree has the text, where it splits a node if need be."""
        node, cached = self._walk(start, runs, tokens, False)
        return cast(HybridNode, self._split(node, cached) if cached < node.end else node)

    def _touch_path(self, node: Node, start: Node) -> None:
        while node is not start:
            self._touch(node, self._clock)
            node = parent_of(node)

    def _evict(self, leaf: Node) -> None:
        node = cast(HybridNode, leaf)
        if node.kept:
            self._give_up(node)
        super()._evict(leaf)

    def _keep(self, node: HybridNode, amount: i64) -> None:
        """A request hands that much over to the tree."""
        node.kept = amount
        if node.pins == 0:
            self.second_evictable += amount
        self._link(node, None)

    def _give_up(self, node: HybridNode) -> None:
        self.second_free += node.kept
        self.second_evictable -= node.kept
        node.kept = 0
        self._unlink(node)

    def _link(self, node: HybridNode, newer: HybridNode | None) -> None:
        older = self.newest if newer is None else newer.older
        self._join(older, node)
        self._join(node, newer)

    def _unlink(self, node: HybridNode) -> None:
        self._join(node.older, node.newer)
        node.older = node.newer = None

    def _join(self, older: HybridNode | None, newer: HybridNode | None) -> None:
        if older is None:
            self.oldest = newer
        else:
            older.newer = newer
        if newer is None:
            self.newest = older
        else:
            newer.older = older


def above(node: Node) -> HybridNode:
    return cast(HybridNode, node.parent)
