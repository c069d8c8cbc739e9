"""Connects a fleet's replicas and KV transfers to one flow or packet fabric."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dryserve.cluster.carrier import Carrier
from dryserve.cluster.clock import Clock
from dryserve.cluster.disaggregated import Place
from dryserve.deployment.bus_sharing import BusSharing
from dryserve.deployment.deploy import Deployment
from dryserve.deployment.placement import place, whole_node
from dryserve.deployment.transfer import handshake, kv_bytes, scale_up_rate
from dryserve.engines.base import Engine
from dryserve.engines.networked import Runner
from dryserve.network.build import build_network
from dryserve.network.collectives.exchange import Use
from dryserve.network.keys.scale_up import Wiring as NodeWiring
from dryserve.network.keys.scale_up import resolve
from dryserve.network.shared.fabric import SharedFabric
from dryserve.network.shared.goal import GoalTrace
from dryserve.network.shared.sites import Near, by_node
from dryserve.network.shared.usage import LINKS_SHOWN, busiest_links
from dryserve.network.topologies.clos import Topology
from dryserve.scenario.schema import Scenario
from dryserve.units import SECOND, US


class _Group(NamedTuple):
    """Where the ranks of a replica, or of one of its data-parallel ranks, are: stage by stage."""

    hosts: list[list[int]]
    nodes: list[list[int]]
    gpus: list[list[int]]


class Wiring:
    """`replicas` counts every decode replica that will ever exist."""

    def __init__(
        self,
        scenario: Scenario,
        decode: Deployment,
        prefill: Deployment | None,
        replicas: int,
        clock: Clock,
        goal: GoalTrace | None,
    ) -> None:
        self._keys = keys = decode.fabric
        self._sides = {False: decode, True: prefill or decode}
        self._placement = place(scenario, decode, prefill, replicas)
        topology = Topology(keys, self._placement.hosts, self._placement.leaf_of)
        self._fabric = SharedFabric(keys, topology, build_network(keys, topology), goal)
        self._wirings: dict[bool, NodeWiring] = {}  # by pool, where the links inside the nodes are simulated
        self._domains = None
        if keys.scale_up is not None:
            from dryserve.network.collectives.wired_node import WiredNode
            from dryserve.network.shared.domains import DomainWire

            for prefills, side in self._sides.items():
                node = whole_node(scenario, side)
                assert isinstance(node, WiredNode)
                self._wirings[prefills] = resolve(keys.scale_up, node.preset, node.gpus)
            self._fabric.wire = self._domains = DomainWire(self._fabric.wire.network, keys, self._wiring_of)
        self.carrier = Carrier(clock, self._fabric)
        self._kv_bytes = kv_bytes(decode)
        self._handshake = handshake(scenario)
        self._buses = {prefills: BusSharing(side) for prefills, side in self._sides.items() if keys.pcie}
        self._group = cache(self._locate)
        self._runners: dict[tuple[bool, int, int | None], Runner] = {}
        if goal is not None:
            goal.hosts = topology.hosts

    def attach(self, prefills: bool, replica: int, engine: Engine) -> None:
        if self._buses:
            self._buses[prefills].attach(replica, engine)

    def runner(self, prefills: bool, replica: int, rank: int | None) -> Runner | None:
        """For one data-parallel rank's steps, or with None for all together. None if no simulated link is used."""
        hosts, nodes, gpus = self._group(prefills, replica, rank)
        homes, wiring = [node for stage in nodes for node in stage], self._wirings.get(prefills)
        if len(homes if wiring else set(homes)) == 1:
            return None
        fabric = self._fabric
        if (prefills, replica, rank) not in self._runners:  # a replica that comes back has the same GPUs
            site = fabric.add_pipeline(hosts, nodes, gpus if wiring else None, wiring)

            def run(uses: list[Use], duration: int, ready_at: int, land: Callable[[int, int], None]) -> None:
                if self._buses:
                    duration += self._buses[prefills].step((replica, rank), nodes, uses, duration, ready_at)
                step = fabric.start_step(site, len(hosts), uses, duration, ready_at)
                self.carrier.expect(step, lambda now: land(fabric.began.pop(step), now))

            self._runners[prefills, replica, rank] = run
        return self._runners[prefills, replica, rank]

    def send(self, source: Place, target: Place, tokens: int, now: int) -> int:
        """Each rank's share of the heads moves to the ranks that hold those heads, from every stage."""
        senders, from_nodes, from_gpus = self._group(True, *source)
        (receivers,), (to_nodes,), (to_gpus,) = self._group(False, *target)
        parts = max(len(senders[0]), len(receivers))
        size = self._kv_bytes(tokens) / parts / len(senders)
        sources, targets, inside = [], [], []
        for stage, (hosts, nodes) in enumerate(zip(senders, from_nodes, strict=True)):
            for part in range(parts):
                sender, receiver = part * len(hosts) // parts, part * len(receivers) // parts
                if nodes[sender] != to_nodes[receiver]:
                    sources.append(hosts[sender])
                    targets.append(receivers[receiver])
                elif self._wirings:
                    inside.append((nodes[sender], from_gpus[stage][sender], to_gpus[receiver]))
        start = end = now + self._handshake
        if local := parts * len(senders) - len(sources):
            gpus = min(local, len(receivers), len(senders) * len(senders[0]))
            end += round(local * size / gpus / scale_up_rate(self._sides[False]) * SECOND)
        if self._buses and sources:
            out, into = (size * len(sources) / gpus for gpus in (len(senders) * len(senders[0]), len(receivers)))
            end = max(end, self._buses[True].transfer(source, False, out, start))
            end = max(end, self._buses[False].transfer(target, True, into, start))
        near: tuple[Near, ...] = ()
        if inside and size:
            homes, first, last = np.array(inside).T
            near = by_node(homes, first, last, np.full(len(inside), size))
        return self._fabric.start_transfer(sources, targets, [size] * len(sources), start, end, near)

    def summary(self, seconds: float) -> dict[str, Any]:
        """`seconds` is the length of the run."""
        fabric, keys = self._fabric, self._keys
        ledger, topology, counters = fabric.ledger, fabric.topology, fabric.wire.network.counters()
        return {
            "model": keys.chosen_model,
            "topology": keys.chosen_topology,
            "transport": keys.chosen_transport if counters else None,
            **topology.shape(),
            **{name: counters.get(name, 0) for name in ("drops", "marks", "pauses", "timeouts")},
            "paused_us": counters.get("paused_ps", 0) / US,
            "max_queue_bytes": counters.get("max_queue_bytes"),
            "simulated_exchanges": ledger.simulated,
            "reused_exchanges": ledger.exchanges - ledger.simulated,
            "exchange_seconds": ledger.exposed / SECOND,
            "extra_seconds": (ledger.exposed - ledger.closed_form) / SECOND,
            "step_seconds": ledger.stepping / SECOND,
            "scale_up": getattr(self._sides[False].node, "preset", None),
            "links": self._busiest_links(seconds) if seconds else [],
        }

    def _busiest_links(self, seconds: float) -> list[dict[str, Any]]:
        fabric = self._fabric
        carried = fabric.ledger.link_bytes(fabric.topology, fabric.wire.background_flows(round(seconds * SECOND)))
        links = busiest_links(fabric.topology, carried, seconds)
        if self._domains:
            links += self._domains.busiest(fabric.ledger.near_bytes(), seconds)
        return sorted(links, key=lambda link: -link["utilization"])[:LINKS_SHOWN]

    def _wiring_of(self, node: int) -> NodeWiring:
        return self._wirings[node not in self._placement.decode_nodes]

    def _locate(self, prefills: bool, replica: int, rank: int | None) -> _Group:
        if rank is None:
            placement = self._placement
            return _Group(*(of(prefills, replica) for of in (placement.nics, placement.nodes, placement.gpus)))
        width = self._sides[prefills].replica.layout.attention_tp
        own = slice(rank * width, (rank + 1) * width)
        return _Group(*([stage[own] for stage in stages] for stages in self._group(prefills, replica, None)))
