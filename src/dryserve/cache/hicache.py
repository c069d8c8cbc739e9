"""SGLang's radix cache with HiCache's host tier. Nodes that have left the GPU hang below those that have not."""

from collections import deque
from typing import Final

from mypy_extensions import i64

from dryserve.cache.eviction import Lru
from dryserve.cache.leaves import Leaves, Node
from dryserve.cache.links import Links
from dryserve.cache.radix import RadixCache, parent_of, shared_tokens
from dryserve.workload.request import Run

_SHORTEST_LOAD: Final = 10


class Copy:
    """Tokens from `start` to the end of a node, which may be split while they move."""

    def __init__(self, node: Node, start: i64, due: int = 0) -> None:
        self.node = node
        self.start = start
        self.due = due

    def nodes(self) -> list[Node]:
        """From the last to the first."""
        nodes = []
        node = self.node
        while node.end > self.start:
            nodes.append(node)
            node = parent_of(node)
        return nodes


class HostCache(RadixCache):
    def __init__(
        self, tokens: i64, page_size: i64, policy: Lru, host_tokens: i64, write_policy: str, links: Links
    ) -> None:
        super().__init__(tokens, page_size, policy)
        self.links = links
        self.host_free = host_tokens
        self.writes_back = write_policy == "write_back"
        self.reach = self.root  # where the last match ended, on the GPU or the host
        self.writes: deque[Copy] = deque()
        self.loads: deque[Copy] = deque()
        self.stores: deque[Copy] = deque()
        self.unsent: list[Copy] = []  # writes that go out together
        self._unloaded: list[Copy] = []
        self._hits_to_write: i64 = 1 if write_policy == "write_through" else 2
        self._host_leaves = Leaves()
        self._duplicates: dict[Node, None] = {}  # under write-back, nodes that are or were on both, oldest first
        self._stuck: list[Node] = []

    # Matching and inserting.

    def match(self, runs: list[Run], tokens: i64, held: Node | None = None) -> Node:
        on_gpu = node = super().match(runs, tokens, held)
        end = self.floor(tokens)
        while node.end < end and node.demoted is not None:
            child = node.demoted.get(self._key(node, runs))
            if child is None:
                break
            node = self._enter(child, runs, end)
        self.reach = node
        self.host_hit = node.end - on_gpu.end
        return on_gpu

    def peek_both(self, runs: list[Run], tokens: i64) -> tuple[i64, i64]:
        """Where a match would end on the GPU and on the host, without changing anything."""
        end = self.floor(tokens)
        node = self.root
        on_gpu: i64 = 0
        found: i64 = 0
        while found == node.end and found < end:
            child = self._any_child(node, runs)
            if child is None:
                break
            node = child
            found = self.floor(min(end, shared_tokens(runs, node)))
            if node.resident:
                on_gpu = found
        return on_gpu, found

    def insert(self, runs: list[Run], tokens: i64, held: Node, since: i64 = 0) -> Node:
        node = super().insert(runs, tokens, held, since)
        if not self.writes_back and not node.backed and node.end > since:
            self._write_through(node, since)
        return node

    def insert_fetched(self, anchor: Node, runs: list[Run], end: i64) -> i64:
        """Add tokens that came from storage, and have their room. Returns how many of them were not needed."""
        self._clock += 2
        self._touch(anchor, self._clock)
        node = anchor
        spare: i64 = 0
        while node.end < end:
            child = self._any_child(node, runs)
            if child is None:
                child = self._leaf(node, runs, end)
                child.resident, child.backed = False, True
                self.policy.fetched(child, node)
                self._adopt(node, child)
                self._offer(child)
                break
            node = self._enter(child, runs, end)
            if node.backed or self.writes_back:
                spare += node.end - node.start
            else:
                node.backed = True
        self.host_free += spare
        return spare

    def _any_child(self, node: Node, runs: list[Run]) -> Node | None:
        child = self._child(node, runs)
        return node.demoted.get(self._key(node, runs)) if child is None and node.demoted is not None else child

    def _enter(self, child: Node, runs: list[Run], end: i64) -> Node:
        shared = min(end, shared_tokens(runs, child))
        if shared < child.end:
            return self._split(child, self.floor(shared))
        self._touch(child, self._clock)
        return child

    def _grow(self, node: Node, runs: list[Run], end: i64) -> Node:
        """What only the host had has been computed again."""
        if self.reach is not node:
            for promoted in self._promote(Copy(self.reach, node.end)):
                self._note_duplicate(promoted)
        return super()._grow(self.reach, runs, end) if self.reach.end < end else self.reach

    def _split(self, lower: Node, token: i64) -> Node:
        upper = super()._split(lower, token)
        self._note_duplicate(upper)
        return upper

    def _adopt(self, parent: Node, child: Node) -> None:
        if child.resident:
            super()._adopt(parent, child)
            return
        if parent.demoted is None:
            parent.demoted = {}
            self._withdraw(parent)
        parent.demoted[child.key] = child

    def _touch(self, node: Node, time: i64) -> None:
        if node.resident:
            super()._touch(node, time)
            return
        node.used = time
        if node.slot >= 0:
            self._host_leaves.remove(node)
            self._offer(node)

    # Copies.

    def load_back(self, on_gpu: Node, reach: Node) -> bool:
        """Bring all of a match to the GPU, or none. Its part on the GPU is locked."""
        tokens = reach.end - on_gpu.end
        if tokens < _SHORTEST_LOAD:
            return False
        held = self.hold(reach)
        fits = self.make_room(tokens)
        if fits:
            load = Copy(reach, on_gpu.end)
            for node in self._promote(load):
                node.loading = True
            self.free -= tokens
            self.lock(reach)
            self._unloaded.append(load)
        self.release(held)
        return fits

    def start_loads(self) -> None:
        if self._unloaded:
            _send(self._unloaded, self.links.load(_tokens(self._unloaded)), self.loads)

    def start_writes(self) -> None:
        if self.unsent:
            _send(self.unsent, self.links.write(_tokens(self.unsent)), self.writes)

    def finish_copies(self) -> None:
        now = self.links.now
        while self.writes and self.writes[0].due <= now:
            write = self.writes.popleft()
            self.unlock(write.node)
            if self.links.storage is not None:
                for node in reversed(write.nodes()):
                    self._store(node)
        while self.loads and self.loads[0].due <= now:
            load = self.loads.popleft()
            self.unlock(load.node)
            for node in load.nodes():
                node.loading = False
                self._note_duplicate(node)

    def finish_stores(self, now: int, most: i64) -> None:
        while most and self.stores and self.stores[0].due <= now:
            self.release(self.stores.popleft())
            most -= 1

    def _write_through(self, node: Node, since: i64) -> None:
        """Write the nodes that enough requests have cached, with all before them, as far as there is room."""
        chain: list[Node] = []
        while not node.backed and node is not self.root:
            if node.end > since:
                node.hits += 1
            if chain or (node.end > since and node.hits >= self._hits_to_write):
                chain.append(node)
            node = parent_of(node)
        while chain and self._back_up(chain[-1]):
            node = chain.pop()
            self.lock(node)
            self.unsent.append(Copy(node, node.start))

    def _back_up(self, node: Node) -> bool:
        tokens = node.end - node.start
        if self.host_free < tokens:
            self.evict_host(tokens - self.host_free)
        if self.host_free >= tokens:
            self.host_free -= tokens
            node.backed = True
        return node.backed

    def _store(self, node: Node) -> None:
        store = self.hold(node)
        store.due = self.links.store(node.text, node.start, node.end)
        self.stores.append(store)

    def _promote(self, copy: Copy) -> list[Node]:
        """Put nodes on the GPU, for the caller to lock. Returns them from the first on."""
        nodes = copy.nodes()
        nodes.reverse()
        for node in nodes:
            self._withdraw(node)
            _unhook(node)
            node.resident = True
            self._adopt(parent_of(node), node)
            self.evictable += node.end - node.start
        return nodes

    # Eviction.

    def hold(self, node: Node) -> Copy:
        """Keep a node on the host until `release`."""
        if node is not self.root:
            node.holds += 1
            self._withdraw(node)
        return Copy(node, node.start)

    def release(self, held: Copy) -> None:
        node = held.node
        while node.end > held.start:
            node.holds -= 1
            self._offer(node)
            node = parent_of(node)

    def make_room(self, tokens: i64) -> bool:
        fits = super().make_room(tokens)
        while self._stuck:
            self._add_leaf(self._stuck.pop())
        return fits

    def evict_host(self, tokens: i64) -> None:
        wanted = self.host_free + tokens
        if self._duplicates:
            self._drop_duplicates(wanted, True)
            self._drop_duplicates(wanted, False)
        while self.host_free < wanted and self._host_leaves.heap:
            leaf = self._host_leaves.heap[0]
            self._forget(leaf)
            self._offer(parent_of(leaf))

    def _evict(self, leaf: Node) -> None:
        if self.writes_back and not leaf.backed and not self._write_back(leaf):
            self._leaves.remove(leaf)
            self._stuck.append(leaf)
            return
        super()._evict(leaf)
        if leaf.backed:
            leaf.resident = False
            self._adopt(parent_of(leaf), leaf)
            self._offer(leaf)

    def _write_back(self, leaf: Node) -> bool:
        """The scheduler waits for the copy. With no room for it, all below the leaf is lost too, unless it is held."""
        if self._back_up(leaf):
            self.links.now = self.links.write(leaf.end - leaf.start)
            self._note_duplicate(leaf)
            if self.links.storage is not None:
                self._store(leaf)
            return True
        subtree = [leaf]
        for node in subtree:
            if node.holds:
                return False
            if node.demoted is not None:
                subtree.extend(node.demoted.values())
        while len(subtree) > 1:
            self._forget(subtree.pop())
        return True

    def _note_duplicate(self, node: Node) -> None:
        if self.writes_back and node.resident and node.backed and not node.loading:
            self._duplicates[node] = None

    def _drop_duplicates(self, wanted: i64, spares_leaves: bool) -> None:
        """Under write-back the host first gives up what the GPU has too, and last what the GPU is about to evict."""
        swept = []
        for node in self._duplicates:
            if self.host_free >= wanted:
                break
            if node.resident:
                if node.loading or node.holds or (spares_leaves and node.slot >= 0):
                    continue
                node.backed = False
                self.host_free += node.end - node.start
            swept.append(node)
        for node in swept:
            del self._duplicates[node]

    def _forget(self, node: Node) -> None:
        self._withdraw(node)
        _unhook(node)
        self.host_free += node.end - node.start
        if self.writes_back:
            self._duplicates.pop(node, None)

    def _offer(self, node: Node) -> None:
        if not node.resident and node.demoted is None and node.holds == 0:
            node.rank = self.policy.rank(node)
            self._host_leaves.add(node)

    def _withdraw(self, node: Node) -> None:
        if not node.resident and node.slot >= 0:
            self._host_leaves.remove(node)


def _unhook(node: Node) -> None:
    parent = parent_of(node)
    assert parent.demoted is not None
    del parent.demoted[node.key]
    if not parent.demoted:
        parent.demoted = None


def _tokens(copies: list[Copy]) -> i64:
    tokens: i64 = 0
    for copy in copies:
        tokens += copy.node.end - copy.start
    return tokens


def _send(copies: list[Copy], due: int, moving: deque[Copy]) -> None:
    for copy in copies:
        copy.due = due
        moving.append(copy)
    copies.clear()
