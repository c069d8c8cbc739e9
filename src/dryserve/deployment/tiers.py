"""What the cache tiers below the GPU's memory hold and carry, for one scheduler."""

from math import inf

from msgspec import Struct

from dryserve.catalog.hardware import Gpu, Node, links
from dryserve.deployment.replica import Replica
from dryserve.network.keys.devices import COPY_EFFICIENCY
from dryserve.network.keys.fabric import Fabric
from dryserve.scenario.schema import Scenario, Tiers
from dryserve.units import MS

STORAGE_GB_S = 6.0  # an NVMe drive
_STORAGE_LATENCY_MS = 1.0


class TierLinks(Struct, frozen=True):
    """Rates are in tokens a second, each way, and may be infinite."""

    token_bytes: float  # of one rank
    ranks: int
    host_rate: float
    host_bytes: float  # the node's host memory that falls to this scheduler
    node_share: float  # of one rank
    storage_tokens: float
    storage_rate: float
    storage_latency: int  # picoseconds
    storage_shared: bool


def pcie_gb_s(gpu: Gpu, network: Fabric | None = None) -> float:
    """Of a large copy between the GPU and the host, in the slower direction."""
    if network is None or network.pcie is None:
        return links()[gpu.pcie].bandwidth_gb_s * COPY_EFFICIENCY
    from dryserve.network.devices.box import build_box

    return min(build_box("gpu", network, gpu).ports["host"]) / 1e9


def tier_links(scenario: Scenario, replica: Replica, node: Node) -> TierLinks:
    """With `step_time`, copies take time only at the rates that the scenario gives."""
    tiers, gpu, layout = scenario.tiers or Tiers(), replica.gpu, replica.layout
    timed, network = scenario.step_time is None, scenario.network
    token_bytes = sum(replica.model.kv_bytes(layout.attention_tp, windowed) for windowed in (False, True)) / layout.pp
    ranks = layout.attention_tp * layout.pp
    stored = token_bytes * (layout.pp if replica.model.latent else ranks)  # ranks that share a latent store it once
    pcie = pcie_gb_s(gpu, network) if timed or (network and network.pcie) else inf
    latency = _STORAGE_LATENCY_MS * timed if tiers.storage_latency_ms is None else tiers.storage_latency_ms
    return TierLinks(
        token_bytes,
        ranks,
        (tiers.host_gb_s or pcie) * 1e9 / token_bytes,
        node.host_memory_gb * 1e9 * ranks / node.gpus,
        1 / node.gpus,
        (tiers.storage_gb or inf) * 1e9 / stored,
        (tiers.storage_gb_s or (STORAGE_GB_S if timed else inf)) * 1e9 / stored,
        round(latency * MS),
        tiers.storage_shared,
    )
