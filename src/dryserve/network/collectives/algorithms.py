"""The ways to run a collective. Each is a latency and a time for each byte, and unfolds into rounds of flows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil, inf, log2
from typing import NamedTuple

from dryserve.catalog.hardware import Link, Protocol, links, nic_protocols
from dryserve.errors import InputError
from dryserve.network.collectives.exchange import Inside, Phase
from dryserve.network.collectives.rails import Flow, Rails

NIC_EFFICIENCY = 0.9  # the payload's share of the line rate
MOST_ROUNDS = 30  # a longer ring sends several of its steps as one round
_PEER_NODES = 8  # that an all-to-all sends to at once
_WIRE_BYTES = {"LL": 2, "LL128": 128 / 120, "Simple": 1}  # for a byte of data, with the flags that announce it
# NCCL's own estimates, which hold a microsecond for each of two cables. A ring through several GPUs of a node hides
# part of a hop between nodes, but no step is faster than the host's posting of a send.
_HIDDEN_HOP_US = {"LL": 2.7, "LL128": 4.0, "Simple": 14.0}
_POSTING_US = {"LL": 1.0, "LL128": 1.0, "Simple": 3.0}
_CABLES_US = 2
_LAUNCH_US = 6.6
_LONGEST_CHAIN = 8  # GPUs; no longer one was measured


class Round(NamedTuple):
    """Flows between nodes that start together, `repeat` times in a row."""

    flows: Callable[[], list[Flow]]
    load: float  # what they put on the busiest NIC
    repeat: int = 1


class Algorithm(NamedTuple):
    name: str
    protocol: str
    latency: float  # seconds
    per_byte: float  # seconds
    limit: float = inf  # it takes only smaller buffers
    rounds: Sequence[Round] = ()
    hop: float = 0  # the part of the latency that each round has
    cables: float = 0  # and the part of that which a fabric adds itself
    local: Callable[[], list[Flow]] = list  # the flows inside the nodes

    def inside(self, size: float) -> Inside:
        wire = size * _WIRE_BYTES.get(self.protocol, 1)
        return Inside([(source, target, part * wire) for source, target, part in self.local()], size * self.per_byte)

    def phases(self, size: float) -> list[Phase]:
        """The GPUs cannot feed a round faster than the closed form, so that is its floor."""
        start = self.latency - self.hop * sum(each.repeat for each in self.rounds)
        if not self.rounds:
            return [Phase(start + size * self.per_byte)]
        pace = size * self.per_byte / sum(each.load * each.repeat for each in self.rounds)
        wire = size * _WIRE_BYTES[self.protocol]
        phases = [Phase(start)]
        for each in self.rounds:
            sources, targets, parts = zip(*each.flows(), strict=True)
            sizes = [part * wire for part in parts]
            floor = self.cables + each.load * pace
            phases.append(Phase(self.hop - self.cables, sources, targets, sizes, floor, each.repeat))
        return phases


class Algorithms:
    """Those that a group of ranks can choose from."""

    def __init__(self, rails: Rails, ring_latency: float, link_time: float, link_us: float) -> None:
        self._rails = rails
        self._ring_latency = ring_latency
        self._link_time = link_time
        self._cables_us = 2 * link_us
        self._link = rails.node.link_figures() if rails.node.link in links() else None
        # On a mesh, NCCL lays rings through every link.
        self._around = rails.to_peers if self._link and self._link.scaling > 0 else rails.around

    def custom(self, multicast: bool) -> Iterator[Algorithm]:
        """The engines' own all-reduce, in which a GPU reads its peers' memory."""
        link, ranks = self._link, self._rails.ranks
        if link and link.custom_mib and self._rails.nodes == 1:
            latency, limit = link.latency_us + link.rank_us * ranks, link.custom_mib * 2**20
            per_byte = self._per_byte(link, ranks) / link.one_shot_efficiency
            local = partial(self._rails.to_peers, ranks - 1)
            yield Algorithm("one-shot", "", latency * 1e-6, (ranks - 1) * per_byte, limit, local=local)
            latency += link.two_shot_us * self._ring_latency
            in_switch = multicast and link.switch_efficiency and ranks > 2
            share = _switch_share(ranks) if in_switch else 2 * (ranks - 1) / ranks
            per_byte = self._per_byte(link, ranks) / link.two_shot_efficiency
            local = partial(self._rails.to_peers, share)
            yield Algorithm("two-shot", "", latency * 1e-6, share * per_byte, limit, local=local)

    def rings(self, turns: int) -> Iterator[Algorithm]:
        """An all-gather or a reduce-scatter goes round once, and an all-reduce twice."""
        rails = self._rails
        steps, crossings = turns * (rails.ranks - 1), turns * (rails.nodes - 1)
        local = partial(self._around, steps / rails.ranks * (1 - 1 / rails.local if crossings else 1))
        for name, protocol, per_byte in self._inside():
            inside = per_byte * (steps + self._own_part()) / rails.ranks
            if not crossings:
                yield Algorithm("ring", name, (protocol.base_us + steps * protocol.hop_us) * 1e-6, inside, local=local)
                continue
            start_us = protocol.base_us + (steps - crossings) * max(protocol.hop_us, _POSTING_US[name])
            repeat = min(crossings, MOST_ROUNDS)
            part = steps / rails.ranks / repeat
            rounds = [Round(partial(rails.ring, part), part / len(rails.heads), repeat)]
            hop_us = _HIDDEN_HOP_US[name] if rails.local > 1 else nic_protocols()[name].hop_us
            yield self._across("ring", name, start_us, inside, rounds, crossings, hop_us, local)

    def trees(self) -> Iterator[Algorithm]:
        """A chain through each node's GPUs, and two trees of nodes. In one node, a ring is never slower."""
        if self._rails.nodes > 1:
            for name, protocol, per_byte in self._inside():
                start_us = protocol.base_us + 2 * (self._rails.local - 1) * protocol.hop_us
                yield self._tree("tree", name, start_us, 2 * per_byte, 2 - 2 / self._rails.local)

    def in_switch(self) -> Iterator[Algorithm]:
        """NVLink SHARP: the node's switches add up the GPUs' buffers, and multicast the sums."""
        link, local = self._link, self._rails.local
        if link and link.switch_efficiency and local > 2:
            inside = _switch_share(local) * self._per_byte(link, local) / link.switch_efficiency
            if self._rails.nodes == 1:
                # Each GPU's links carry as much, up and down, as if it sent to its neighbour.
                flows = partial(self._around, _switch_share(local))
                yield Algorithm("nvls", "Simple", link.switch_us * 1e-6, inside, local=flows)
            else:
                yield self._tree("nvls-tree", "Simple", link.switch_us, inside, _switch_share(local))

    def all_to_all(self) -> Iterator[Algorithm]:
        """Every rank sends an equal part to each."""
        rails = self._rails

        def part(node: int, target: int) -> float:
            return len(rails.members(node)) / rails.ranks

        rounds = []
        for distances in self._distances():
            flows = partial(rails.shifts, distances, part)
            even = len(distances) * rails.sharing() / rails.nodes
            rounds.append(Round(flows, rails.busiest(flows()) if rails.ranks % rails.local else even))
        # Data for another rail first crosses the node, to the GPU on that rail.
        inside = (rails.local - 1 + self._own_part()) / rails.local
        return self.sends("pairwise", rails.local, inside, rounds, partial(rails.to_peers, 1 - 1 / rails.local))

    def all_to_all_v(self, sizes: Sequence[Sequence[float]]) -> Iterator[Algorithm]:
        """The sizes are in the algorithm, so its buffer is of one byte."""
        rails, gpus = self._rails, self._rails.node.gpus
        sent, received = [0.0] * rails.ranks, [0.0] * rails.ranks
        gathered = [[0.0] * rails.ranks for _ in range(rails.nodes)]
        relayed: dict[tuple[int, int], float] = {}
        for source, row in enumerate(sizes):
            members = rails.members(source // gpus)
            for target, size in enumerate(row):
                gathered[source // gpus][target] += size
                relay = members[target % gpus % len(members)]
                over_link = size * self._own_part() if relay == source else size
                sent[source] += over_link
                received[relay] += over_link
                relayed[source, relay] = relayed.get((source, relay), 0) + size
        rounds = []
        for distances in self._distances():
            if flows := rails.shifts(distances, lambda node, target: gathered[node][target]):
                rounds.append(Round(flows.copy, rails.busiest(flows)))
        near = [(source, relay, size) for (source, relay), size in relayed.items() if size and source != relay]
        return self.sends("pairwise", rails.local, max(*sent, *received), rounds, near.copy)

    def sends(
        self, name: str, local: int, inside: float, rounds: list[Round], near: Callable[[], list[Flow]]
    ) -> Iterator[Algorithm]:
        """Point to point. Among `local` GPUs of a node, the busiest link has the share `inside` of the buffer."""
        for key, protocol, per_byte in self._protocols(local, sends=True):
            start_us = protocol.base_us + (local - 1) * protocol.hop_us
            if rounds:
                hop_us = nic_protocols()[key].hop_us
                yield self._across(
                    name, key, start_us, inside * per_byte, rounds, len(rounds), hop_us, near, fills=False
                )
            else:
                yield Algorithm(name, key, start_us * 1e-6, inside * per_byte, local=near)

    def _distances(self) -> list[range]:
        nodes = self._rails.nodes
        width = max(_PEER_NODES, ceil(nodes / MOST_ROUNDS))
        return [range(first, min(first + width, nodes)) for first in range(1, nodes, width)]

    def _tree(self, name: str, protocol: str, start_us: float, inside: float, sent: float) -> Algorithm:
        """Chunks are pipelined, so every edge is busy in each round. Each tree has half of the buffer."""
        rails = self._rails
        levels = ceil(log2(rails.nodes))
        part = 0.5 / levels
        load = part * min(2, rails.nodes - 1) / len(rails.heads)
        rounds = [Round(partial(rails.trees, part, up), load, levels) for up in (True, False)]
        hop_us, local = nic_protocols()[protocol].hop_us, partial(self._around, sent)
        return self._across(name, protocol, start_us, inside, rounds, 2 * levels, hop_us, local)

    def _across(
        self,
        name: str,
        protocol: str,
        start_us: float,
        inside: float,
        rounds: list[Round],
        hops: int,
        hop_us: float,
        local: Callable[[], list[Flow]],
        fills: bool = True,
    ) -> Algorithm:
        """The stages inside and between nodes make a pipeline, which `fills` first. The slower one sets the pace."""
        node, nic = self._rails.node, nic_protocols()[protocol]
        if node.nics == 0:
            raise InputError("node: the ranks span several nodes, which have no NIC. Raise node.nics or node.gpus.")
        rate = node.nic_gbps * 1e9 / 8 * NIC_EFFICIENCY * nic.efficiency
        if nic.most_gb_s:
            rate = min(rate, nic.most_gb_s * 1e9 / len(self._rails.heads))
        between = sum(each.load * each.repeat for each in rounds) / rate
        crossing = hops * (hop_us - _CABLES_US + self._cables_us) * 1e-6
        filling_us = nic.base_us * min(self._rails.local, _LONGEST_CHAIN) if fills else 0
        latency = (start_us + filling_us) * 1e-6 + crossing
        hop = crossing / sum(each.repeat for each in rounds)
        return Algorithm(name, protocol, latency, max(inside, between), inf, rounds, hop, self._cables_us * 1e-6, local)

    def _inside(self) -> list[tuple[str, Protocol, float]]:
        return self._protocols(self._rails.local, sends=False)

    def _protocols(self, local: int, sends: bool) -> list[tuple[str, Protocol, float]]:
        """Each with its seconds for a byte on a link inside the node."""
        link = self._link
        if link is None or local == 1:
            return [(name, Protocol(_LAUNCH_US, 0, 1), 0) for name in _WIRE_BYTES if not (sends and name == "LL128")]
        per_byte = self._per_byte(link, local) / link.efficiency
        return [(name, each, per_byte / each.efficiency) for name, each in (link.sends if sends else link.ring).items()]

    def _per_byte(self, link: Link, local: int) -> float:
        return float(self._link_time / (link.bandwidth_gb_s * 1e9 * (local - 1) ** link.scaling))

    def _own_part(self) -> float:
        return self._link.own_part if self._link else 0


def _switch_share(ranks: int) -> float:
    """A GPU sends its whole buffer to be added up, then its part of the sums to be multicast."""
    return (ranks + 1) / ranks
