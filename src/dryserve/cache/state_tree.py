"""SGLang's radix cache for Mamba and linear attention. A node may keep, in one slot, the state at its end."""

from typing import cast

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.second_pool import HybridNode, SecondPoolCache, above
from dryserve.workload.request import Run


class StateCache(SecondPoolCache):
    def insert_state(self, runs: list[Run], tokens: i64, held: Node) -> HybridNode:
        """As `insert`, with a slot that the request gives away. It is freed if the tree has that state."""
        end = self.floor(tokens)
        node = self._overlap(runs, end, held)
        if node.end < end:
            node = cast(HybridNode, self._grow(node, runs, end))
        if node.kept or end == 0:
            self.second_free += 1
            self._use(node)
        else:
            self._keep(node, 1)
        self.lock(node)
        self.unlock(held)
        return node

    def _usable(self, last: HybridNode) -> HybridNode:
        while last.end and not last.kept:
            last = above(last)
        return last

    def _use(self, node: HybridNode) -> None:
        if node.kept:
            self._unlink(node)
            self._link(node, None)
