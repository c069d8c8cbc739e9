"""Routers that do not look at the prompt."""

from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.ranking import Ranking
from dryserve.workload.request import Request


class RoundRobin(Router):
    def __init__(self) -> None:
        super().__init__(False)
        self._turn = 0

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        if self._turn >= len(replicas):
            self._turn = 0
        self._turn += 1
        return replicas[self._turn - 1]


class AtRandom(Router):
    def __init__(self, dice: Dice) -> None:
        super().__init__(False)
        self._dice = dice

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        return self._dice.among(replicas)


class LeastLoaded(Router):
    def __init__(self, dice: Dice) -> None:
        super().__init__(True)
        self._dice = dice
        self._loads = Ranking()

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        return self._take(self._least_loaded())

    def joined(self, replica: Replica) -> None:
        super().joined(replica)
        self._loads.place(replica.number, 0.0)

    def ended(self, request: Request, replica: Replica) -> None:
        if self.serves(replica):
            self._loads.place(replica.number, float(replica.load))

    def left(self, replica: Replica) -> None:
        super().left(replica)
        self._loads.remove(replica.number)

    def _least_loaded(self) -> int:
        return self._dice.number_in(self._loads.replicas[0])

    def _take(self, number: int) -> Replica:
        replica = self.by_number[number]
        self._loads.place(number, float(replica.load + 1))
        return replica


class PowerOfTwo(Router):
    def __init__(self, dice: Dice) -> None:
        super().__init__(True)
        self._dice = dice

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        if len(replicas) == 1:
            return replicas[0]
        first = self._dice.below(len(replicas))
        second = self._dice.below(len(replicas) - 1)
        one, other = replicas[first], replicas[second + 1 if second >= first else second]
        return other if other.load < one.load else one
