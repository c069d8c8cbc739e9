"""A router's memory of which prompts it sent where. It hears nothing of what replicas keep."""

from mypy_extensions import i64

from dryserve.cluster.routers.ranking import Matches, only
from dryserve.workload.request import Run


class _Node:
    """Tokens `start` to `end`, all of one run. Whoever holds a node holds its parent too."""

    def __init__(self, parent: "_Node | None", run: Run, start: i64, end: i64) -> None:
        self.parent = parent
        self.run = run
        self.start = start
        self.end = end
        self.children: dict[Run, _Node] = {}
        self.holds: dict[int, _Hold] = {}  # by replica, the first to be sent it first
        self.holders = 0  # the same replicas as a set


class _Hold:
    """A link in a replica's ring of nodes, which runs from the least recently sent, always a leaf, to the most."""

    def __init__(self, node: _Node, sent_at: int) -> None:
        self.node = node
        self.sent_at = sent_at
        self.older: _Hold | None = None
        self.newer: _Hold | None = None

    def follow(self, older: "_Hold") -> None:
        newer = older.newer
        assert newer is not None
        self.older = older
        self.newer = newer
        older.newer = self
        newer.older = self

    def unlink(self) -> None:
        older, newer = self.older, self.newer
        assert older is not None and newer is not None
        older.newer = newer
        newer.older = older


class _Ring:
    def __init__(self, root: _Node) -> None:
        self.tokens: i64 = 0
        self.ends = _Hold(root, 0)
        self.ends.older = self.ends
        self.ends.newer = self.ends


class History:
    """A radix tree that all replicas share, each known by its number. A text is given as its lineage."""

    def __init__(self) -> None:
        self._root = _Node(None, Run(), 0, 0)
        self._rings: dict[int, _Ring] = {}

    def longest(self, runs: list[Run], tokens: i64) -> tuple[i64, int]:
        """How many of the first `tokens` were sent anywhere, and the first replica to get the last of those, or -1."""
        node, matched = self._find(runs, tokens)
        for number in node.holds:
            return matched, number
        return 0, -1

    def matches(self, runs: list[Run], tokens: i64, among: int) -> list[tuple[int, int]]:
        """A set of replicas by how many of the first `tokens` they were sent, as `Matches.levels` gives it."""
        node, matched = self._find(runs, tokens)
        found = Matches(among)
        while node.parent is not None:
            found.add(min(matched, node.end), node.holders)
            node = node.parent
        return found.levels()

    def record(self, runs: list[Run], tokens: i64, number: int, now: int) -> None:
        ring = self._rings.get(number)
        if ring is None:
            ring = _Ring(self._root)
            self._rings[number] = ring
        node = self._grow(runs, tokens, number, ring)
        while node.parent is not None:
            hold = node.holds.get(number)
            if hold is None:
                hold = _Hold(node, now)
                node.holds[number] = hold
                node.holders |= only(number)
                ring.tokens += node.end - node.start
            else:
                hold.sent_at = now
                hold.unlink()
            newest = ring.ends.older
            assert newest is not None
            hold.follow(newest)
            node = node.parent

    def trim(self, number: int, tokens: i64) -> None:
        """Forget all but the `tokens` that a replica was sent most recently."""
        ring = self._rings.get(number)
        while ring is not None and ring.tokens > tokens:
            oldest = ring.ends.newer
            assert oldest is not None
            keep = oldest.node.end - (ring.tokens - tokens)
            if keep > oldest.node.start:
                self._split(oldest.node, keep)
            self._drop(oldest, number, ring)

    def expire(self, number: int, sent_by: int) -> None:
        """Forget what a replica has not been sent since then."""
        ring = self._rings.get(number)
        while ring is not None and ring.tokens:
            oldest = ring.ends.newer
            assert oldest is not None
            if oldest.sent_at > sent_by:
                break
            self._drop(oldest, number, ring)

    def _find(self, runs: list[Run], tokens: i64) -> tuple[_Node, i64]:
        """The node in which the known part of a text ends, and where."""
        node = self._root
        for depth in range(len(runs)):
            stop = own_end(runs, depth, tokens)
            while node.end < stop:
                child = node.children.get(runs[depth])
                if child is None:
                    return node, node.end
                node = child
                if node.end > stop:
                    return node, stop
        return node, node.end

    def _grow(self, runs: list[Run], tokens: i64, number: int, ring: _Ring) -> _Node:
        """The node that ends with the text."""
        node, matched = self._find(runs, tokens)
        if matched < node.end:
            node = self._split(node, matched)
        for depth in range(node.run.depth, len(runs)):
            run, stop = runs[depth], own_end(runs, depth, tokens)
            if stop <= node.end:
                continue
            if run is node.run and not node.children and len(node.holds) == 1 and number in node.holds:
                ring.tokens += stop - node.end  # a conversation that stays on its replica stays one node
                node.end = stop
            else:
                child = _Node(node, run, node.end, stop)
                node.children[run] = child
                node = child
        return node

    def _split(self, lower: _Node, token: i64) -> _Node:
        parent = lower.parent
        assert parent is not None
        upper = _Node(parent, lower.run, lower.start, token)
        parent.children[lower.run] = upper
        upper.children[lower.run] = lower
        lower.parent = upper
        lower.start = token
        upper.holders = lower.holders
        for number, hold in lower.holds.items():
            copy = _Hold(upper, hold.sent_at)
            copy.follow(hold)
            upper.holds[number] = copy
        return upper

    def _drop(self, hold: _Hold, number: int, ring: _Ring) -> None:
        node = hold.node
        hold.unlink()
        ring.tokens -= node.end - node.start
        del node.holds[number]
        node.holders ^= only(number)
        if not node.holds:
            assert node.parent is not None
            del node.parent.children[node.run]


def own_end(runs: list[Run], depth: i64, tokens: i64) -> i64:
    """Where the first `tokens` of a text leave one of its runs."""
    return min(tokens, runs[depth + 1].start) if depth + 1 < len(runs) else tokens
