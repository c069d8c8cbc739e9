"""DeepEP's dispatch of tokens to their experts, and the combine that brings the results back."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import permutations
from math import gcd, log2

import numpy as np
from msgspec import Struct

from dryserve.catalog.hardware import Node
from dryserve.catalog.tables import read_table
from dryserve.errors import InputError
from dryserve.network.collectives.exchange import Exchange, Inside, Phase
from dryserve.network.collectives.rails import Flow
from dryserve.network.moe.experts import Floats, Indices, Loads, Placement
from dryserve.network.moe.maxima import expected_most
from dryserve.network.moe.routes import Routed

_SCALE_BYTES = 4 / 128  # for each FP8 value
_HEADER_BYTES = 16

Flows = tuple[Indices, Indices, Indices]  # sources, targets and messages, for pairs of ranks on different nodes
Messages = tuple[Indices, Indices, Indices]  # the layer, source and target of each


class Constants(Struct, frozen=True):
    """Shares are of a link's rate in one direction."""

    kernel_us: float  # to pack, signal and unpack
    rdma_us: float  # more across nodes, beside the links' own latency
    doubling_us: float  # more for each doubling of the nodes: every rank signals every other
    low_latency_link: float
    low_latency_nic: float
    normal_link: float
    normal_nic: float


@cache
def default_constants() -> Constants:
    return read_table(__file__, "deepep.json", Constants)


