"""What `dryserve net` computes: a schedule's flows on a fabric, summed up."""

from collections.abc import Callable
from heapq import nlargest
from math import ceil
from typing import Any

from dryserve.errors import InputError
from dryserve.network.base import Network
from dryserve.network.build import build_network
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.scale_up import resolve
from dryserve.network.schedules.playback import Playback
from dryserve.network.schedules.schedule import Schedule
from dryserve.network.topologies.clos import Topology
from dryserve.units import US

_QUANTILES = {"min": 0, "median": 0.5, "p99": 0.99, "max": 1}
_LINKS_SHOWN = 5


def run_schedule(schedule: Schedule, fabric: Fabric, progress: Callable[[float], None] | None = None) -> dict[str, Any]:
    if fabric.scale_up is not None and (preset := fabric.scale_up.preset):
        from dryserve.network.topologies.scale_up import scale_up_network

        wiring = resolve(fabric.scale_up, preset)
        if schedule.hosts > wiring.gpus:
            raise InputError(f"{schedule.path}: has {schedule.hosts} hosts, but {preset} joins {wiring.gpus} GPUs.")
        played = _play(schedule, fabric, *scale_up_network(wiring, wiring.gpus, fabric.chosen_model), progress)
        return played | {"topology": preset, "hosts": wiring.gpus, "transport": None}
    topology = Topology(fabric, schedule.hosts)
    if schedule.hosts > topology.hosts:
        raise InputError(f"{schedule.path}: has {schedule.hosts} hosts, but the fabric {topology.hosts}. Raise hosts.")
    return _play(schedule, fabric, topology, build_network(fabric, topology), progress)


def _play(
    schedule: Schedule, fabric: Fabric, topology: Topology, network: Network, progress: Callable[[float], None] | None
) -> dict[str, Any]:
    playback = Playback(schedule, network)
    playback.run(progress)
    flows, counters = playback.flows, network.counters()
    times = [flow.end - flow.start for flow in flows]
    alone = [flow.size / topology.line_rate + topology.delay(flow.source, flow.target) for flow in flows]
    return {
        "model": fabric.chosen_model,
        "transport": fabric.chosen_transport if counters else None,
        "topology": fabric.chosen_topology,
        **topology.shape(),
        "flows": len(flows),
        "bytes": sum(flow.size for flow in flows),
        "duration_us": playback.now / US,
        **_spread("fct_us", [time / US for time in times]),
        **_spread("slowdown", [max(time, 1) / max(least, 1) for time, least in zip(times, alone, strict=True)]),
        **{name: counters.get(name, 0) for name in ("drops", "marks", "pauses", "timeouts")},
        "paused_us": counters.get("paused_ps", 0) / US,
        **{name: counters.get(name) for name in ("packets", "max_queue_bytes", "max_buffer_bytes")},
        "busiest_links": _busiest(topology, network.carried(), playback.now),
    }


def _spread(name: str, values: list[float]) -> dict[str, float | None]:
    values = sorted(values)
    return {f"{key}_{name}": _quantile(values, at) if values else None for key, at in _QUANTILES.items()}


def _quantile(ordered: list[float], share: float) -> float:
    place = share * (len(ordered) - 1)
    low, high = ordered[int(place)], ordered[ceil(place)]
    return low + (high - low) * (place % 1)


def _busiest(topology: Topology, carried: list[float], duration: int) -> list[dict[str, Any]]:
    use = {link: size / topology.rates[link] / duration for link, size in enumerate(carried) if size and duration}
    return [
        {"link": topology.link_name(link), "bytes": round(carried[link]), "utilization": use[link]}
        for link in nlargest(_LINKS_SHOWN, use, key=use.__getitem__)
    ]
