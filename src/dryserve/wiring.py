"""Connects a fleet's replicas and KV transfers to one flow or packet fabric."""

from collections.abc import Callable
from typing import Any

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
from dryserve.network.topologies.clos import Topology
from dryserve.scenario.schema import Scenario
from dryserve.units import SECOND, US

_LINKS_SHOWN = 10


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
        self._groups: dict[tuple[bool, int, int | None], tuple[list[list[int]], list[list[int]]]] = {}
        self._runners: dict[tuple[bool, int, int | None], Runner] = {}
        if goal is not None:
            goal.hosts = topology.hosts

    def attach(self, prefills: bool, replica: int, engine: Engine) -> None:
        if self._buses:
            self._buses[prefills].attach(replica, engine)

    def runner(self, prefills: bool, replica: int, rank: int | None) -> Runner | None:
        """For one data-parallel rank's steps, or with None for all together. None if no simulated link is used."""
        hosts, nodes = self._group(prefills, replica, rank)
        homes, wiring = [node for stage in nodes for node in stage], self._wirings.get(prefills)
        if len(homes if wiring else set(homes)) == 1:
            return None
        fabric = self._fabric
        if (prefills, replica, rank) not in self._runners:  # a replica that comes back has the same GPUs
            site = fabric.add_pipeline(hosts, nodes, self._gpus(prefills, replica, rank) if wiring else None, wiring)

            def run(uses: list[Use], duration: int, ready_at: int, land: Callable[[int, int], None]) -> None:
                if self._buses:
                    duration += self._buses[prefills].step((replica, rank), nodes, uses, duration, ready_at)
                step = fabric.start_step(site, len(hosts), uses, duration, ready_at)
                self.carrier.expect(step, lambda now: land(fabric.began.pop(step), now))

            self._runners[prefills, replica, rank] = run
        return self._runners[prefills, replica, rank]

    def send(self, source: Place, target: Place, tokens: int, now: int) -> int:
        """Each rank's share of the heads moves to the ranks that hold those heads, from every stage."""
        (senders, from_nodes), ((receivers,), (to_nodes,)) = self._group(True, *source), self._group(False, *target)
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
                    pair = self._gpus(True, *source)[stage][sender], self._gpus(False, *target)[0][receiver]
                    inside.append((nodes[sender], *pair))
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
            homes, from_gpus, to_gpus = np.array(inside).T
            near = by_node(homes, from_gpus, to_gpus, np.full(len(inside), size))
        return self._fabric.start_transfer(sources, targets, [size] * len(sources), start, end, near)

    def summary(self, seconds: float) -> dict[str, Any]:
        """`seconds` is the length of the run."""
        fabric, keys = self._fabric, self._keys
        ledger, topology, counters = fabric.ledger, fabric.topology, fabric.wire.network.counters()
        carried = ledger.link_bytes(topology, fabric.wire.background_flows(round(seconds * SECOND)))
        use = {
            link: size / topology.rates[link] / SECOND / seconds
            for link, size in enumerate(carried)
            if size and seconds
        }
        busiest = sorted(use, key=lambda link: -round(use[link], 9))[:_LINKS_SHOWN]
        links: list[dict[str, Any]] = [
            {"name": topology.link_name(link), "gb": round(carried[link] / 1e9, 6), "utilisation": round(use[link], 6)}
            for link in busiest
        ]
        if self._domains and seconds:
            links += self._domains.busiest(ledger.near_bytes(), seconds, _LINKS_SHOWN)
            links = sorted(links, key=lambda link: -link["utilisation"])[:_LINKS_SHOWN]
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
            "links": links,
        }

    def _wiring_of(self, node: int) -> NodeWiring:
        return self._wirings[node not in self._placement.decode_nodes]

    def _gpus(self, prefills: bool, replica: int, rank: int | None) -> list[list[int]]:
        stages = self._placement.gpus(prefills, replica)
        width = self._sides[prefills].replica.layout.attention_tp
        return stages if rank is None else [stage[rank * width : (rank + 1) * width] for stage in stages]

    def _group(self, prefills: bool, replica: int, rank: int | None) -> tuple[list[list[int]], list[list[int]]]:
        """The hosts and the nodes of its GPUs, stage by stage."""
        key = prefills, replica, rank
        if key not in self._groups:
            if rank is None:
                self._groups[key] = self._placement.nics(prefills, replica), self._placement.nodes(prefills, replica)
            else:
                width = self._sides[prefills].replica.layout.attention_tp
                own = slice(rank * width, (rank + 1) * width)
                hosts, nodes = self._group(prefills, replica, None)
                self._groups[key] = [stage[own] for stage in hosts], [stage[own] for stage in nodes]
        return self._groups[key]
