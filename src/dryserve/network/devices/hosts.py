"""Puts the NICs' boxes at the hosts of a flow or packet model."""

from collections.abc import Callable
from copy import copy

from dryserve.network.base import Network
from dryserve.network.devices.box import build_box
from dryserve.network.keys.fabric import Fabric, ServingFabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import SECOND


def with_devices(fabric: Fabric, topology: Topology, build: Callable[[Fabric, Topology], Network]) -> Network:
    box = build_box("nic", fabric)
    if box.pcie:
        # A host's links go no faster than its bus, so the model itself shares the bus among the flows.
        topology, hosts, bus = copy(topology), topology.hosts, box.ports["host"]
        limits = [bus.into / SECOND] * hosts + [bus.out / SECOND] * hosts
        topology.rates = [*map(min, topology.rates, limits), *topology.rates[2 * hosts :]]
    network = build(fabric, topology)
    if box.nic is None:
        return network
    from dryserve.network.devices.nic import NicNetwork

    return NicNetwork(network, topology, box, priced=isinstance(fabric, ServingFabric))
