"""Collectives among a group of GPUs, each run by the algorithm and protocol that take the least time on idle links."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import inf, log2

from dryserve.catalog.hardware import Node
from dryserve.network.collectives.algorithms import NIC_EFFICIENCY, Algorithm, Algorithms, Round
from dryserve.network.collectives.exchange import Exchange, Inside, Phase
from dryserve.network.collectives.rails import Rails

_ALONE = [Algorithm("none", "", 0, 0)]


class Collective(Exchange):
    """`shape` tells apart those of one name and size whose flows differ."""

    def __init__(self, name: str, ranks: int, choices: Iterable[Algorithm], size: float, shape: int = 0) -> None:
        least = inf
        for choice in choices:
            seconds = choice.latency + size * choice.per_byte
            if seconds < least and size < choice.limit:
                least, algorithm = seconds, choice
        self.name = name
        self.ranks = ranks
        self.size = size
        self.seconds = least
        self.algorithm: Algorithm = algorithm
        self.crosses_nodes = bool(algorithm.rounds)
        self.kind = name, ranks, algorithm.name, algorithm.protocol, _octave(size), shape

    def phases(self, draw: int) -> list[Phase]:
        return self.algorithm.phases(self.size)

    def inside(self) -> Inside:
        return self.algorithm.inside(self.size)


class Collectives:
    """Over `ranks` GPUs, which fill one node before the next. Sizes are in bytes.

    `ring_latency` is a factor on what a second shot adds to a latency, and `link_time` on the bytes inside a node.
    `link_us` is the delay of one cable. `custom` allows the engines' own all-reduce, and `multicast` lets that one add
    up in the switches.
    """

    def __init__(
        self,
        node: Node,
        ranks: int,
        ring_latency: float = 1,
        link_time: float = 1,
        link_us: float = 1,
        custom: bool = True,
        multicast: bool = True,
    ) -> None:
        self._rails = Rails(node, ranks)
        self._ranks = ranks
        self._custom = custom
        self._multicast = multicast
        self._algorithms = Algorithms(self._rails, ring_latency, link_time, link_us)
        self._hand_offs: dict[int, list[Algorithm]] = {}
        # Not lazy, so that a group whose nodes cannot reach each other is refused at once.
        self._one_turn = self._choices(self._algorithms.rings(turns=1))

    def all_reduce(self, size: float) -> Collective:
        return Collective("all-reduce", self._ranks, self._reductions, size)

    def all_gather(self, size: float) -> Collective:
        """`size` is that of the gathered result."""
        return Collective("all-gather", self._ranks, self._one_turn, size)

    def reduce_scatter(self, size: float) -> Collective:
        """`size` is that of one rank's input."""
        return Collective("reduce-scatter", self._ranks, self._one_turn, size)

    def all_to_all(self, size: float) -> Collective:
        """`size` is what one rank sends to all the ranks, itself included."""
        return Collective("all-to-all", self._ranks, self._pairwise, size)

    def all_to_all_v(self, sizes: Sequence[Sequence[float]] | Callable[[int, int], float]) -> Collective:
        """From a matrix or a function of what each rank sends to each. Its price reads every pair."""
        ranks = range(self._ranks)
        matrix = [[sizes(source, target) for target in ranks] for source in ranks] if callable(sizes) else sizes
        choices = self._choices(self._algorithms.all_to_all_v(matrix))
        totals = (*map(sum, matrix), *map(sum, zip(*matrix, strict=True)))
        return Collective("all-to-all-v", self._ranks, choices, 1, hash(tuple(map(_octave, totals))))

    def hand_off(self, size: float, stage: int = 0) -> Collective:
        """From pipeline stage `stage` to the next. Each has `ranks` GPUs, which send a part of `size` each.

        The exchange's rank 0 is the first of `stage`, which need not be the first of its node.
        """
        first = stage * self._ranks % self._rails.node.gpus
        if first not in self._hand_offs:
            self._hand_offs[first] = self._plan_hand_off(first)
        return Collective("hand-off", 2 * self._ranks, self._hand_offs[first], size, first)

    def _plan_hand_off(self, first: int) -> list[Algorithm]:
        ranks, gpus = self._ranks, self._rails.node.gpus
        leaving = [rank for rank in range(ranks) if (first + rank) % gpus + ranks >= gpus]
        flows = [(rank, rank + ranks, 1 / ranks) for rank in leaving]
        load = self._rails.busiest((first + source, first + target, part) for source, target, part in flows)
        local = 1 if len(leaving) == ranks else 2
        # Which pairs share a node differs from stage to stage, so all are named.
        pairs = [(rank, rank + ranks, 1 / ranks) for rank in range(ranks)]
        rounds = [Round(flows.copy, load)] if flows else []
        return list(self._algorithms.sends("send", local, 1 / ranks, rounds, pairs.copy))

    @cached_property
    def _reductions(self) -> list[Algorithm]:
        each = self._algorithms
        kinds = (
            each.custom(self._multicast) if self._custom else (),
            each.rings(turns=2),
            each.trees(),
            each.in_switch(),
        )
        return self._choices(algorithm for kind in kinds for algorithm in kind)

    @cached_property
    def _pairwise(self) -> list[Algorithm]:
        return self._choices(self._algorithms.all_to_all())

    def _choices(self, algorithms: Iterable[Algorithm]) -> list[Algorithm]:
        return list(algorithms) if self._ranks > 1 else _ALONE


def nic_rate(node: Node) -> float:
    """Payload bytes a second over all the NICs of one node."""
    return node.nics * node.nic_gbps * 1e9 / 8 * NIC_EFFICIENCY


def _octave(size: float) -> int:
    """In halves."""
    return round(2 * log2(size + 1))
