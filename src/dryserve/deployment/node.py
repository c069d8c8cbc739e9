"""The machine that a replica runs on, and the fabric between such machines."""

from typing import Any

from msgspec import structs

from dryserve.catalog.hardware import Gpu, Node, find_node
from dryserve.network.keys.fabric import Fabric


def wired(gpu: Gpu, node_keys: dict[str, Any], network: Fabric | None) -> tuple[Node, Fabric]:
    """A NIC and its cable have one rate."""
    node = machine(gpu, node_keys, network)
    fabric = network or Fabric(model="analytic", link_gbps=node.nic_gbps)
    gbps = fabric.link_gbps or node.nic_gbps
    return structs.replace(node, nic_gbps=gbps), structs.replace(fabric, link_gbps=gbps)


def machine(gpu: Gpu, node_keys: dict[str, Any], network: Fabric | None) -> Node:
    node = find_node(gpu, node_keys)
    if network is None or network.scale_up is None:
        return node
    from dryserve.network.collectives.wired_node import wired_node

    return wired_node(node, network.scale_up, node_keys)


def with_pcie(fabric: Fabric, gpu: Gpu) -> Fabric:
    """With the GPU's own figures for what `network.pcie` leaves out."""
    if fabric.pcie is None:
        return fabric
    from dryserve.network.devices.box import pcie_keys

    return structs.replace(fabric, pcie=pcie_keys(fabric.pcie, gpu))
