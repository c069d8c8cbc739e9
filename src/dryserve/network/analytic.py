"""Closed-form prices of collectives on links that nothing else uses."""

from math import ceil, log2

from dryserve.catalog.hardware import Node, links
from dryserve.errors import InputError

NIC_EFFICIENCY = 0.9  # the payload's share of the line rate
ROUND_SECONDS = 32e-6  # to go up and down one level of a tree of nodes


class Collectives:
    """The seconds that a collective takes over `ranks` GPUs, which fill one node before the next."""

    def __init__(self, node: Node, ranks: int) -> None:
        local = min(ranks, node.gpus)
        nodes = ceil(ranks / node.gpus)
        self._latency = 0.0
        self._seconds_per_byte = 0.0
        if local > 1:
            link = links()[node.link]
            # A mesh has a link to each peer, while peers behind one PCIe root take turns.
            lanes = {"switched": 1, "mesh": local - 1, "shared": 1 / (local - 1)}[link.shape]
            self._latency = (link.latency_us + link.rank_us * local) * 1e-6
            self._seconds_per_byte = _ring_share(local) / (link.bandwidth_gb_s * 1e9 * link.efficiency * lanes)
        if nodes > 1:
            if node.nics == 0:
                raise InputError(
                    f"node: {ranks} ranks span {nodes} nodes, which have no NIC. Raise node.nics or node.gpus."
                )
            rate = node.nics * node.nic_gbps * 1e9 / 8 * NIC_EFFICIENCY
            self._latency += ROUND_SECONDS * ceil(log2(nodes))
            # The stages inside and between nodes are pipelined, so the slower one sets the pace.
            self._seconds_per_byte = max(self._seconds_per_byte, _ring_share(nodes) / rate)

    def all_reduce(self, size: float) -> float:
        return self._latency + 2 * size * self._seconds_per_byte

    def all_gather(self, size: float) -> float:
        """`size` is that of the gathered result."""
        return self._latency + size * self._seconds_per_byte


def _ring_share(members: int) -> float:
    """The share of a buffer that each member sends in one turn of a ring."""
    return (members - 1) / members
