"""Replicas in order of cost, so that a router need not score them all.

A set of replicas is an int with a bit for each one's number. Sets of a thousand then meet in one operation.
"""

from bisect import bisect_left, insort
from math import inf


def only(number: int) -> int:
    return 1 << number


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
        self.replicas: dict[float, int] = {}  # the set at each cost
        self._cost_of: dict[int, float] = {}

    def place(self, number: int, cost: float) -> None:
        self.remove(number)
        self._cost_of[number] = cost
        others = self.replicas.get(cost, 0)
        self.replicas[cost] = others | only(number)
        if not others:
            insort(self.costs, cost)

    def remove(self, number: int) -> None:
        cost = self._cost_of.pop(number, None)
        if cost is None:
            return
        others = self.replicas.pop(cost) ^ only(number)
        if others:
            self.replicas[cost] = others
        else:
            del self.costs[bisect_left(self.costs, cost)]

    def cheapest(self, among: int, floor: float = -inf) -> Cheapest:
        """None of them costs less than `floor`. A large set is soon met from the top, and a small one is looked up."""
        found = Cheapest()
        count = among.bit_count()
        if count * count <= len(self.costs):
            while among:
                number = among.bit_length() - 1
                among ^= only(number)
                found.offer(only(number), self._cost_of[number])
            return found
        for at in range(bisect_left(self.costs, floor), len(self.costs)):
            found.offer(self.replicas[self.costs[at]] & among, self.costs[at])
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
