"""Which rank holds which expert, and so where tokens go."""

from functools import lru_cache
from heapq import heapreplace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryserve.network.moe.maxima import expected_most

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_SAMPLES = 1 << 16
_LAYERS = 31  # orders of the experts, of which the typical one gives its hottest rank the median load


class Router(NamedTuple):
    experts: int
    active: int
    skew: float = 0  # the variance of an expert's load, whose mean is 1
    groups: int = 1
    active_groups: int = 1  # a token's experts all lie in this many groups


class Loads:
    """For each of some targets, the messages that one token is expected to send it."""

    def __init__(self, rates: Floats) -> None:
        self.rates = rates
        self.total = float(rates.sum())
        falling = np.sort(rates)[::-1]
        counts = sorted({min(1 << power, len(rates)) for power in range(len(rates).bit_length() + 1)})
        self._hottest = [(float(falling[:count].mean()), count) for count in counts]

    def busiest(self, tokens: float, copies: int = 1) -> float:
        """The messages expected at the target that gets most: a hot one, or by chance one of many that are less so.

        Each target stands for `copies` alike.
        """
        most = max(expected_most(tokens * rate, count * copies) for rate, count in self._hottest)
        return min(most, tokens * self.total)


class Placement:
    """A typical layer's experts in their slots on the ranks. The copies of an expert share its load equally."""

    def __init__(self, router: Router, ranks: int, node_gpus: int, redundant: int, balanced: bool) -> None:
        self.router = router
        self.ranks = ranks
        self.slots = slots = router.experts + redundant
        rank = np.arange(slots) * ranks // slots
        self._nodes = nodes = -(-ranks // node_gpus)
        self._balanced = balanced
        shares, random = _shares(router), np.random.default_rng(0)
        layers = []
        for order in (random.permutation(shares) for _ in range(_LAYERS)):
            held = self.held(order)
            layers.append((held, order[held] / np.bincount(held)[held]))
        held, load = sorted(layers, key=lambda layer: np.bincount(rank, layer[1]).max())[_LAYERS // 2]
        self.slot_skew = float(np.var(load * slots))
        group = held * router.groups // router.experts
        self.rows = Loads(np.bincount(rank, load, ranks).astype(float) * router.active)
        # These count a token once, however many of its experts are there.
        self.ranks_reached = self._reached(rank, group, load, ranks)
        self.nodes_reached = self._reached(rank // node_gpus, group, load, nodes)

    def held(self, loads: Floats | Indices) -> Indices:
        """The expert in each slot of a layer whose experts have those loads."""
        if not self._balanced:
            return np.arange(self.slots) % len(loads)
        return _balanced(loads.astype(float), self.router.groups, self.ranks, self._nodes, self.slots)

    def _reached(self, target: Indices, group: Indices, load: Floats, targets: int) -> Loads:
        router = self.router
        chosen = router.active_groups / router.groups
        shares = np.bincount(target * router.groups + group, load, targets * router.groups).reshape(targets, -1)
        missed = (1 - (shares / chosen).clip(max=1)) ** router.active
        return Loads(1 - (1 - chosen * (1 - missed)).prod(axis=1))


place = lru_cache(64)(Placement)


def _shares(router: Router) -> Floats:
    """Each expert's share of the load: the quantiles of a gamma distribution."""
    count = router.experts
    if router.skew < 1e-9:
        return np.full(count, 1 / count)
    random = np.random.default_rng(0)
    samples = np.sort(random.gamma(1 / router.skew, size=count * max(1, _SAMPLES // count)))
    shares: Floats = samples.reshape(count, -1).mean(axis=1) + 1e-12
    # A token takes an expert only once, so what the hottest cannot have goes to the others.
    for capped in range(router.active):
        rest = shares[: count - capped]
        rest *= (1 - capped / router.active) / rest.sum()
        if rest[-1] <= 1 / router.active:
            break
        rest[-1] = 1 / router.active
    return shares


def _balanced(shares: Floats, groups: int, ranks: int, nodes: int, slots: int) -> Indices:
    """EPLB's expert for each slot. Where the groups divide among the nodes, each stays whole on one."""
    if groups % nodes or ranks % nodes or slots % ranks:
        groups = nodes = 1
    members = np.arange(len(shares)).reshape(groups, -1)
    held = []
    for on_node in _packed(shares[members].sum(axis=1), nodes).reshape(nodes, -1):
        experts = members[on_node].ravel()
        copies = _copies(shares[experts], slots // nodes)
        loads = np.repeat(shares[experts] / copies, copies)
        held.append(np.repeat(experts, copies)[_packed(loads, ranks // nodes)])
    return np.concatenate(held)


def _copies(shares: Floats, slots: int) -> Indices:
    """Each spare slot goes to the expert whose copies have the most load."""
    copies = np.ones(len(shares), np.intp)
    hottest = sorted((-share, expert) for expert, share in enumerate(shares.tolist()))
    for _ in range(slots - len(shares)):
        expert = hottest[0][1]
        copies[expert] += 1
        heapreplace(hottest, (-shares[expert] / copies[expert], expert))
    return copies


def _packed(loads: Floats, bins: int) -> Indices:
    """The items, bin by bin. From the heaviest down, each goes to the lightest bin that has room."""
    room = -(-len(loads) // bins)
    contents: list[list[int]] = [[] for _ in range(bins)]
    lightest = [(0.0, at) for at in range(bins)]
    for item in np.argsort(-loads, kind="stable").tolist():
        load, at = lightest[0]
        contents[at].append(item)
        heapreplace(lightest, (load + loads[item] if len(contents[at]) < room else np.inf, at))
    return np.array([item for content in contents for item in content])
