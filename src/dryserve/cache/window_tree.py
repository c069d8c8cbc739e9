"""SGLang's radix cache for a model with sliding windows. The second pool holds the keys of those layers, in tokens."""

from typing import cast

from mypy_extensions import i64

from dryserve.cache.eviction import Lru
from dryserve.cache.leaves import Node
from dryserve.cache.second_pool import HybridNode, SecondPoolCache, above
from dryserve.workload.request import Run


class WindowCache(SecondPoolCache):
    def __init__(self, tokens: i64, page_size: i64, policy: Lru, window_tokens: i64, window: i64) -> None:
        super().__init__(tokens, page_size, policy, window_tokens)
        self.window = window

    def splits(self, runs: list[Run], tokens: i64) -> bool:
        """Whether a match would split a node."""
        node, cached = self._walk(self.root, runs, tokens, False)
        return cached < node.end

    def pin_window(self, last: Node) -> i64:
        """Whole nodes, back to the returned token."""
        node = cast(HybridNode, last)
        while node.end > max(last.end - self.window, 0):
            self.pin(node)
            node = above(node)
        return node.end

    def unpin_window(self, last: Node, start: i64) -> None:
        node = cast(HybridNode, last)
        while node.end > start:
            self.unpin(node)
            node = above(node)

    def insert_window(self, runs: list[Run], tokens: i64, held: Node, dropped: i64, since: i64) -> Node:
        """As `insert`, for a request that has dropped its window's keys before token `dropped`."""
        end = self.floor(tokens)
        node = self._overlap(runs, end, held)
        self._revive(node, max(held.end, dropped), since)
        if node.end < end:
            node = cast(HybridNode, self._grow(node, runs, end))
            if dropped < end:
                self._fill(node, dropped, since)
        self._use(node)
        self.lock(node)
        self.unlock(held)
        return node

    def _revive(self, last: HybridNode, start: i64, since: i64) -> None:
        """From `start` on, tombstones take the request's keys. Where the tree has its own, those are freed."""
        tombstones: list[HybridNode] = []
        node = last
        while node.end > start:
            if node.kept:
                self.second_free += node.end - max(node.start, start)
            else:
                tombstones.append(node)
            node = above(node)
        while tombstones:
            node = tombstones.pop()
            if node.start < start:
                self._carve(node, start, since)
            self._keep(node, node.end - node.start)

    def _fill(self, leaf: HybridNode, start: i64, since: i64) -> None:
        """The last window becomes a node of its own, so that a request pins no more."""
        if leaf.start < start:
            self._carve(leaf, start, since)
        tail = leaf.end - self.ceil(self.window)
        if leaf.start < tail:
            upper = self._carve(leaf, tail, since)
            self._keep(upper, upper.end - upper.start)
        self._keep(leaf, leaf.end - leaf.start)

    def _carve(self, node: HybridNode, token: i64, since: i64) -> HybridNode:
        upper = self._split(node, token)
        self._touch(node, self._clock)
        if token > since:
            self.policy.overlooked(upper)
        return cast(HybridNode, upper)

    def _split(self, lower: Node, token: i64) -> Node:
        half = cast(HybridNode, lower)
        upper = cast(HybridNode, super()._split(lower, token))
        upper.pins = half.pins
        if half.kept:
            upper.kept = upper.end - upper.start
            half.kept -= upper.kept
            self._link(upper, half)
        return upper

    def _usable(self, last: HybridNode) -> HybridNode:
        """It needs a whole window without a tombstone before it, or all there is."""
        best = node = last
        while node.end > max(best.end - self.window, 0):
            if not node.kept:
                best = above(node)
            node = above(node)
        return best

    def _use(self, node: HybridNode) -> None:
        start = max(node.end - self.window - self.page_size, 0)
        newer: HybridNode | None = None
        while node.end > start:
            if node.kept:
                self._unlink(node)
                self._link(node, newer)
                newer = node
            node = above(node)
