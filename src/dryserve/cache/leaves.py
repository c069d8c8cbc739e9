"""The nodes of a radix tree, and the order in which its leaves are evicted."""

from mypy_extensions import i64

from dryserve.workload.request import Run


class Node:
    """Tokens `start` to `end` of `text`, which is the run that holds the last of them."""

    # Only a host tier changes these.
    resident: bool = True  # on the GPU
    backed: bool = False  # on the host
    loading: bool = False
    holds: i64 = 0  # keep it on the host
    hits: i64 = 0  # requests that have cached it
    demoted: "dict[Run, Node] | None" = None  # the children that are only on the host

    def __init__(self, parent: "Node | None", key: Run, text: Run, start: i64, end: i64, born: i64) -> None:
        self.parent = parent
        self.key = key  # the run at the end of the first page, which tells siblings apart
        self.text = text
        self.start = start
        self.end = end
        self.born = born  # orders siblings
        self.used = born
        self.passed: i64 = 0  # when a walk last began here, which its path hears of as that is unlocked
        self.worth: i64 = 0  # what the eviction policy keeps
        self.rated = False  # whether it has set that
        self.rank: i64 = 0  # and makes of it, for a leaf
        self.children: dict[Run, Node] | None = None  # None for a leaf
        self.locks: i64 = 0  # requests that end here, and locked children
        self.slot: i64 = -1  # in the heap of leaves

    def new_child(self, key: Run, text: Run, end: i64, born: i64) -> "Node":
        return Node(self, key, text, self.end, end, born)

    def upper_half(self, token: i64) -> "Node":
        assert self.parent is not None
        upper = self.parent.new_child(self.key, self.text.at(token - 1), token, self.born)
        upper.worth = self.worth
        upper.rated = self.rated
        upper.locks = 1 if self.locks else 0
        if self.backed or self.hits:
            upper.resident, upper.backed, upper.loading = self.resident, self.backed, self.loading
            upper.holds, upper.hits = self.holds, self.hits
        return upper


class Leaves:
    """A binary heap of nodes that know their slots, so that one can leave it without a search."""

    def __init__(self) -> None:
        self.heap: list[Node] = []

    def add(self, node: Node) -> None:
        self.heap.append(node)
        self._sift_up(node, len(self.heap) - 1)

    def remove(self, node: Node) -> None:
        heap = self.heap
        slot = node.slot
        node.slot = -1
        last = heap.pop()
        size: i64 = len(heap)
        if slot == size:
            return
        child = 2 * slot + 1
        while child < size:
            if child + 1 < size and _before(heap[child + 1], heap[child]):
                child += 1
            self._place(heap[child], slot)
            slot = child
            child = 2 * slot + 1
        self._sift_up(last, slot)

    def _sift_up(self, node: Node, slot: i64) -> None:
        while slot:
            above = self.heap[(slot - 1) >> 1]
            if not _before(node, above):
                break
            self._place(above, slot)
            slot = (slot - 1) >> 1
        self._place(node, slot)

    def _place(self, node: Node, slot: i64) -> None:
        self.heap[slot] = node
        node.slot = slot


def _before(one: Node, other: Node) -> bool:
    return one.used < other.used if one.rank == other.rank else one.rank < other.rank
