"""One NVLink or xGMI domain on the flow or packet model.

Packets are striped over parallel links, which therefore act as one port of their summed rate. Ports are the hosts of a
star, and a flow between GPUs is split among the pairs of ports that join them. Headers and the wait for credits are
taken from a link's rate, so sizes and `carried` are payload.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from dryserve.errors import InputError
from dryserve.network.base import Network
from dryserve.network.build import build_network
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.scale_up import Wiring
from dryserve.network.layer import Layer
from dryserve.network.topologies.clos import Topology

_MESH_TRAIN_BYTES = 4096
_AT_ONCE = 1e6  # bytes in a picosecond


class _Port(NamedTuple):
    gpu: int
    far_end: str
    links: int


class Domain(Topology):
    """Its hosts are ports. On switches with no failed link, those are the GPUs."""

    def __init__(self, fabric: Fabric, wiring: Wiring, ports: list[_Port]) -> None:
        super().__init__(fabric, len(ports))
        self._ports = ports
        self.rates = [max(port.links, 1) * wiring.payload_gb_s / 1000 for port in ports] * 2
        if not wiring.switch_links:  # a direct link is the way up to the star, and the way down takes no time
            self.uplink_rate = _AT_ONCE
            self.rates[self.hosts :] = [_AT_ONCE] * self.hosts

    def link_name(self, index: int) -> str:
        gpu, far_end, _ = self._ports[index % self.hosts]
        return f"GPU {gpu} to {far_end}" if index < self.hosts else f"{far_end} to GPU {gpu}"


class _Striped(Layer):
    """`ways` holds, by source and target GPU, the ports that send, those that receive, and their shares."""

    def __init__(self, network: Network, ways: tuple[Any, Any, Any]) -> None:
        super().__init__(network)
        self._ways = ways

    def start_many(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float], now: int) -> int:
        pairs = np.asarray(sources, np.int64), np.asarray(targets, np.int64)
        senders, receivers, shares = (table[pairs] for table in self._ways)
        used: Any = shares > 0
        if not (joined := used.any(axis=1)).all():
            source, target = (gpus[joined.argmin()] for gpus in pairs)
            raise InputError(f"network.scale_up: no link is left from GPU {source} to GPU {target}. Restore one.")
        parts: Any = np.asarray(sizes, float)[:, None] * shares
        return self._network.start_many(senders[used], receivers[used], parts[used], now)


def scale_up_network(wiring: Wiring, gpus: int, model: str) -> tuple[Topology, Network]:
    """The network takes flows between GPUs, numbered from 0. The topology names and rates the links of `carried`."""
    ports, ways = (_switched if wiring.switch_links else _mesh)(wiring, gpus)
    widths = [port.links for port in ports if port.links] or [1]
    # A simulated packet is one packet on each link of a port, which take the same time as it. In a mesh nothing
    # stores and forwards it, so it may be longer.
    train = min(widths) * wiring.payload_bytes
    fabric = Fabric(
        model="packet" if model == "packet" else "flow",
        link_gbps=8 * max(widths) * wiring.payload_gb_s,
        link_us=wiring.link_us if wiring.switch_links else wiring.link_us / 2,
        transport="pfc" if wiring.switch_links else "ideal",  # a direct link's packets never queue
        mtu_bytes=train if wiring.switch_links else max(train, _MESH_TRAIN_BYTES),
        header_bytes=0,
        pause_bytes=max(widths) * wiring.credits * wiring.payload_bytes,  # an input stops when its credits are used up
    )
    topology = Domain(fabric, wiring, ports)
    return topology, _Striped(build_network(fabric, topology), ways)


def _switched(wiring: Wiring, gpus: int) -> tuple[list[_Port], tuple[Any, Any, Any]]:
    """Switches whose links to the GPUs are in the same proportions are loaded alike, and make one plane."""
    working = np.array([[wiring.to_switch(gpu, at) for gpu in range(gpus)] for at in range(len(wiring.switch_links))])
    planes: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for switch, counts in enumerate(working):
        if counts.any() or not working.any():
            planes[tuple(counts // max(gcd(*counts), 1))].append(switch)
    links = np.stack([working[switches].sum(axis=0) for switches in planes.values()], axis=1)
    names = [f"switch{'es' * (len(each) > 1)} {', '.join(map(str, each))}" for each in planes.values()]
    names = ["switches"] if len(names) == 1 else names
    ports = [_Port(gpu, name, int(links[gpu, plane])) for gpu in range(gpus) for plane, name in enumerate(names)]
    numbers = np.arange(len(ports)).reshape(links.shape)
    joining = np.minimum(links[:, None], links[None, :])
    senders, receivers = np.broadcast_arrays(numbers[:, None], numbers[None, :])
    return ports, (senders, receivers, joining / np.maximum(joining.sum(axis=2, keepdims=True), 1))


def _mesh(wiring: Wiring, gpus: int) -> tuple[list[_Port], tuple[Any, Any, Any]]:
    ports = [_Port(gpu, f"GPU {peer}", wiring.to_peer(gpu, peer)) for gpu, peer in product(range(gpus), repeat=2)]
    senders = np.arange(len(ports)).reshape(gpus, gpus, 1)
    shares = np.array([float(port.links > 0) for port in ports]).reshape(senders.shape)
    return ports, (senders, senders.transpose(1, 0, 2), shares)
