"""Replicas in order of cost, so that a router need not score them all.

A set of replicas is an int with a bit for each one's number. Sets of a thousand then meet in one operation.
"""

from bisect import bisect_left
from math import inf
from typing import Final

_LOOK_UPS_A_STEP: Final = 8  # so many replicas are looked up in the time that it takes to meet two sets


def only(number: int) -> int:
    return 1 << number


def _numbers(replicas: int) -> list[int]:
    numbers = []
    data: bytes = replicas.to_bytes((replicas.bit_length() + 7) >> 3, "little")
    for at in range(len(data)):
        byte, number = data[at], at << 3
        while byte:
            if byte & 1:
                numbers.append(number)
            byte >>= 1
            number += 1
    return numbers


class Cheapest:
    """The set of replicas that share the lowest cost offered so far."""

    def __init__(self) -> None:
        self.replicas = 0
        self.cost = inf

    def offer(self, replicas: int, cost: float) -> None:
        if cost == self.cost:
            self.replicas |= replicas
        elif cost < self.cost and replicas:
            self.cost = cost
            self.replicas = replicas


class Ranking:
    def __init__(self) -> None:
        self.costs: list[float] = []  # rising, each once
        self.replicas: list[int] = []  # the set at each of them
        self._cost_of: dict[int, float] = {}

    def place(self, number: int, cost: float) -> None:
        self.remove(number)
        self._cost_of[number] = cost
        at = bisect_left(self.costs, cost)
        if at < len(self.costs) and self.costs[at] == cost:
            self.replicas[at] |= only(number)
        else:
            self.costs.insert(at, cost)
            self.replicas.insert(at, only(number))

    def remove(self, number: int) -> None:
        cost = self._cost_of.pop(number, None)
        if cost is None:
            return
        at = bisect_left(self.costs, cost)
        self.replicas[at] ^= only(number)
        if not self.replicas[at]:
            self.costs.pop(at)
            self.replicas.pop(at)

    def cheapest(self, among: int, floor: float = -inf) -> Cheapest:
        """None of them costs less than `floor`. A large set is soon met from the top, and a small one is looked up."""
        found = Cheapest()
        count = among.bit_count()
        if count * count <= _LOOK_UPS_A_STEP * len(self.costs):
            lowest = inf
            for number in _numbers(among):
                lowest = min(lowest, self._cost_of[number])
            floor = lowest
        for at in range(bisect_left(self.costs, floor), len(self.costs)):
            found.offer(self.replicas[at] & among, self.costs[at])
            if found.replicas:
                break
        return found


class Matches:
    """Shares a set of replicas out by how much of a prompt they have."""

    def __init__(self, among: int) -> None:
        self._levels: list[tuple[int, int]] = []
        self._left = among

    def add(self, tokens: int, replicas: int) -> None:
        """Call for the longest match first."""
        new = replicas & self._left
        if new:
            self._left ^= new
            self._levels.append((tokens, new))

    def levels(self) -> list[tuple[int, int]]:
        """(tokens, set), down to those that have none of it."""
        self.add(0, self._left)
        return self._levels
