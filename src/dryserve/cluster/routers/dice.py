"""A router's random choices."""

from collections.abc import Callable
from random import Random

from mypy_extensions import i64

from dryserve.cluster.routers.base import Replica


class Dice:
    def __init__(self, random: Random) -> None:
        self.uniform: Callable[[], float] = random.random

    def below(self, count: i64) -> i64:
        return 0 if count == 1 else i64(self.uniform() * float(count))

    def among(self, replicas: list[Replica]) -> Replica:
        return replicas[self.below(len(replicas))]

    def number_in(self, replicas: int) -> int:
        """One of a set. It is found by halving: so many of the set have higher numbers."""
        count = replicas.bit_count()
        higher = count - 1 - int(self.below(count))
        number = 0
        while higher:
            half = replicas.bit_length() >> 1
            upper = replicas >> half
            count = upper.bit_count()
            if higher < count:
                replicas = upper
                number += half
            else:
                replicas ^= upper << half
                higher -= count
        return number + replicas.bit_length() - 1
