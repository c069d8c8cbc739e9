"""The keys that describe a fabric, and which of them go together."""

from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta, Struct

from dryserve.network.keys.devices import Nic, Pcie, nic_conflict, pcie_conflict
from dryserve.network.keys.dragonfly import Dragonfly
from dryserve.network.keys.gpu import GpuParts
from dryserve.network.keys.scale_up import ScaleUp

MAX_HOSTS = 65_536

Count = Annotated[int, Meta(ge=1, le=1024)]
Index = Annotated[int, Meta(ge=0, lt=MAX_HOSTS)]
Gbps = Annotated[float, Meta(ge=0.01, le=100_000)]
Micros = Annotated[float, Meta(ge=0, le=1e6)]
Bytes = Annotated[int, Meta(ge=1, le=1 << 40)]


class Link(Struct, frozen=True):
    """A cable, in both directions: a host's, the one between a leaf and a spine, or those between two routers."""

    host: Index | None = None
    leaf: Index | None = None
    spine: Index | None = None
    routers: tuple[Index, Index] | None = None


class SlowLink(Link, frozen=True, kw_only=True):
    gbps: Gbps


class Background(Struct, frozen=True):
    """Others' traffic: messages from one host to another, offered at a steady rate for the whole run."""

    source: Index
    target: Index
    gbps: Gbps
    message_bytes: Annotated[int, Meta(ge=1024, le=1 << 40)] = 1 << 20


class Fabric(Struct, frozen=True):
    """A key that was not given is None, since the model and the defaults follow from those that were."""

    model: Literal["analytic", "flow", "packet"] | None = None
    topology: Literal["star", "clos", "dragonfly"] | None = None
    topology_file: str | None = None
    hosts: Annotated[int, Meta(ge=1, le=MAX_HOSTS)] | None = None
    hosts_per_leaf: Count | None = None
    spines: Count | None = None
    oversubscription: Annotated[float, Meta(ge=1, le=100)] | None = None
    rails: Count | None = None
    link_gbps: Gbps = 400
    link_us: Micros = 1
    uplink_gbps: Gbps | None = None
    uplink_us: Micros | None = None
    switch_us: Micros = 0
    routing: Literal["ecmp", "spray", "adaptive", "minimal"] | None = None
    seed: Annotated[int, Meta(ge=0, lt=1 << 31)] = 0
    slow_links: tuple[SlowLink, ...] = ()
    failed_links: tuple[Link, ...] = ()
    preset: Literal["roce", "infiniband"] | None = None
    transport: Literal["ideal", "pfc", "dcqcn", "explicit-rate"] | None = None
    mtu_bytes: Annotated[int, Meta(ge=256, le=65_536)] | None = None
    header_bytes: Annotated[int, Meta(ge=0, le=1024)] | None = None
    buffer_bytes: Bytes | None = None
    pfc: bool | None = None
    pause_bytes: Bytes | None = None
    retransmit_us: Annotated[float, Meta(ge=1, le=1e7)] | None = None
    dcqcn_preset: Literal["scaled", "paper", "vendor", "aggressive"] | None = None
    ecn_min_bytes: Bytes | None = None
    ecn_max_bytes: Bytes | None = None
    ecn_probability: Annotated[float, Meta(gt=0, le=1)] | None = None
    dragonfly: Dragonfly | None = None
    nic: Nic | None = None
    pcie: Pcie | None = None
    scale_up: ScaleUp | None = None
    gpu: GpuParts | None = None
    placement: str | None = None  # a file that says where each rank runs
    reuse: bool = True  # whether an exchange may take the time of a like one, in place of being simulated
    background: Annotated[tuple[Background, ...], Meta(max_length=4096)] = ()

    def given(self, keys: tuple[str, ...]) -> list[str]:
        return [key for key in keys if getattr(self, key) not in (None, ())]

    @property
    def chosen_model(self) -> str:
        return self.model or ("packet" if self.given(_PACKET_KEYS) else "flow")

    @property
    def chosen_topology(self) -> str:
        if self.topology is None and (self.dragonfly or self.routing in _DRAGONFLY_ROUTINGS):
            return "dragonfly"
        return self.topology or ("clos" if self.given(_CLOS_KEYS) else "star")

    @property
    def adapts(self) -> bool:
        return self.chosen_topology == "dragonfly" and self.routing != "minimal"

    @property
    def chosen_transport(self) -> str:
        return self.transport or ("dcqcn" if self.given(_DCQCN_KEYS) or self.pfc is False else "pfc")

    @property
    def sprays(self) -> bool:
        default = "spray" if self.transport == "explicit-rate" else "ecmp"
        return self.chosen_topology == "clos" and (self.routing or default) == "spray"

    @property
    def pauses(self) -> bool:
        if self.pfc is not None:
            return self.pfc
        return self.transport != "ideal" and (self.transport != "explicit-rate" or self.preset == "infiniband")


