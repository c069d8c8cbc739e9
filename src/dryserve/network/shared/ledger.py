"""What crossed the fabric in a run, simulated or reused."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dryserve.network.collectives.exchange import Use
from dryserve.network.flow.model import FlowNetwork
from dryserve.network.shared.sites import Job, Near, Site
from dryserve.network.shared.usage import routed_bytes
from dryserve.network.topologies.clos import Topology


class _Kind:
    """Within a kind, bytes and the closed form rise together, so its shortest and longest stand for them all."""

    def __init__(self, site: Site, use: Use) -> None:
        self.site = site
        self.shortest = self.longest = use
        self.count = 0
        self.seconds = 0.0

    def weighted(self) -> list[tuple[Use, float]]:
        low, high = self.shortest.exchange.seconds, self.longest.exchange.seconds
        long = (self.seconds - self.count * low) / (high - low) if high > low else 0
        return [(use, weight) for use, weight in ((self.shortest, self.count - long), (self.longest, long)) if weight]


def _add_near(totals: defaultdict[tuple[int, int, int], float], near: Sequence[Near], times: float) -> None:
    for node, sources, targets, sizes in near:
        for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
            totals[node, source, target] += size * times


class Ledger:
    """Times are picoseconds, summed over replicas and stages."""

    def __init__(self) -> None:
        self.simulated = self.exchanges = 0
        self.stepping = 0
        self.exposed = 0  # in exchanges that no compute hid
        self.closed_form = 0  # what that would have been on idle links
        self._kinds: dict[Hashable, _Kind] = {}
        self._pairs: defaultdict[tuple[int, int], float] = defaultdict(float)
        self._near: defaultdict[tuple[int, int, int], float] = defaultdict(float)

    def add_job(self, job: Job, duration: int) -> None:
        self.stepping += duration
        self.exposed += duration - job.gap * len(job.order) - job.last_gap
        self.exchanges += len(job.order)
        for use, count, closed, cover in zip(job.step.uses, job.counts, job.closed, job.covers, strict=True):
            self.exposed -= count * cover
            self.closed_form += count * max(closed - cover, 0)
            key, seconds = (job.site.number, use.exchange.kind, use.exchange.layer, use.groups), use.exchange.seconds
            kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind(job.site, use))
            kind.count += count
            kind.seconds += count * seconds
            if seconds < kind.shortest.exchange.seconds:
                kind.shortest = use
            elif seconds > kind.longest.exchange.seconds:
                kind.longest = use

    def add_flows(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float]) -> None:
        for source, target, size in zip(sources, targets, sizes, strict=True):
            self._pairs[source, target] += size

    def add_near(self, near: Sequence[Near]) -> None:
        _add_near(self._near, near, 1)

    def near_bytes(self) -> dict[tuple[int, int, int], float]:
        """By node, and the GPUs in it that send and receive."""
        totals = self._near.copy()
        for kind in self._kinds.values():
            for use, weight in kind.weighted():
                for burst in kind.site.bursts(use.exchange, use.groups, 0):
                    _add_near(totals, burst.near, weight * burst.repeat)
        return totals

    def link_bytes(self, topology: Topology, others: list[tuple[int, int, float]]) -> list[float]:
        """Payload, with that of `others`: their sources, targets and bytes."""
        flows = others + [(*pair, size) for pair, size in self._pairs.items()]
        columns: list[Any] = [tuple(map(np.array, zip(*flows, strict=True)))] if flows else []
        for kind in self._kinds.values():
            for use, weight in kind.weighted():
                for burst in kind.site.bursts(use.exchange, use.groups, 0):
                    if len(burst.sizes):
                        columns.append((burst.sources, burst.targets, burst.sizes * weight * burst.repeat))
        if not columns:
            return []
        sources, targets, sizes = map(np.concatenate, zip(*columns, strict=True))
        pairs, places = np.unique(sources * topology.hosts + targets, return_inverse=True)
        return routed_bytes(
            FlowNetwork(topology), pairs // topology.hosts, pairs % topology.hosts, np.bincount(places, sizes)
        )
