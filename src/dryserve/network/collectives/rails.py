"""Which ranks send to which in a collective. A rail is the NICs that have one place in every node."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import permutations

from dryserve.catalog.hardware import Node

Flow = tuple[int, int, float]  # from a rank, to a rank, so many bytes for each of the buffer's


class Rails:
    """`ranks` GPUs, which fill one node before the next."""

    def __init__(self, node: Node, ranks: int) -> None:
        self.node = node
        self.ranks = ranks
        self.local = min(ranks, node.gpus)
        self.nodes = -(-ranks // node.gpus)
        # A channel passes through every node, so the last one, which may not be full, limits the rails.
        last = ranks - (self.nodes - 1) * node.gpus
        self.heads = sorted({self.nic(rank): rank for rank in reversed(range(last))}.values())

    def nic(self, rank: int) -> int:
        node, gpu = divmod(rank, self.node.gpus)
        return node * self.node.nics + gpu * self.node.nics // self.node.gpus

    def busiest(self, flows: Iterable[Flow]) -> float:
        """The most that one NIC sends, or receives."""
        loads: dict[tuple[int, bool], float] = {}
        for source, target, size in flows:
            for port in ((self.nic(source), True), (self.nic(target), False)):
                loads[port] = loads.get(port, 0) + size
        return max(loads.values(), default=0)

    def sharing(self) -> int:
        """The most ranks on one NIC."""
        return max(Counter(map(self.nic, range(self.local))).values())

    def ring(self, size: float) -> list[Flow]:
        """Each node sends `size` to the next."""
        return self._spread([(node, (node + 1) % self.nodes) for node in range(self.nodes)], size)

    def trees(self, size: float, up: bool) -> list[Flow]:
        """Each edge of two binary trees of nodes carries `size`. A node that forks in one is a leaf of the other."""
        count = self.nodes
        edges = [(child, _parent(child, count)) for child in range(1, count)]
        if count % 2:
            edges += [((child + 1) % count, (parent + 1) % count) for child, parent in edges]
        else:
            edges += [(count - 1 - child, count - 1 - parent) for child, parent in edges]
        return self._spread(edges if up else [(parent, child) for child, parent in edges], size)

    def shifts(self, distances: range, size: Callable[[int, int], float]) -> list[Flow]:
        """Each rank receives `size(node, rank)` from the nodes at these distances, by their GPU on its own rail."""
        gpus = self.node.gpus
        flows = []
        for distance in distances:
            for target in range(self.ranks):
                node = (target // gpus - distance) % self.nodes
                if amount := size(node, target):
                    members = self.members(node)
                    flows.append((members[target % gpus % len(members)], target, amount))
        return flows

    def around(self, size: float) -> list[Flow]:
        """Each rank sends `size` to the next of its node."""
        nodes = [one for one in map(self.members, range(self.nodes)) if len(one) > 1]
        return [(rank, one[(at + 1) % len(one)], size) for one in nodes for at, rank in enumerate(one)]

    def to_peers(self, size: float) -> list[Flow]:
        """Each rank of a full node sends `size` in all, in equal parts to the others of that node."""
        nodes = map(self.members, range(self.nodes))
        return [(*pair, size / (self.local - 1)) for one in nodes for pair in permutations(one, 2)]

    def members(self, node: int) -> range:
        return range(node * self.node.gpus, min((node + 1) * self.node.gpus, self.ranks))

    def _spread(self, edges: list[tuple[int, int]], size: float) -> list[Flow]:
        gpus, part = self.node.gpus, size / len(self.heads)
        return [(source * gpus + head, target * gpus + head, part) for source, target in edges for head in self.heads]


def _parent(node: int, count: int) -> int:
    """In a tree that is numbered in order, so that most edges join near nodes. The lowest set bit is the height."""
    height = node & -node
    parent = (node - height) | 2 * height
    return parent if parent < count else node - height
