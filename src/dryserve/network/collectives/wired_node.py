"""A node whose GPUs are wired as `network.scale_up` says, and what that does to the closed forms."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from dryserve.catalog.hardware import Link, Node, links
from dryserve.catalog.tables import field_names
from dryserve.errors import InputError
from dryserve.network.keys.scale_up import LINKS, PRESETS, ScaleUp, Wiring, own_preset, resolve

MOST_GPUS = 576


class WiredNode(Node, frozen=True, kw_only=True):
    preset: str
    mesh: bool
    speedup: float  # of its links against the preset's: a GPU's on switches, a pair's in a mesh
    later_us: float  # what a flight from one GPU to another takes more than the preset's

    def link_figures(self) -> Link:
        """Kernels fill the same share of any links. A read of a peer's memory is two flights, and a ring's hop one."""
        link, later = links()[self.link], self.later_us
        return structs.replace(
            link,
            bandwidth_gb_s=link.bandwidth_gb_s * self.speedup,
            scaling=float(self.mesh),
            switch_efficiency=0 if self.mesh else link.switch_efficiency,
            latency_us=link.latency_us + 2 * later,
            two_shot_us=link.two_shot_us + 2 * later,
            switch_us=link.switch_us + 2 * later,
            ring={name: structs.replace(one, hop_us=one.hop_us + later) for name, one in link.ring.items()},
            sends={name: structs.replace(one, base_us=one.base_us + later) for name, one in link.sends.items()},
        )


def wired_node(node: Node, keys: ScaleUp, given: Mapping[str, Any]) -> WiredNode:
    """A preset sets the node's link and its size, except for what the scenario's `node` has `given`."""
    preset, named = keys.preset or own_preset(node.link, node.gpus), field_names(given)
    base, figures = PRESETS[preset], structs.asdict(node)
    if "link" in named and node.link != LINKS[preset]:
        raise InputError(f"network.scale_up: {preset} has {LINKS[preset]}, but node.link is {node.link}. Remove one.")
    if keys.preset and "gpus" not in named:
        growth = base.gpus / node.gpus
        grown = {
            "nics": max(round(node.nics * growth), min(node.nics, 1)),
            "host_memory_gb": node.host_memory_gb * growth,
        }
        figures |= {key: value for key, value in grown.items() if key not in named} | {"gpus": base.gpus}
    if figures["gpus"] > MOST_GPUS:
        raise InputError(f"network.scale_up: a domain has {MOST_GPUS} GPUs at most. Lower node.gpus.")
    wiring = resolve(keys, preset, figures["gpus"])
    if not _rate(wiring):
        raise InputError("network.scale_up: failed_switches leaves no link between the GPUs. Restore a switch.")
    figures["link"] = LINKS[preset]
    return WiredNode(
        **figures,
        preset=preset,
        mesh=not wiring.switch_links,
        speedup=_rate(wiring) / _rate(base),
        later_us=wiring.flight_us - base.flight_us,
    )


def _rate(wiring: Wiring) -> float:
    return wiring.payload_gb_s * (sum(wiring.switch_links) or wiring.pair_links)