class DeepEp:
    """One of its two modes, for tokens of `width` values.

    In low-latency mode a token is a message to each of its experts. In normal mode it goes once to each node that has
    any, to the GPU on the sender's rail, and from there once to each such GPU.
    """

    def __init__(
        self,
        node: Node,
        placement: Placement,
        low_latency: bool,
        width: int,
        fp8: bool = True,
        link_us: float = 1,
        constants: Constants | None = None,
        link_gb_s: float | None = None,
    ) -> None:
        fitted = constants or default_constants()
        self.placement = placement
        self.low_latency = low_latency
        self.ranks = ranks = placement.ranks
        self.local = min(ranks, node.gpus)
        self.nodes = -(-ranks // node.gpus)
        if self.nodes > 1 and node.nics == 0:
            raise InputError(
                f"node: {ranks} ranks span {self.nodes} nodes, which have no NIC. Raise node.nics or node.gpus."
            )
        self.combine_bytes = 2 * width + _HEADER_BYTES
        self.dispatch_bytes = round(width * (1 + _SCALE_BYTES)) + _HEADER_BYTES if fp8 else self.combine_bytes
        self.flight = 2e-6 * link_us if self.nodes > 1 else 0
        across = fitted.rdma_us + fitted.doubling_us * log2(self.nodes) if self.nodes > 1 else 0
        self.latency = (fitted.kernel_us + across) * 1e-6
        self._link_rate = self.nic_rate = float("inf")
        if self.local > 1:
            link = node.link_figures()
            peak = (link_gb_s or link.bandwidth_gb_s) * 1e9 * (self.local - 1) ** link.scaling
            self._link_rate = peak * (fitted.low_latency_link if low_latency else fitted.normal_link)
        if self.nodes > 1:
            peak = node.nics / node.gpus * node.nic_gbps * 1e9 / 8
            self.nic_rate = peak * (fitted.low_latency_nic if low_latency else fitted.normal_nic)

    def exchanges(self, tokens: tuple[int, ...]) -> tuple[Exchange, Exchange]:
        """The dispatch and the combine, for each rank's tokens."""
        total, most = sum(tokens), max(tokens)
        inside, across = (self._direct if self.low_latency else self._forwarded)(tokens, total, most)
        paces = inside / self._link_rate, across / self.nic_rate
        shape = self.low_latency, self.ranks, round(2 * log2(total + 1)), round(2 * log2(most + 1))
        flows, near = partial(self.route, tokens), partial(self._near, tokens)
        return _Routed("dispatch", self, flows, near, paces, shape), _Routed("combine", self, flows, near, paces, shape)

    def recorded(self, routed: Routed) -> list[Exchange]:
        """Each layer's dispatch and combine, for tokens whose experts are known."""
        messages = lru_cache(1)(partial(self._messages, routed))
        exchanges: list[Exchange] = []
        for slab in routed.slabs:
            inner, outer = messages(slab)
            inside, across = self._busiest(len(slab), *inner), self._busiest(len(slab), *outer)
            sent = np.diff(np.searchsorted(outer[0], np.arange(len(slab) + 1, dtype=np.int32))).tolist()
            of_slab = partial(messages, slab)
            for at, layer in enumerate(slab):
                flows, local = partial(self._recorded_far, of_slab, at), partial(self._recorded_near, of_slab, at)
                paces = inside[at] / self._link_rate, across[at] / self.nic_rate
                shape = self.low_latency, self.ranks, round(2 * log2(sent[at] + 1))
                for name in ("dispatch", "combine"):
                    exchanges.append(_Routed(name, self, flows, local, paces, shape))
                    exchanges[-1].layer = layer
        return exchanges

    def _messages(self, routed: Routed, slab: range) -> tuple[Messages, Messages]:
        """Those inside a node, and those between nodes."""
        layer, sources, targets = routed.messages(slab, merged=not self.low_latency)
        if self.low_latency:
            near = sources // self.local == targets // self.local
            return (layer[near], sources[near], targets[near]), (layer[~near], sources[~near], targets[~near])
        inner = layer, self._on_rail(sources, targets // self.local), targets
        layer, sources, nodes = routed.messages(slab, self.local)
        far = sources // self.local != nodes
        return inner, (layer[far], sources[far], self._on_rail(sources, nodes)[far])

    def _on_rail(self, sources: Indices, nodes: Indices) -> Indices:
        ranks: Indices = np.minimum(nodes * self.local + sources % self.local, self.ranks - 1)
        return ranks

    def _busiest(self, layers: int, layer: Indices, sources: Indices, targets: Indices) -> list[int]:
        """In each layer, the most messages that one rank sends to others or gets from them."""
        moves = sources != targets
        places = ((layer * self.ranks + ends)[moves] for ends in (sources, targets))
        counts = [np.bincount(place, minlength=layers * self.ranks).reshape(layers, -1) for place in places]
        most: list[int] = np.max(counts, axis=(0, 2)).tolist()
        return most

    def _pairs(self, sources: Indices, targets: Indices) -> Flows:
        pairs, messages = np.unique(sources * self.ranks + targets, return_counts=True)
        return pairs // self.ranks, pairs % self.ranks, messages

    def _direct(self, tokens: tuple[int, ...], total: int, most: int) -> tuple[float, float]:
        """The messages on the busiest GPU's link, and on the busiest NIC, in the direction that has more."""
        rows = self.placement.rows
        near, far = (self.local - 1) / self.ranks, 1 - self.local / self.ranks
        sent = most * rows.total
        inside = max(sent * near, rows.busiest(total * near))
        return inside, max(self._most_sent(sent, far, tokens.count(most)), rows.busiest(total * far))

    def _forwarded(self, tokens: tuple[int, ...], total: int, most: int) -> tuple[float, float]:
        ranks, nodes = self.placement.ranks_reached, self.placement.nodes_reached
        rails = [sum(tokens[rail :: self.local]) for rail in range(self.local)]
        rail, far = max(rails), 1 - 1 / self.nodes
        inside = max(ranks.busiest(total), rail * ranks.total / self.nodes) * (1 - 1 / self.local)
        sent = self._most_sent(most * nodes.total, far, tokens.count(most))
        return inside, max(sent, nodes.busiest(rail * far, rails.count(rail)))

    @staticmethod
    def _most_sent(messages: float, far: float, senders: int) -> float:
        """Only the split between a sender's own node and the others is left to chance."""
        spread = messages * far * (1 - far)
        return min(messages, messages * far + expected_most(spread, senders) - spread)

    def _recorded_far(self, messages: Callable[[], tuple[Messages, Messages]], at: int, draw: int) -> Flows:
        layer, sources, targets = messages()[1]
        own = slice(*np.searchsorted(layer, np.array([at, at + 1], layer.dtype)))
        return self._pairs(sources[own], targets[own])

    def _recorded_near(self, messages: Callable[[], tuple[Messages, Messages]], at: int) -> list[Flow]:
        layer, sources, targets = messages()[0]
        own = (layer == at) & (sources != targets)
        return list(zip(*(column.tolist() for column in self._pairs(sources[own], targets[own])), strict=True))

    def _near(self, tokens: tuple[int, ...]) -> list[Flow]:
        """A dispatch's mean messages for each pair of ranks in one node. Hot experts are in the closed form."""
        if self.low_latency:
            sent = [count * self.placement.rows.total for count in tokens]
        else:
            rails = [sum(tokens[rail :: self.local]) for rail in range(self.local)]
            sent = [count * self.placement.ranks_reached.total for count in rails] * self.nodes
        nodes = (range(first, min(first + self.local, self.ranks)) for first in range(0, self.ranks, self.local))
        pairs = (pair for node in nodes for pair in permutations(node, 2))
        return [(source, target, sent[source] / self.ranks) for source, target in pairs if sent[source]]

    def route(self, tokens: tuple[int, ...], draw: int) -> Flows:
        """A dispatch, drawn at random."""
        random = np.random.default_rng(draw)
        counts = np.array(tokens)
        # Each layer has its hot experts on other ranks.
        if self.low_latency:
            rows = self.placement.rows
            by_node = rows.rates.reshape(-1, gcd(self.ranks, self.local))
            rates = np.roll(by_node, tuple(random.integers(by_node.shape)), (0, 1)).ravel()
            sources, targets, messages = _sample(random, counts, rows, rates)
        else:
            nodes = self.placement.nodes_reached
            rates = np.roll(nodes.rates, random.integers(self.nodes))
            sources, reached, messages = _sample(random, counts, nodes, rates)
            targets = self._on_rail(sources, reached)
        far = sources // self.local != targets // self.local
        return sources[far], targets[far], messages[far]


def _sample(random: np.random.Generator, tokens: Indices, loads: Loads, rates: Floats) -> tuple[Indices, ...]:
    """(sources, targets, messages): by message where those are few, and otherwise by pair."""
    senders = np.flatnonzero(tokens)
    sent = np.rint(tokens[senders] * loads.total).astype(np.intp)
    shares = rates / loads.total
    if sent.sum() < len(senders) * len(rates):
        picks = random.choice(len(rates), sent.sum(), p=shares)
        pairs, messages = np.unique(np.repeat(senders, sent) * len(rates) + picks, return_counts=True)
        return *np.divmod(pairs, len(rates)), messages
    table = random.multinomial(sent, shares)
    rows, targets = np.nonzero(table)
    return senders[rows], targets, table[rows, targets]


class _Routed(Exchange):
    """A combine takes the way of the dispatch with the same draw, backwards."""

    varies = True

    def __init__(
        self,
        name: str,
        mode: DeepEp,
        flows: Callable[[int], Flows],
        near: Callable[[], list[Flow]],
        paces: tuple[float, float],
        shape: object,
    ) -> None:
        """`paces` are the seconds for each byte of a message, inside the nodes and across them."""
        self.name = name
        self.ranks = mode.ranks
        self.crosses_nodes = mode.nodes > 1
        self.kind = name, shape
        self._mode = mode
        self._flows = flows
        self._near = near
        self._size = mode.dispatch_bytes if name == "dispatch" else mode.combine_bytes
        self._inside = paces[0] * self._size
        self._wait = mode.latency
        if name == "dispatch" and not mode.low_latency:  # the ranks first tell each other how many tokens will come
            self._wait += mode.latency + mode.flight
        self.seconds = self._wait + mode.flight + max(paces) * self._size

    def inside(self) -> Inside:
        flows = self._near()
        if self.name == "combine":
            flows = [(target, source, messages) for source, target, messages in flows]
        return Inside([(source, target, messages * self._size) for source, target, messages in flows], self._inside)

    def phases(self, draw: int) -> list[Phase]:
        if not self.crosses_nodes:
            return [Phase(self.seconds)]
        mode = self._mode
        sources, targets, messages = self._flows(draw)
        if self.name == "combine":
            sources, targets = targets, sources
        sizes = messages * self._size
        # The kernels fill only a share of a NIC, however empty the fabric is.
        busiest = max(np.bincount(ends, sizes, 1).max() for ends in (sources, targets))
        floor = mode.flight + max(self._inside, float(busiest) / mode.nic_rate)
        return [Phase(self._wait, sources.tolist(), targets.tolist(), sizes.tolist(), floor)]
