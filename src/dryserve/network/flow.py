"""The flow model: payload as a fluid, at max-min fair rates."""

from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from dryserve.network.base import NO_EVENT, Network
from dryserve.network.topology import Topology

_TIE = 1 - 1e-9  # shares that differ by rounding alone are equal


def fair_rates(capacity: NDArray[np.float64], links: NDArray[np.intp], use: NDArray[np.float64]) -> NDArray[np.float64]:
    """Flow `f` puts the share `use[f, i]` of its rate on `links[f, i]`."""
    rates = np.empty(len(links))
    rising = np.arange(len(links))
    spare = capacity.copy()
    while len(rising):
        load = np.bincount(links.ravel(), use.ravel(), len(spare))
        offers = spare[links] / load[links]
        least = offers.min(axis=1)
        # A link is a bottleneck once none of its flows is held lower elsewhere, so many settle in a round.
        held_elsewhere = np.zeros(len(spare), bool)
        held_elsewhere[links[least[:, None] < offers * _TIE]] = True
        settled = ~held_elsewhere[links].all(axis=1)
        rates[rising[settled]] = least[settled]
        spare -= np.bincount(links[settled].ravel(), (use[settled] * least[settled, None]).ravel(), len(spare))
        rising, links, use = rising[~settled], links[~settled], use[~settled]
    return rates


class FlowNetwork(Network):
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        # Short routes are padded with a last link that has no limit.
        self._capacity = np.array([*topology.rates, np.inf])
        self._width = 2 + 2 * (topology.spines if topology.sprays else 1)
        self._row = np.dtype(
            [
                ("number", np.int64),
                ("delay", np.int64),
                ("left", float),
                ("rate", float),
                ("links", np.intp, self._width),
                ("use", float, self._width),
            ]
        )
        self._sending = np.empty(0, self._row)
        self._joining: list[tuple[int, int, float, float, list[int], list[float]]] = []
        self._arriving: list[tuple[int, int]] = []
        self._shared_at = 0
        self._next_sent: int | None = NO_EVENT  # None while the rates are out of date
        self._started = 0

    def start(self, source: int, target: int, size: float, now: int) -> int:
        topology = self._topology
        spines = topology.live_spines(source, target)
        if spines and not topology.sprays:
            spines = [topology.hashed_spine(source, target)]
        links, use = [source, topology.hosts + target], [1.0, 1.0]
        for spine in spines:
            links += topology.up(topology.leaf_of[source], spine), topology.down(topology.leaf_of[target], spine)
            use += [1 / len(spines)] * 2
        padding = self._width - len(links)
        links += [len(topology.rates)] * padding
        self._drain(now)
        self._started += 1
        self._joining.append((self._started, topology.delay(source, target), size, 0.0, links, use + [1.0] * padding))
        return self._started

    def next_event(self) -> int:
        sent = self._share()
        return min(sent, self._arriving[0][0]) if self._arriving else sent

    def advance(self, until: int) -> list[int]:
        if self._share() <= until:
            sent = self._time_left() <= until - self._shared_at
            self._drain(until)
            for number, delay in self._sending[["number", "delay"]][sent].tolist():
                heappush(self._arriving, (until + delay, number))
            self._sending = self._sending[~sent]
        ended = []
        while self._arriving and self._arriving[0][0] <= until:
            ended.append(heappop(self._arriving)[1])
        return ended

    def _time_left(self) -> NDArray[np.float64]:
        # Rounded up to a picosecond, but not for the rounding of floats.
        left: NDArray[np.float64] = np.ceil(self._sending["left"] / self._sending["rate"] - 1e-3).clip(0)
        return left

    def _drain(self, now: int) -> None:
        if now > self._shared_at:
            self._share()
            self._sending["left"] -= self._sending["rate"] * float(now - self._shared_at)
            self._shared_at = now
        self._next_sent = None

    def _share(self) -> int:
        """Brings the rates up to date, once for all that start together. Returns when a flow's last byte leaves."""
        if self._next_sent is None:
            if self._joining:
                self._sending = np.concatenate([self._sending, np.array(self._joining, self._row)])
                self._joining = []
            self._sending["rate"] = fair_rates(self._capacity, self._sending["links"], self._sending["use"])
            self._next_sent = self._shared_at + int(self._time_left().min()) if len(self._sending) else NO_EVENT
        return self._next_sent
