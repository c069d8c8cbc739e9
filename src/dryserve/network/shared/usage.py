"""How busy a run kept each link, from the bytes that each pair of hosts exchanged."""

from heapq import nlargest
from typing import Any

from dryserve.network.base import Network
from dryserve.network.topologies.clos import Topology
from dryserve.units import MIB, NEVER, SECOND

LINKS_SHOWN = 10


def routed_bytes(flow_model: Network, sources: Any, targets: Any, sizes: Any) -> list[float]:
    """On each link. The flow model routes as the packet model does, so the totals, scaled down, are sent through it."""
    scale = max(float(sizes.max()), 1) / MIB
    flow_model.start_many(sources, targets, sizes / scale, 0)
    flow_model.run_until(NEVER)
    return [size * scale for size in flow_model.carried()]


def busiest_links(topology: Topology, carried: list[float], seconds: float, place: str = "") -> list[dict[str, Any]]:
    use = {link: size / topology.rates[link] / SECOND / seconds for link, size in enumerate(carried) if size}
    return [
        {
            "name": place + topology.link_name(link),
            "gb": round(carried[link] / 1e9, 6),
            "utilization": round(use[link], 6),
        }
        for link in nlargest(LINKS_SHOWN, use, key=lambda link: round(use[link], 9))
    ]
