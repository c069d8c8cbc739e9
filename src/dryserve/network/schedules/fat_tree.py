"""htsim's topology files, as the keys of a fabric."""

from typing import Any

from dryserve.errors import InputError
from dryserve.network.schedules.text import Line, read_lines

_HEADER = ("nodes", "tiers", "podsize")
_NOT_BUILT = ("queue_up", "queue_down")
_TIER = (
    "downlink_speed_gbps",
    "radix_down",
    "radix_up",
    "downlink_latency_ns",
    "switch_latency_ns",
    "oversubscribed",
    "bundle",
    *_NOT_BUILT,
)


def read_fat_tree(path: str) -> dict[str, Any]:
    values: dict[tuple[int | None, str], float] = {}
    tier = None
    for line in read_lines(path):
        for key, word in line.pairs(line.text.lower().split(), ("tier", *(_HEADER if tier is None else _TIER))).items():
            if key == "tier":
                tier = line.whole("Tier", word, 0, 1)
            else:
                values[tier, key] = _value(line, key, word)

    def need(tier: int | None, key: str) -> float:
        if (tier, key) not in values:
            raise InputError(f"{path}: {'the header' if tier is None else f'Tier {tier}'} has no {key}. Add it.")
        return values[tier, key]

    hosts, per_leaf, spines = need(None, "nodes"), need(0, "radix_down"), need(0, "radix_up")
    if need(1, "radix_down") * per_leaf != hosts or values.get((None, "podsize"), hosts) != hosts:
        raise InputError(f"{path}: with two tiers, Nodes and Podsize must be the product of the two Radix_Down.")
    if values.get((0, "oversubscribed"), per_leaf / spines) != per_leaf / spines:
        raise InputError(f"{path}: Oversubscribed in Tier 0 must be its Radix_Down over its Radix_Up.")
    switch_ns = values.get((0, "switch_latency_ns"), 0)
    if values.get((1, "switch_latency_ns"), 0) != switch_ns:
        raise InputError(f"{path}: a Switch_Latency_ns that differs by tier is not supported by this version.")
    return {
        "topology": "clos",
        "hosts": int(hosts),
        "hosts_per_leaf": int(per_leaf),
        "spines": int(spines),
        "link_gbps": need(0, "downlink_speed_gbps"),
        "uplink_gbps": need(1, "downlink_speed_gbps"),
        "link_us": need(0, "downlink_latency_ns") / 1000,
        "uplink_us": need(1, "downlink_latency_ns") / 1000,
        "switch_us": switch_ns / 1000,
    }


def _value(line: Line, key: str, word: str) -> float:
    value = line.real(key, word, 0, 10**9) if key.endswith(("_ns", "_gbps")) else line.whole(key, word, 1)
    if key in _NOT_BUILT or (key == "tiers" and value != 2) or (key == "bundle" and value != 1):
        raise line.unsupported(f"{key} {value:g}")
    return value
