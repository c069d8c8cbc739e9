"""The keys of `network.scale_up`, and the wiring of one NVLink or xGMI domain that they stand for."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from dryserve.errors import InputError

Preset = Literal["dgx-a100", "dgx-h100", "dgx-b200", "nvl72", "a100-mesh", "gh200-mesh", "mi300x", "mi355x"]
Index = Annotated[int, Meta(ge=0, lt=1024)]
Links = Annotated[int, Meta(ge=1, le=256)]


class Failure(Struct, frozen=True, forbid_unknown_fields=True):
    """So many of the links from a GPU to a switch, or in a mesh to a peer, are down in both directions."""

    gpu: Index
    switch: Index | None = None
    peer: Index | None = None
    links: Links = 1


class ScaleUp(Struct, frozen=True, forbid_unknown_fields=True):
    """A key that is None is the preset's, and the preset is by default the node's own."""

    preset: Preset | None = None
    links: Links | None = None  # of a GPU to all the switches, or in a mesh to each peer
    switches: Annotated[int, Meta(ge=0, le=64)] | None = None  # 0 for a mesh
    link_gb_s: Annotated[float, Meta(ge=0.1, le=10_000)] | None = None
    link_us: Annotated[float, Meta(ge=0, le=1e4)] | None = None
    payload_bytes: Annotated[int, Meta(ge=16, le=65_536)] | None = None
    header_bytes: Annotated[int, Meta(ge=0, le=1024)] | None = None
    credits: Annotated[int, Meta(ge=1, le=1 << 20)] | None = None
    failed_links: Annotated[tuple[Failure, ...], Meta(max_length=4096)] = ()
    failed_switches: Annotated[tuple[Index, ...], Meta(max_length=64)] = ()


class Wiring(Struct, frozen=True, kw_only=True):
    """One domain: switched, or with no `switch_links` a direct mesh."""

    gpus: int  # the most that it joins
    switch_links: tuple[int, ...] = ()  # from each GPU to each switch; 0 to one that has failed
    pair_links: int = 0  # between each two GPUs of a mesh
    link_gb_s: float  # of one link in one direction, headers included
    link_us: float = 0.25  # of one hop
    payload_bytes: int = 256
    header_bytes: int = 16
    credits: int = 1024  # the packets that one link may have sent and not yet got a credit back for
    failed_links: tuple[Failure, ...] = ()

    @property
    def payload_gb_s(self) -> float:
        """What one link delivers. A credit is away for a round trip, and a packet's own time."""
        packet_us = (self.payload_bytes + self.header_bytes) / self.link_gb_s / 1e3
        return self.payload_bytes / max(packet_us, (2 * self.link_us + packet_us) / self.credits) / 1e3

    @property
    def flight_us(self) -> float:
        return self.link_us * (2 if self.switch_links else 1)

    def to_switch(self, gpu: int, switch: int) -> int:
        """The links that work."""
        down = sum(one.links for one in self.failed_links if (one.gpu, one.switch) == (gpu, switch))
        return max(self.switch_links[switch] - down, 0)

    def to_peer(self, gpu: int, peer: int) -> int:
        down = sum(one.links for one in self.failed_links if {one.gpu, one.peer} == {gpu, peer})
        return max(self.pair_links - down, 0)

    def slowdown(self, sources: list[int], targets: list[int]) -> float:
        """What failed links do to the worst of these pairs, whose kernels fill the same share of the links left."""
        if not (self.failed_links and sources):
            return 1
        if not self.switch_links:
            return self.pair_links / max(min(map(self.to_peer, sources, targets)), 1)
        left = {gpu: [self.to_switch(gpu, at) for at in range(len(self.switch_links))] for gpu in {*sources, *targets}}
        joining = (sum(map(min, left[source], left[target])) for source, target in zip(sources, targets, strict=True))
        return sum(self.switch_links) / max(min(joining), 1)


PRESETS: dict[str, Wiring] = {
    "dgx-a100": Wiring(gpus=8, switch_links=(2,) * 6, link_gb_s=25),
    "dgx-h100": Wiring(gpus=8, switch_links=(4, 5, 5, 4), link_gb_s=25, payload_bytes=128),
    "dgx-b200": Wiring(gpus=8, switch_links=(9, 9), link_gb_s=50, payload_bytes=128),
    "nvl72": Wiring(gpus=72, switch_links=(1,) * 18, link_gb_s=50, payload_bytes=128),
    "a100-mesh": Wiring(gpus=4, pair_links=4, link_gb_s=25),
    "gh200-mesh": Wiring(gpus=4, pair_links=6, link_gb_s=25, payload_bytes=128),
    "mi300x": Wiring(gpus=8, pair_links=1, link_gb_s=64, payload_bytes=64),
    "mi355x": Wiring(gpus=8, pair_links=1, link_gb_s=76.8, payload_bytes=64),
}
# The catalog's link, whose protocols' constants go with the wiring.
LINKS = {
    "dgx-a100": "nvlink3",
    "dgx-h100": "nvlink4",
    "dgx-b200": "nvlink5",
    "nvl72": "nvlink5",
    "a100-mesh": "nvlink3-mesh",
    "gh200-mesh": "nvlink4-mesh",
    "mi300x": "infinity-fabric3",
    "mi355x": "infinity-fabric4",
}
_COPIED = ("link_gb_s", "link_us", "payload_bytes", "header_bytes", "credits")


def own_preset(link: str, gpus: int) -> str:
    """That of a node with so many GPUs on this link of the catalog."""
    names = [name for name, own in LINKS.items() if own == link]
    if not names:
        raise InputError(
            f"network.scale_up: the node's link is {link}, not NVLink or xGMI. "
            f"Remove scale_up, or set its preset to one of {', '.join(PRESETS)}."
        )
    return next((name for name in names if PRESETS[name].gpus >= gpus), names[-1])


def resolve(keys: ScaleUp, preset: str, gpus: int = 0) -> Wiring:
    """The preset with the keys' changes, for a domain of `gpus`, by default the preset's."""
    base = PRESETS[preset]
    switches = len(base.switch_links) if keys.switches is None else keys.switches
    gpus, total = gpus or base.gpus, sum(base.switch_links) or base.pair_links * (base.gpus - 1)
    shares, pair = base.switch_links, 0
    if not switches:
        shares, pair = (), keys.links or base.pair_links or max(total // max(gpus - 1, 1), 1)
    elif (keys.links or total, switches) != (total, len(shares)):
        shares = tuple(((keys.links or total) + switch) // switches for switch in reversed(range(switches)))
    _check(keys, gpus, switches)
    shares = tuple(0 if switch in keys.failed_switches else links for switch, links in enumerate(shares))
    changes = {key: getattr(keys, key) for key in _COPIED if getattr(keys, key) is not None}
    return structs.replace(
        base, gpus=gpus, switch_links=shares, pair_links=pair, failed_links=keys.failed_links, **changes
    )


def _check(keys: ScaleUp, gpus: int, switches: int) -> None:
    named = [("switch", switch, switches) for switch in keys.failed_switches]
    for one in keys.failed_links:
        far, other = (one.switch, one.peer) if switches else (one.peer, one.switch)
        if far is None or other is not None or one.peer == one.gpu:
            ends = "a gpu and a switch" if switches else "a gpu and another as its peer, since this is a mesh"
            raise InputError(f"network.scale_up: each of failed_links names {ends}.")
        named += [("GPU", one.gpu, gpus), ("switch", far, switches) if switches else ("GPU", far, gpus)]
    for name, index, count in named:
        if index >= count:
            raise InputError(f"network.scale_up: there is no {name} {index}. A node has {count}, numbered from 0.")
