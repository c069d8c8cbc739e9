"""Closed-form prices of collectives on links that nothing else uses."""

from math import ceil, log2

from dryserve.catalog.hardware import Node, links
from dryserve.errors import InputError

NIC_EFFICIENCY = 0.9  # the payload's share of the line rate
ROUND_SECONDS = 32e-6  # to go up and down one level of a tree of nodes


class Collectives:
    """The seconds that a collective takes over `ranks` GPUs, which fill one node before the next.

    `ring_latency` and `link_time` are factors on the latency of a ring inside a node, and on the time of its bytes.
    """

    def __init__(self, node: Node, ranks: int, ring_latency: float = 1, link_time: float = 1) -> None:
        local = min(ranks, node.gpus)
        nodes = ceil(ranks / node.gpus)
        self._latency = 0.0
        self._seconds_per_byte = 0.0
        self._direct: tuple[float, float] | None = None
        if local > 1:
            link = links()[node.link]
            rate = link.bandwidth_gb_s * 1e9 * link.efficiency * (local - 1) ** link.scaling / link_time
            latency = (link.latency_us + link.rank_us * local) * 1e-6
            self._latency = latency + link.ring_us * ring_latency * 1e-6
            self._seconds_per_byte = _ring_share(local) / rate
            if nodes == 1:
                self._direct = latency, (local - 1) / rate
        if nodes > 1:
            if node.nics == 0:
                raise InputError(
                    f"node: {ranks} ranks span {nodes} nodes, which have no NIC. Raise node.nics or node.gpus."
                )
            self._latency += ROUND_SECONDS * ceil(log2(nodes))
            # The stages inside and between nodes are pipelined, so the slower one sets the pace.
            self._seconds_per_byte = max(self._seconds_per_byte, _ring_share(nodes) / nic_rate(node))

    def all_reduce(self, size: float) -> float:
        """Around a ring, or for a small buffer in one hop, with every rank reading all the others'."""
        ring = self._latency + 2 * size * self._seconds_per_byte
        return min(ring, self._direct[0] + size * self._direct[1]) if self._direct else ring

    def all_gather(self, size: float) -> float:
        """`size` is that of the gathered result."""
        return self._latency + size * self._seconds_per_byte


def hand_off(node: Node, ranks: int, stages: int, size: float) -> float:
    """The seconds to pass `size` bytes down a pipeline whose stages each have `ranks` GPUs, which send a part each."""
    crossings = min(stages, ceil(ranks * stages / node.gpus)) - 1
    time = 0.0
    if crossings:
        if node.nics == 0:
            raise InputError(
                f"node: {stages} pipeline stages span nodes that have no NIC. Raise node.nics or node.gpus."
            )
        time += crossings * (ROUND_SECONDS + size / nic_rate(node))
    if inside := stages - 1 - crossings:
        link = links()[node.link]
        rate = link.bandwidth_gb_s * 1e9 * link.efficiency * ranks
        time += inside * ((link.latency_us + link.ring_us + 2 * link.rank_us) * 1e-6 + size / rate)
    return time


def nic_rate(node: Node) -> float:
    """Payload bytes a second over all the NICs of one node."""
    return node.nics * node.nic_gbps * 1e9 / 8 * NIC_EFFICIENCY


def _ring_share(members: int) -> float:
    """The share of a buffer that each member sends in one turn of a ring."""
    return (members - 1) / members
