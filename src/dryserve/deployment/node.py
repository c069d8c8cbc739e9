"""The machine that a replica runs on, and the fabric between such machines."""

from typing import Any

from msgspec import structs

from dryserve.catalog.hardware import Gpu, Node, find_node
from dryserve.network.keys.fabric import Fabric


def wired(gpu: Gpu, node_keys: dict[str, Any], network: Fabric | None) -> tuple[Node, Fabric]:
    """A NIC and its cable have one rate."""
    node = find_node(gpu, node_keys)
    fabric = network or Fabric(model="analytic", link_gbps=node.nic_gbps)
    if fabric.scale_up is not None:
        from dryserve.network.collectives.wired_node import wired_node

        node = wired_node(node, fabric.scale_up, node_keys)
    gbps = fabric.link_gbps or node.nic_gbps
    return structs.replace(node, nic_gbps=gbps), structs.replace(fabric, link_gbps=gbps)
