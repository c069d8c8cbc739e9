"""A fabric that limits only at its ports, each of which its transfers share equally."""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import ceil
from typing import Final

from dryserve.network.base import Network
from dryserve.units import NEVER

_LEAST_ROOM: Final = 64


class _Transfer:
    def __init__(self, number: int, source: int, target: int, size: float) -> None:
        self.number = number
        self.source = source
        self.target = target
        self.left = size  # as of `rated_at`
        self.rated_at = 0
        self.rate = 0.0
        self.end = NEVER


class SharedPorts(Network):
    """`rate` gives a port's bytes a picosecond. `latency` is added to every transfer."""

    def __init__(self, rate: Callable[[int], float], latency: int) -> None:
        self._rate = rate
        self._latency = latency
        self._users: dict[int, dict[_Transfer, None]] = {}  # by port
        self._ends: list[tuple[int, int, _Transfer]] = []  # a heap, with some that have moved since
        self._room = _LEAST_ROOM  # past which those are dropped
        self._arriving: deque[tuple[int, int]] = deque()
        self._started = 0

    def start(self, source: int, target: int, size: float, now: int) -> int:
        self._started += 1
        transfer = _Transfer(self._started, source, target, size)
        for port in (source, target):
            self._users.setdefault(port, {})[transfer] = None
        self._share([source, target], now)
        return self._started

    def next_event(self) -> int:
        return min(self._next_sent(), self._arriving[0][0]) if self._arriving else self._next_sent()

    def advance(self, until: int) -> list[int]:
        freed = []
        while self._next_sent() <= until and self._ends:
            transfer = heappop(self._ends)[2]
            transfer.end = NEVER
            for port in (transfer.source, transfer.target):
                self._users[port].pop(transfer, None)
                freed.append(port)
            self._arriving.append((until + self._latency, transfer.number))
        self._share(freed, until)
        ended = []
        while self._arriving and self._arriving[0][0] <= until:
            ended.append(self._arriving.popleft()[1])
        return ended

    def _next_sent(self) -> int:
        ends = self._ends
        while ends and ends[0][2].end != ends[0][0]:
            heappop(ends)
        return ends[0][0] if ends else NEVER

    def _share(self, ports: list[int], now: int) -> None:
        """Only transfers at the ports whose users have changed get a new rate."""
        for port in dict.fromkeys(ports):
            for transfer in self._users[port]:
                rate = min(self._port_share(transfer.source), self._port_share(transfer.target))
                if rate != transfer.rate:
                    if now > transfer.rated_at and transfer.rate:
                        transfer.left = max(transfer.left - transfer.rate * float(now - transfer.rated_at), 0.0)
                    transfer.rate, transfer.rated_at = rate, now
                    transfer.end = now + ceil(transfer.left / rate)
                    heappush(self._ends, (transfer.end, transfer.number, transfer))
        if len(self._ends) > self._room:
            self._ends = sorted([entry for entry in self._ends if entry[2].end == entry[0]])
            self._room = 2 * len(self._ends) + _LEAST_ROOM

    def _port_share(self, port: int) -> float:
        return self._rate(port) / len(self._users[port])
