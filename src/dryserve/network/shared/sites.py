"""The GPUs of one pipeline stage as the fabric sees them, and the part of a step that runs there."""

from collections import deque
from collections.abc import Hashable
from functools import cache, lru_cache
from math import log2
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryserve.network.collectives.exchange import Exchange, Use
from dryserve.network.keys.scale_up import Wiring
from dryserve.network.shared.samples import Samples
from dryserve.units import SECOND, US

HAND_OFF = "hand-off"
DRAWS = 16  # ways to route tokens to experts, which a site takes in turn


class Near(NamedTuple):
    """Flows between GPUs of one node."""

    node: int
    sources: Any
    targets: Any
    sizes: Any


class Burst(NamedTuple):
    """A phase between hosts, in picoseconds."""

    wait: int
    sources: Any
    targets: Any
    sizes: Any
    floor: int
    repeat: int
    bytes: float
    near: tuple[Near, ...] = ()

    def part(self, share: float) -> "Burst":
        wait, floor = round(self.wait * share), round(self.floor * share)
        near = tuple(one._replace(sizes=one.sizes * share) for one in self.near)
        return self._replace(wait=wait, sizes=self.sizes * share, floor=floor, bytes=self.bytes * share, near=near)


def by_node(nodes: Any, sources: Any, targets: Any, sizes: Any) -> tuple[Near, ...]:
    masks = {node: nodes == node for node in np.unique(nodes).tolist()}
    return tuple(Near(node, sources[mask], targets[mask], sizes[mask]) for node, mask in masks.items())


class Site:
    """`hosts` and `nodes` are those of each rank, followed by the next stage's. So are `gpus`, which are given where
    the links inside a node are simulated, with their `wiring`."""

    def __init__(self, number: int, hosts: list[int], nodes: list[int], following: "Site | None") -> None:
        self.number = number
        self.hosts: NDArray[np.int64] = np.array(hosts, np.int64)
        self.following = following
        self.neighbours: list[Site] = []  # that share a link with it
        self.noisy = False  # whether one exchange says little of the next, for background flows or a transport's state
        self.disturbers = 0  # transfers and neighbours' samples under way on its links
        self.queue: deque[Job] = deque()
        self.job: Job | None = None
        self.free_at = 0
        self.load = (0, 0)  # of its job, as neighbours see it
        self.samples: dict[Hashable, Samples] = {}
        self.draws = 0
        self.gpus: NDArray[np.int64] = np.array([], np.int64)
        self.wiring: Wiring | None = None
        self._nodes = np.array(nodes, np.int64)
        self.bursts = lru_cache(maxsize=64)(self._bursts)

    def company(self) -> tuple[int, int]:
        """The neighbours' load in coarse steps: how much of the time they exchange, and their longest exchange."""
        if not self.neighbours:
            return 0, 0
        busy, longest = zip(*(one.load for one in self.neighbours), strict=True)
        return round(2 * log2(1 + sum(busy))), max(longest)

    def _bursts(self, exchange: Exchange, groups: int, draw: int) -> list[Burst]:
        first = np.arange(groups)[:, None] * exchange.ranks
        bursts = []
        for phase in exchange.phases(draw):
            sources, targets = (
                (first + np.asarray(ranks, np.int64)).ravel() for ranks in (phase.sources, phase.targets)
            )
            remote = self._nodes[sources] != self._nodes[targets]
            sizes = np.tile(np.asarray(phase.sizes, float), groups)[remote]
            hosts = self.hosts[sources[remote]], self.hosts[targets[remote]]
            wait, floor = round(phase.wait * SECOND), round(phase.floor * SECOND)
            bursts.append(Burst(wait, *hosts, sizes, floor, phase.repeat, float(sizes.sum())))
        return bursts if self.wiring is None else self._with_near(bursts, exchange, first, self.wiring)

    def _with_near(self, bursts: list[Burst], exchange: Exchange, first: Any, wiring: Wiring) -> list[Burst]:
        """Flows inside the nodes run beside those between them, or else in the time that the bytes take."""
        flows, seconds = exchange.inside()
        if not len(flows):
            return bursts
        table = np.asarray(flows, float)
        sources, targets = ((first + table[:, end].astype(np.int64)).ravel() for end in (0, 1))
        sizes = np.tile(table[:, 2], len(first))
        kept = (self._nodes[sources] == self._nodes[targets]) & (sizes > 0)
        nodes, sizes = self._nodes[sources[kept]], sizes[kept]
        sources, targets = self.gpus[sources[kept]], self.gpus[targets[kept]]
        if not exchange.crosses_nodes:
            (whole,) = bursts
            floor = min(round(seconds * SECOND + wiring.flight_us * US), whole.wait)
            lost = seconds * (wiring.slowdown(sources.tolist(), targets.tolist()) - 1)
            bursts = [whole._replace(wait=whole.wait - floor, floor=floor + round(lost * SECOND))]
        total = sum(one.floor * one.repeat for one in bursts)
        for at, one in enumerate(bursts):
            if one.floor:
                parts = sizes * (one.floor / total)
                near = by_node(nodes, sources, targets, parts)
                bursts[at] = one._replace(near=near, bytes=one.bytes + float(parts.sum()))
        return bursts


class Step(NamedTuple):
    number: int
    uses: list[Use]  # those on simulated links
    duration: int
    stages: int


class Job:
    """A stage's share of a step: exchanges in turn, each after an equal `gap` of other work, and one gap more."""

    def __init__(self, step: Step, stage: int, site: Site, ready_at: int) -> None:
        self.step = step
        self.stage = stage
        self.site = site
        self.ready_at = ready_at
        uses, stages = step.uses, step.stages
        self.counts = tuple(
            int(stage + 1 < stages)
            if use.exchange.name == HAND_OFF
            else use.count * (stage + 1) // stages - use.count * stage // stages
            for use in uses
        )
        self.order = _order(self.counts, tuple(use.exchange.name == HAND_OFF for use in uses))
        self.covers = [round(use.cover * SECOND) for use in uses]
        self.closed = [round(use.exchange.seconds * SECOND) for use in uses]
        slots = [max(pair) for pair in zip(self.closed, self.covers, strict=True)]
        rest = max(step.duration - sum(use.count * slot for use, slot in zip(uses, slots, strict=True)), 0)
        rest = rest // stages + (0 if stage else rest % stages)
        self.gap = rest // (len(self.order) + 1)
        self.last_gap = rest - self.gap * len(self.order)
        self.at = 0  # the exchange that is next or under way
        self.since = 0  # when the gap before it began
        self.samples: list[Samples] = []
        self.company = (-1, -1)
        self.reused: list[int] | None = None  # while it skips ahead: the time of each use
        self.sampling = False
        self.turn = 0  # a timer that was set in an earlier turn is void

    def load(self) -> tuple[int, int]:
        busy = sum(count * time for count, time in zip(self.counts, self.closed, strict=True))
        share = busy / max(busy + self.gap * len(self.order), 1)
        return 1 + round(8 * share), max(self.closed, default=0).bit_length() // 2


@cache
def _order(counts: tuple[int, ...], last: tuple[bool, ...]) -> tuple[int, ...]:
    """Each use's turns are spread evenly over the step, as its layers are. What happens once comes at the end."""
    places = [
        (1 + last[use] if count == 1 else (turn + 0.5) / count, use)
        for use, count in enumerate(counts)
        for turn in range(count)
    ]
    return tuple(use for _, use in sorted(places))
