"""The network that a fabric's keys describe."""

from heapq import heappop, heappush
from math import ceil

from dryserve.network.base import Network
from dryserve.network.keys.fabric import Fabric, ServingFabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER


class _Alone(Network):
    """The analytic model: each flow has its links to itself."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._arriving: list[tuple[int, int]] = []
        self._started = 0

    def start(self, source: int, target: int, size: float, now: int) -> int:
        self._started += 1
        sending = ceil(size / self._topology.line_rate - 1e-3)  # not up for the rounding of floats
        heappush(self._arriving, (now + sending + self._topology.delay(source, target), self._started))
        return self._started

    def next_event(self) -> int:
        return self._arriving[0][0] if self._arriving else NEVER

    def advance(self, until: int) -> list[int]:
        ended = []
        while self.next_event() <= until:
            ended.append(heappop(self._arriving)[1])
        return ended


def build_network(fabric: Fabric, topology: Topology) -> Network:
    if fabric.pcie:
        from dryserve.network.devices.box import behind_buses

        topology = behind_buses(fabric, topology)
    network = _build_model(fabric, topology)
    if fabric.nic:
        from dryserve.network.devices.nic import NicNetwork

        return NicNetwork(network, fabric, topology)
    return network


def _build_model(fabric: Fabric, topology: Topology) -> Network:
    if fabric.chosen_model == "analytic":
        return _Alone(topology)
    if fabric.chosen_model == "flow":
        from dryserve.network.flow.model import FlowNetwork

        return FlowNetwork(topology)
    from dryserve.network.packet.model import PacketNetwork

    network = PacketNetwork(fabric, topology)
    # Paced queue pairs and adaptive routes remember earlier transfers, and only serving repeats its own.
    if fabric.chosen_transport in ("ideal", "pfc") and not fabric.adapts and isinstance(fabric, ServingFabric):
        from dryserve.network.repeats import Repeats

        return Repeats(network)
    return network
