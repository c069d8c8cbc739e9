"""The one way to build a device. A GPU and a NIC are both a box with ports, whose rates follow from its parts."""

from copy import copy
from typing import Literal, NamedTuple

from msgspec import structs

from dryserve.catalog.hardware import NO_LINK, Gpu, Node, links
from dryserve.network.devices.pcie import PcieLink
from dryserve.network.keys.devices import COPY_EFFICIENCY, Nic, Pcie
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.gpu import GpuParts
from dryserve.network.topologies.clos import Topology
from dryserve.units import SECOND

# A Grace CPU is reached over NVLink-C2C, not PCIe: 450 GB/s each way, with a 16-byte header to 256 of payload.
_GRACE_GPUS, _C2C_RATE = ("gh200", "gb200", "gb300"), 450e9 * 256 / 272


class Port(NamedTuple):
    """Bytes of payload a second."""

    out: float
    into: float


class Box(NamedTuple):
    """A part that is off is None.

    A NIC's ports are `wire` and, with `pcie`, `host`. A GPU's are `host` and, in a node that has them, `scale_up` and
    `wire`, which is its share of the node's NICs.
    """

    ports: dict[str, Port]
    pcie: PcieLink | None = None
    nic: Nic | None = None
    gpu: GpuParts | None = None


def build_box(kind: Literal["nic", "gpu"], fabric: Fabric, gpu: Gpu | None = None, node: Node | None = None) -> Box:
    pcie = PcieLink(pcie_keys(fabric.pcie, gpu)) if fabric.pcie else None
    ports = {"host": Port(pcie.write_rate * SECOND, pcie.read_rate * SECOND)} if pcie else {}
    if kind == "nic":
        line = fabric.link_gbps * 1e9 / 8
        host = ports.get("host", Port(line, line))
        # What a NIC sends it has first read from memory, and what it receives it writes there.
        return Box(ports | {"wire": Port(min(line, host.into), min(line, host.out))}, pcie, nic=fabric.nic)
    assert gpu is not None
    if not pcie:
        ports["host"] = _both(links()[gpu.pcie].bandwidth_gb_s * COPY_EFFICIENCY * 1e9)
    elif not copies_cross_pcie(gpu):
        ports["host"] = _both(_C2C_RATE)
    if node and node.link != NO_LINK:
        ports["scale_up"] = _both(node.link_figures().bandwidth_gb_s * 1e9 * node.link_figures().efficiency)
    if node and node.nics:
        wire = build_box("nic", structs.replace(fabric, link_gbps=node.nic_gbps), gpu).ports["wire"]
        ports["wire"] = Port(wire.out * node.nics / node.gpus, wire.into * node.nics / node.gpus)
    return Box(ports, pcie, gpu=fabric.gpu)


def behind_buses(fabric: Fabric, topology: Topology) -> Topology:
    """A host's links go no faster than its bus, so the flow or packet model itself shares the bus among the flows."""
    limited, hosts, bus = copy(topology), topology.hosts, build_box("nic", fabric).ports["host"]
    limits = [bus.into / SECOND] * hosts + [bus.out / SECOND] * hosts
    limited.rates = [*map(min, topology.rates, limits), *topology.rates[2 * hosts :]]
    return limited


def pcie_keys(keys: Pcie, gpu: Gpu | None) -> Pcie:
    """With the GPU's own generation, unless one is given."""
    return keys if keys.generation or not gpu else structs.replace(keys, generation=int(gpu.pcie.removeprefix("pcie")))


def copies_cross_pcie(gpu: Gpu) -> bool:
    return gpu.name not in _GRACE_GPUS


def _both(rate: float) -> Port:
    return Port(rate, rate)
