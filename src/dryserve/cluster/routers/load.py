"""Routers that do not look at the prompt."""

from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Cheapest, Dice
from dryserve.workload.request import Request


def least_loaded(replicas: list[Replica], dice: Dice) -> Replica:
    least = Cheapest()
    for replica in replicas:
        least.offer(replica, float(replica.load))
    return dice.among(least.replicas)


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

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        return least_loaded(replicas, self._dice)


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
