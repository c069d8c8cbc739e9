"""A wire that also has the links inside each node, as a network for each."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from dryserve.network.base import Network
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.scale_up import Wiring
from dryserve.network.layer import Flows
from dryserve.network.repeats import Repeats
from dryserve.network.shared.sites import Near
from dryserve.network.shared.usage import busiest_links, routed_bytes
from dryserve.network.shared.wire import Wire
from dryserve.network.topologies.scale_up import scale_up_network
from dryserve.units import MIB, NEVER

_LATENESS = 256  # an end is noticed after no more than the transfer's duration over this
_FLUID_BYTES = MIB


class _Transfer:
    def __init__(self, number: int, start: int, floor: int, parts: int) -> None:
        self.number = number
        self.start = start
        self.floor = floor
        self.parts = parts  # the networks that it is still on


class DomainWire(Wire):
    """The networks share no link, and none can be turned back, so those that are busy advance in step."""

    def __init__(self, network: Network, fabric: Fabric, wiring_of: Callable[[int], Wiring]) -> None:
        super().__init__(network, fabric.background)
        self._model = fabric.chosen_model
        self._wiring_of = wiring_of
        self._domains: dict[int, Network] = {}
        self._busy: dict[int, dict[int, _Transfer]] = {}  # by node, then by that network's number for it
        self._far: dict[int, _Transfer] = {}
        self._transfers: dict[int, _Transfer] = {}
        self._numbers = count(1)

    def start(
        self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float], near: Sequence[Near], floor: int
    ) -> int:
        transfer = _Transfer(next(self._numbers), self.now, floor - self._skipped, len(near) + bool(len(sizes)))
        self._transfers[transfer.number] = transfer
        if len(sizes):
            self._far[super().start(sources, targets, sizes, (), floor)] = transfer
        for one in near:
            if one.node not in self._domains:
                self._domains[one.node] = _domain(self._wiring_of(one.node), self._model)
            domain = self._domains[one.node]
            if one.node not in self._busy:
                domain.run_until(self.now)
                self._busy[one.node] = {}
            self._busy[one.node][domain.start_many(one.sources, one.targets, one.sizes, self.now)] = transfer
        return transfer.number

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        last = limit - self._skipped if limit < NEVER else NEVER
        while True:
            ended = []
            for transfer in self._advance(last):
                transfer.parts -= 1
                if not transfer.parts:
                    ended.append(self._transfers.pop(transfer.number).number)
            if ended or self.now >= last:
                return self.now + self._skipped, ended

    def _advance(self, last: int) -> list[_Transfer]:
        """Returns a transfer for each of its parts that has ended."""
        if not self._busy:
            return self._run_far(last)
        if len(self._busy) == 1 and not (self._far or self.streams):
            (node,) = self._busy
            until, parts = self._run_near(node, last)
        else:
            until, parts = min(self._horizon(), last), []
            for node in list(self._busy):
                reached = -1
                while reached < until and node in self._busy:
                    reached, ended = self._run_near(node, until)
                    parts += ended
        parts += self._run_far(until)
        while self.now < until:
            parts += self._run_far(until)
        return parts

    def _horizon(self) -> int:
        """Nothing ends before the next event, and nothing follows from an end before its floor."""
        event = min(self.network.next_event(), *(self._domains[node].next_event() for node in self._busy))
        if self._due:
            event = min(event, self._due[0][0])
        now = self.now
        return max(event, min(max(one.floor, now + (now - one.start) // _LATENESS) for one in self._transfers.values()))

    def _run_far(self, until: int) -> list[_Transfer]:
        ended = super().run_until(until + self._skipped if until < NEVER else NEVER)[1]
        return [self._far.pop(number) for number in ended]

    def _run_near(self, node: int, until: int) -> tuple[int, list[_Transfer]]:
        reached, ended = self._domains[node].run_until(until)
        parts = [self._busy[node].pop(number) for number in ended]
        if not self._busy[node]:
            del self._busy[node]
        return reached, parts

    def busiest(self, totals: dict[tuple[int, int, int], float], seconds: float) -> list[dict[str, Any]]:
        """Each node's busiest links, from the bytes by node and pair of GPUs."""
        by_node: dict[int, list[tuple[int, int, float]]] = {}
        for (node, source, target), size in totals.items():
            by_node.setdefault(node, []).append((source, target, size))
        links = []
        for node, flows in sorted(by_node.items()):
            wiring = self._wiring_of(node)
            topology, network = scale_up_network(wiring, wiring.gpus, "flow")
            carried = routed_bytes(network, *map(np.array, zip(*flows, strict=True)))
            real = carried if wiring.switch_links else carried[: topology.hosts]
            links += busiest_links(topology, real, seconds, f"node {node}, ")
        return links


class _Fluid:
    """Packets that have a node's links to themselves take the time of a fluid, once there are many."""

    def __init__(self, wiring: Wiring) -> None:
        self._network = scale_up_network(wiring, wiring.gpus, "flow")[1]
        self._now = 0

    def duration(self, flows: Flows) -> int | None:
        if np.sum(flows[2]) < _FLUID_BYTES:
            return None
        start = self._now
        self._network.start_many(*flows, start)
        self._now = self._network.run_until(NEVER)[0]
        return self._now - start


def _domain(wiring: Wiring, model: str) -> Network:
    network = scale_up_network(wiring, wiring.gpus, model)[1]
    return Repeats(network, _Fluid(wiring).duration if model == "packet" else None)
