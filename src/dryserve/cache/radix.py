"""SGLang's KV pool and radix cache, in tokens. Whole nodes are evicted, so their boundaries are SGLang's own."""

from mypy_extensions import i64

from dryserve.cache.eviction import Lru
from dryserve.cache.late_uses import LateUses, Turn
from dryserve.cache.leaves import Leaves, Node
from dryserve.workload.request import Run


class RadixCache:
    """A text is given as its lineage. Recency is a count of operations, as only the order of leaves matters."""

    def __init__(self, tokens: i64, page_size: i64, policy: Lru) -> None:
        self.policy = policy
        self.page_size = page_size
        self.free = tokens
        self.evictable: i64 = 0
        self.host_hit: i64 = 0  # what a host tier adds to the last match
        self.grown: list[Run] | None = None  # the texts of new leaves, for a queue that reads and clears them
        self.late = LateUses()
        nothing = Run()
        self.root = Node(None, nothing, nothing, 0, 0, 0)
        self.root.locks = 1
        self._leaves = Leaves()
        self._clock: i64 = 0

    def floor(self, tokens: i64) -> i64:
        return tokens if self.page_size == 1 else tokens - tokens % self.page_size

    def ceil(self, tokens: i64) -> i64:
        return self.floor(tokens + self.page_size - 1)

    def match(self, runs: list[Run], tokens: i64, held: Node | None = None) -> Node:
        """The node at which the cached part of the first `tokens` ends. Matching splits nodes and counts as use.

        A locked node of the text, `held`, saves the walk up to there.
        """
        node, shared = self._walk(self._set_out(tokens, held), runs, tokens, True)
        return self._split(node, shared) if shared < node.end else node

    def reached(self, matched: Node) -> i64:
        """How much of the text the last match found in the tree, whether or not a request can go on from there."""
        return matched.end + self.host_hit

    def peek(self, runs: list[Run], tokens: i64) -> i64:
        """How much `match` would find, without changing anything."""
        return self._walk(self.root, runs, tokens, False)[1]

    def insert(self, runs: list[Run], tokens: i64, held: Node, since: i64 = 0) -> Node:
        """Cache the first `tokens` of a request that has locked `held` and owns the rest. It gets the new lock.

        It had cached those up to `since` before.
        """
        end = self.floor(tokens)
        node = self.match(runs, end, held)
        self.free += node.end - held.end  # others have cached these meanwhile
        if node.end < end:
            node = self._grow(node, runs, end)
        self.lock(node)
        self.unlock(held)
        return node

    def lock(self, node: Node) -> None:
        node.locks += 1
        while node.locks == 1:
            self.evictable -= node.end - node.start
            if node.slot >= 0:
                self._leaves.remove(node)
            node = parent_of(node)
            node.locks += 1

    def unlock(self, node: Node) -> None:
        node.locks -= 1
        while node.locks == 0:
            self.evictable += node.end - node.start
            passed = node.passed
            node.used = max(node.used, passed)
            if node.children is None:
                self._add_leaf(node)
            node = parent_of(node)
            node.passed = max(node.passed, passed)
            node.locks -= 1

    def make_room(self, tokens: i64) -> bool:
        """Evict until that many tokens are free, or nothing is left to evict."""
        while self.free < tokens:
            if not self._leaves.heap:
                return False
            leaf = self._leaves.heap[0]
            if self.late.turns and leaf in self.late.turns:
                self.catch_up()
            else:
                self._evict(leaf)
        return True

    def leave_gap(self, before: Turn | None) -> None:
        self._clock = self.late.gap(self._clock, before)

    def catch_up(self) -> None:
        """Count the late uses."""
        for node, time in self.late.take():
            while node.parent is not None:
                if node.used < time:
                    self._touch(node, time)
                node = node.parent

    def _set_out(self, tokens: i64, held: Node | None) -> Node:
        """Where a walk that counts as use begins."""
        self._clock += 2  # the tick between is for the half that a split leaves off the path
        if held is None or held.end > tokens:
            return self.root
        held.passed = self._clock
        return held

    def _walk(self, node: Node, runs: list[Run], tokens: i64, uses: bool) -> tuple[Node, i64]:
        """The last node that the text enters, and the tokens that are cached. It `uses` those that it has whole."""
        end = self.floor(tokens)
        while node.end < end:
            child = self._child(node, runs)
            if child is None:
                break
            shared = min(end, shared_tokens(runs, child))
            if shared < child.end:
                return child, self.floor(shared)
            node = child
            if uses:
                self._touch(node, self._clock)
        return node, node.end

    def _child(self, node: Node, runs: list[Run]) -> Node | None:
        """The one that has the text's next page."""
        return None if node.children is None else node.children.get(self._key(node, runs))

    def _key(self, node: Node, runs: list[Run]) -> Run:
        return runs[_depth_at(runs, node.text.depth, node.end + self.page_size - 1)]

    def _leaf(self, parent: Node, runs: list[Run], end: i64) -> Node:
        key = self._key(parent, runs)
        text = runs[_depth_at(runs, key.depth, end - 1)]
        if self.grown is not None:
            self.grown.append(text)
        return parent.new_child(key, text, end, self._clock)

    def _grow(self, node: Node, runs: list[Run], end: i64) -> Node:
        leaf = self._leaf(node, runs, end)
        self._adopt(node, leaf)
        self.evictable += end - node.end
        return leaf

    def _evict(self, leaf: Node) -> None:
        self._leaves.remove(leaf)
        self.free += leaf.end - leaf.start
        self.evictable -= leaf.end - leaf.start
        parent = parent_of(leaf)
        siblings = parent.children
        assert siblings is not None
        if len(siblings) > 1:
            del siblings[leaf.key]
            return
        parent.children = None
        if parent.locks == 0:
            self._add_leaf(parent)

    def _adopt(self, parent: Node, child: Node) -> None:
        if parent.children is None:
            parent.children = {}
            if parent.slot >= 0:
                self._leaves.remove(parent)
        parent.children[child.key] = child

    def _split(self, lower: Node, token: i64) -> Node:
        parent = parent_of(lower)
        upper = lower.upper_half(token)
        upper.used = self._clock
        self._adopt(parent, upper)
        lower.parent = upper
        lower.key = lower.text.at(token + self.page_size - 1)
        lower.start = token
        self._adopt(upper, lower)
        self._touch(lower, self._clock - 1)
        return upper

    def _touch(self, node: Node, time: i64) -> None:
        node.used = time
        if node.slot >= 0:
            self._leaves.remove(node)
            self._add_leaf(node)

    def _add_leaf(self, node: Node) -> None:
        node.rank = self.policy.rank(node)
        self._leaves.add(node)


def parent_of(node: Node) -> Node:
    parent = node.parent
    assert parent is not None
    return parent


def _depth_at(runs: list[Run], depth: i64, token: i64) -> i64:
    """The depth of the run that holds a token, searching on from `depth`."""
    while depth + 1 < len(runs) and runs[depth + 1].start <= token:
        depth += 1
    return depth


def shared_tokens(runs: list[Run], node: Node) -> i64:
    """Up to which token a text agrees with a node whose first page it has."""
    end = node.end
    run = node.text
    while run.depth >= len(runs) or runs[run.depth] is not run:
        end = run.start
        assert run.parent is not None
        run = run.parent
    return min(end, runs[run.depth + 1].start) if run.depth + 1 < len(runs) else end
