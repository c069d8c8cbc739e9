"""The cost of a step whose ranks send tokens to each other's experts, with DeepEP."""

from functools import lru_cache
from typing import NamedTuple

from dryserve.catalog.model import MoeMlp
from dryserve.cost.base import UNBOUNDED, Batch, Cost
from dryserve.cost.roofline import Roofline, curve
from dryserve.network.collectives.exchange import Exchange, Use, with_slack
from dryserve.network.moe.deepep import DeepEp
from dryserve.network.moe.experts import Placement
from dryserve.units import SECOND

_REMEMBERED = 1024
_HOOKS = 2  # kernels that stay on the compute stream, to send and to receive, when a dispatch or combine is overlapped


class Shape(NamedTuple):
    """How the ranks run a step. Tokens, launching and pauses are those of one of its parts."""

    busy: list[Batch]
    parts: int
    own: int  # the tokens of the rank with most, padded
    gathered: int
    routed: int
    experts: int  # their time, for all the parts
    launching: int
    pauses: int
    low_latency: bool
    collectives: list[Use]
    exchanges: list[Exchange]  # dispatches and combines
    times: int  # that each of those comes
    latency: float  # the seconds of each exchange in which no bytes move
    hooks: float  # seconds, in all


class _Step(NamedTuple):
    time: int
    affine: bool  # whether the time grows as attention's does
    layers: list[Use]
    logits: list[Use]
    slack: int  # how much longer the host takes to launch the layers than the GPU to run them


class WideCost(Cost):
    """Only real tokens are routed: padding and idle ranks send nothing."""

    def __init__(self, roofline: Roofline, placement: Placement) -> None:
        setup = roofline.setup
        model = setup.model
        super().__init__(model.window, roofline.host_rates())
        self._roofline = roofline
        self._attention = roofline.attention
        self._execution = setup.execution
        self._scale = setup.scales.collectives
        self._launches = roofline.launches()
        self._communication = roofline.communication
        self._hooks = _HOOKS * roofline.kernels.floor
        self._own = curve(roofline.own_compute)
        self._shared = curve(roofline.shared_mlps)
        self._experts = curve(roofline.experts)
        self._requests = curve(roofline.requests)
        routed = [(group, group.mlp) for group in model.groups if isinstance(group.mlp, MoeMlp)]
        self._layers = len(model.order)
        self.routed_layers = sum(group.count for group, _ in routed)
        group, mlp = routed[0]
        fp8 = group.precisions["experts"].bits < 16 and group.precisions["experts"].math != "bf16"
        self._modes = [
            DeepEp(setup.node, placement, low_latency, mlp.latent or model.hidden, fp8, setup.execution.link_us)
            for low_latency in (False, True)
        ]
        self._latencies = [mode.latency + mode.flight for mode in self._modes]
        self._routed = lru_cache(_REMEMBERED)(self._route)
        self._collectives = lru_cache(_REMEMBERED)(self._communication.layers)
        self._logits = lru_cache(_REMEMBERED)(self._communication.logits)

    def gpu_time(self, batch: Batch) -> tuple[int, int, int]:
        """Any other data-parallel ranks are taken to have batches like this one."""
        step = self._step([batch])
        return (step.time, self._attention.slope(batch), UNBOUNDED) if step.affine else (step.time, 0, 1)

    def lockstep_time(self, batches: list[Batch]) -> int:
        return self._step(batches).time

    def traffic(self, batches: list[Batch]) -> list[Use]:
        step = self._step(batches)
        return with_slack(step.layers, step.slack / SECOND) + step.logits

    def shape(self, batches: list[Batch]) -> Shape:
        """At least one of them has work."""
        busy = [batch for batch in batches if batch.decodes or batch.prefills]
        dp = self._execution.dp
        counts = [batch.tokens() for batch in batches] * (dp if len(batches) == 1 else 1)
        most, prefills = max(counts), any(batch.prefills for batch in busy)
        tokens, launching, pauses = self._launches.choose(most, prefills)
        mode = self._execution.moe.all_to_all
        low_latency = mode == "low_latency" or (mode == "auto" and not prefills)
        parts = 2 if self._splits(busy, min(counts), tokens, low_latency) else 1
        gathered = tokens * dp if self._launches.captures(most, prefills) else sum(counts) + counts.count(0)
        recorded = self._roofline.routing.step(batches, parts) if any(batch.routes for batch in busy) else None
        if recorded:
            routed, times = [one for part in recorded[1] for one in self._modes[low_latency].recorded(part)], 1
        else:
            routed, times = [*self._routed(tuple(counts), parts, low_latency)], parts * self.routed_layers
        total = -(-sum(counts) // parts)
        return Shape(
            busy,
            parts,
            -(-tokens // parts),
            -(-gathered // parts),
            total,
            recorded[0] if recorded else parts * self._experts.at(total),
            launching,
            pauses,
            low_latency,
            self._collectives(tokens, parts),
            routed,
            times,
            self._latencies[low_latency],
            4 * self.routed_layers * self._hooks if parts > 1 else 0,
        )

    def _step(self, batches: list[Batch]) -> _Step:
        if not any(batch.decodes or batch.prefills for batch in batches):
            return _Step(0, False, [], [], 0)
        shape = self.shape(batches)
        busy, parts, launching = shape.busy, shape.parts, shape.launching
        compute = parts * (self._own.at(shape.own) + self._shared.at(shape.gathered)) + shape.experts
        compute += max(map(self._attention.time, busy))
        # While one half's dispatch or combine is in flight, the other half runs its attention or its experts.
        cover = compute / SECOND / self._layers / 4 / self._scale if parts > 1 and self._scale else 0
        uses = [*shape.collectives, *(Use(one, shape.times, 1, cover) for one in shape.exchanges)]
        layers = compute + round((self._communication.seconds(uses) + shape.hooks) * SECOND) + parts * shape.pauses
        requests = max(batch.decodes + batch.prefills for batch in busy)
        time = max(layers, parts * launching) + self._requests.at(requests)
        logits = self._logits(max(batch.decodes + batch.drafts + batch.prefills for batch in busy))
        return _Step(time, parts == 1 and layers >= launching, uses, logits, parts * launching - layers)

    def _route(self, counts: tuple[int, ...], parts: int, low_latency: bool) -> tuple[Exchange, Exchange]:
        """The GPUs of a data-parallel rank each send a share of its tokens."""
        tp = self._execution.attention_tp
        shares = (-(-count // parts) for count in counts)
        return self._modes[low_latency].exchanges(
            tuple((count + tp - 1 - at) // tp for count in shares for at in range(tp))
        )

    def _splits(self, busy: list[Batch], fewest: int, padded: int, low_latency: bool) -> bool:
        """Whether all the ranks agree to run the step as two halves."""
        moe = self._execution.moe
        if not moe.overlap:
            return False
        if self._execution.engine == "sglang":
            kinds = {batch.prefills > 0 for batch in busy}
            return kinds == {False} or (kinds == {True} and not low_latency)
        return fewest > padded // 2 and all(
            batch.tokens() >= (moe.prefill_threshold if batch.prefills else moe.decode_threshold) for batch in busy
        )