class ServingFabric(Fabric, frozen=True):
    """A scenario's `network`."""

    link_gbps: float = 0  # which stands for the rate of the node's NICs


SERVING_KEYS = ("placement", "reuse", "background", "gpu")
_ANALYTIC_KEYS = ("model", "link_gbps", "link_us", "placement", "gpu")
_DRAGONFLY_ROUTINGS = ("adaptive", "minimal")
_CLOS_KEYS = (
    "hosts_per_leaf",
    "spines",
    "oversubscription",
    "rails",
    "uplink_gbps",
    "uplink_us",
    "routing",
    "failed_links",
)
_DCQCN_KEYS = ("dcqcn_preset", "ecn_min_bytes", "ecn_max_bytes", "ecn_probability")
_BUFFER_KEYS = ("buffer_bytes", "pfc", "pause_bytes", "retransmit_us")
_PACKET_KEYS = ("preset", "transport", "mtu_bytes", "header_bytes", *_BUFFER_KEYS, *_DCQCN_KEYS)


def cheapest_model(keys: Collection[str]) -> str:
    """The first of analytic, flow and packet that honours all these keys."""
    if any(key in _PACKET_KEYS for key in keys):
        return "packet"
    return "flow" if beyond_analytic(keys) else "analytic"


def beyond_analytic(keys: Collection[str]) -> list[str]:
    return [key for key in keys if key not in _ANALYTIC_KEYS]


def conflict(fabric: Fabric) -> tuple[str, str] | None:
    """The first key that cannot be honoured, and why."""
    transport, topology = fabric.chosen_transport, fabric.chosen_topology
    clos_only = tuple(key for key in _CLOS_KEYS if key not in ("routing", "failed_links"))
    ignored = [
        (fabric.model == "flow", _PACKET_KEYS, "model: flow"),
        (fabric.topology == "star", _CLOS_KEYS, "topology: star"),
        (topology == "dragonfly", ("topology_file", *clos_only), "topology: dragonfly"),
        (topology != "dragonfly", ("dragonfly",), f"topology: {topology}"),
        (transport != "dcqcn", _DCQCN_KEYS, f"transport: {transport}"),
        (transport == "ideal", _BUFFER_KEYS, "transport: ideal"),
        (fabric.uplink_gbps is not None, ("oversubscription",), "uplink_gbps"),
        (fabric.pauses, ("retransmit_us",), "PFC, which loses no packet"),
        (not fabric.pauses, ("pause_bytes",), "PFC off"),
    ]
    for applies, keys, cause in ignored:
        if applies and (found := fabric.given(keys)):
            return found[0], f"{found[0]} has no effect with {cause}. Remove it, or change that."
    if fabric.routing and (topology == "dragonfly") != (fabric.routing in _DRAGONFLY_ROUTINGS):
        choices = "adaptive or minimal" if topology == "dragonfly" else "ecmp or spray"
        return "routing", f"routing: {fabric.routing} does not go with topology: {topology}. Use {choices}."
    if fabric.nic and (problem := nic_conflict(fabric.nic)):
        return "nic", problem
    if fabric.pcie and (problem := pcie_conflict(fabric.pcie)):
        return "pcie", problem
    if fabric.pfc is False and (transport == "pfc" or fabric.preset == "infiniband"):
        return "pfc", "pfc cannot be off with transport: pfc or preset: infiniband, which are lossless. Remove it."
    for key, links in (("slow_links", fabric.slow_links), ("failed_links", fabric.failed_links)):
        for link in links:
            if topology == "dragonfly":
                named = len(set(link.routers or ())) + 2 * (link.host is not None)
                if named != 2 or link.leaf is not None or link.spine is not None:
                    return key, f"each of {key} names either a host, or two routers, as in routers: [0, 1]."
            elif link.routers or not (link.leaf is None) == (link.spine is None) == (link.host is not None):
                return key, f"each of {key} names either a host, or a leaf and a spine."
    if any(link.host is not None for link in fabric.failed_links):
        ends = "two routers" if topology == "dragonfly" else "a leaf and a spine"
        return "failed_links", f"a host has one link, and would be cut off. Name {ends}."
    if any(flow.source == flow.target for flow in fabric.background):
        return "background", "background traffic from a host to itself uses no link. Name two hosts."
    return None
