"""Uses of a radix cache's nodes that every sort of the queue repeats, and that only an eviction has to know of."""

from bisect import bisect_left
from typing import Any

from mypy_extensions import i64

from dryserve.cache.leaves import Node

Turn = tuple[Any, ...]  # orders the matches of one sort


class LateUses:
    """The matches that a sort does make leave gaps in the cache's clock, into which the others fit afterwards."""

    def __init__(self) -> None:
        self.turns: dict[Node, Turn] = {}  # of the last match to end at each node, among those not made
        self.until: i64 = 0  # the end of the last gap
        self._matches: list[Turn] = []
        self._gaps: list[int] = []  # where they begin: before each match, and after the last

    def begin_sort(self) -> None:
        self._matches.clear()
        self._gaps.clear()

    def gap(self, clock: i64, before: Turn | None) -> i64:
        """Before a match, or at the sort's end. Returns the clock after the gap."""
        if before is not None:
            self._matches.append(before)
        self._gaps.append(clock)
        self.until = clock + len(self.turns)
        return self.until

    def take(self) -> list[tuple[Node, int]]:
        """The times of the uses in the last sort."""
        turns, self.turns = self.turns, {}
        nodes = enumerate(sorted(turns, key=turns.__getitem__), 1)
        return [(node, self._gaps[bisect_left(self._matches, turns[node])] + at) for at, node in nodes]
