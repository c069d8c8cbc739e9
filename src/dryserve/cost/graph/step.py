"""A serving step's work, piece by piece, from the roofline that prices it."""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from dryserve.cost.base import Batch
from dryserve.cost.graph.layers import Piece
from dryserve.cost.roofline import Roofline, curve
from dryserve.cost.setup import Setup
from dryserve.network.collectives.exchange import Exchange
from dryserve.network.devices.gpu import PortName

_NUDGE = 0.1


def port_of(exchange: Exchange) -> PortName:
    return "wire" if exchange.crosses_nodes else "scale_up"


class Pieces:
    """How much of a piece is bound by arithmetic or by memory shows in what it loses when that is a little slower."""

    def __init__(self, setup: Setup) -> None:
        self._plain = _Times(setup)
        self._slowed = _slowed(setup, "compute", "prefill_attention"), _slowed(setup, "memory", "decode_attention")

    def layers(self, own: int, gathered: int, routed: int, busy: list[Batch], parts: int) -> list[Piece]:
        """For one part's tokens: a rank's own, those that ranks gather, and those that reach experts."""
        slowest = max(busy, key=self._plain.attention.time)
        return self._pieces(lambda times: times.layers(own, gathered, routed, slowest, parts))

    def head(self, requests: int) -> Piece:
        return self._pieces(lambda times: {"head and sampling": times.head.at(requests)})[0]

    def _pieces(self, measure: Callable[["_Times"], dict[str, int]]) -> list[Piece]:
        arithmetic, memory = map(measure, self._slowed)
        return [
            Piece(name, time, _bound(time, arithmetic[name]), _bound(time, memory[name]))
            for name, time in measure(self._plain).items()
            if time > 0
        ]


def _slowed(setup: Setup, *factors: str) -> "_Times":
    scales = structs.replace(setup.scales, **{name: getattr(setup.scales, name) * (1 + _NUDGE) for name in factors})
    return _Times(structs.replace(setup, scales=scales))


def _bound(time: int, slowed: int) -> float:
    return min(max(round((slowed / time - 1) / _NUDGE, 3), 0), 1)


class _Times:
    def __init__(self, setup: Setup) -> None:
        roofline = Roofline(setup)
        self.attention = roofline.attention
        communication = roofline.communication
        self.head = curve(lambda count: roofline.requests(count) - communication.seconds(communication.logits(count)))
        self._mixers = curve(roofline.mixers)
        self._own, self._shared = (
            [curve(partial(mlps, routed=routed)) for routed in (False, True)]
            for mlps in (roofline.own_mlps, roofline.shared_mlps)
        )
        self._shared_experts = curve(roofline.shared_experts)
        self._experts = curve(roofline.experts)

    def layers(self, own: int, gathered: int, routed: int, batch: Batch, parts: int) -> dict[str, int]:
        dense, beside = (self._own[kind].at(own) + self._shared[kind].at(gathered) for kind in (0, 1))
        shared = self._shared_experts.at(own)
        return {
            "projections": self._mixers.at(own),
            "attention": self.attention.time(batch) // parts,
            "mlp": dense,
            "router": beside - shared,
            "shared experts": shared,
            "experts": self._experts.at(routed),
        }
