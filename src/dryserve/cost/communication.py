"""The collectives of a forward pass: what a step pays for them, and what it puts on a fabric."""

from functools import partial
from math import log2

from dryserve.catalog.model import GroupedAttention, MoeMlp, NoMlp
from dryserve.cost.kernels import Kernels
from dryserve.cost.setup import Setup
from dryserve.network.collectives.analytic import Collectives
from dryserve.network.collectives.exchange import Use

_VARIANCE_BYTES = 8  # of a token's queries and of its keys, in 32 bits
_UNSYNCHRONISED = ("hand-off", "dispatch", "combine")  # DeepEP's measured times have the wait in them


class Communication:
    def __init__(self, setup: Setup, kernels: Kernels) -> None:
        model, node, execution = setup.model, setup.node, setup.execution
        self._execution = execution
        self._scale = setup.scales.collectives
        self._wait = kernels.reach.wait_us * 1e-6
        self._fused = kernels.kinds.fused_kernels * kernels.floor if execution.fused_all_reduce else 0
        self._token_bytes = model.hidden * kernels.value_bytes
        self._logit_bytes = model.vocab * kernels.value_bytes
        tp, everyone = execution.attention_tp, execution.attention_tp * execution.dp
        among = partial(
            Collectives,
            node,
            ring_latency=kernels.age.ring_latency,
            link_time=kernels.reach.link_time,
            link_us=execution.link_us,
            custom=execution.custom_all_reduce,
            multicast=execution.multicast,
        )
        self._own = among(tp)
        self._all = self._own if everyone == tp else among(everyone)
        self._reduced = sum(group.count for group in model.groups if group.attention.heads)
        self._normed = sum(
            group.count
            for group in model.groups
            if isinstance(group.attention, GroupedAttention) and group.attention.joint_norm
        )
        self._gathered = self._scattered = 0
        for group in model.groups:
            if isinstance(group.mlp, NoMlp):
                continue
            if execution.moe.scatters(group.mlp):
                self._scattered += group.count
                self._reduced -= group.count * bool(group.attention.heads)
            elif execution.mlp_tp > tp or (execution.dp > 1 and isinstance(group.mlp, MoeMlp)):
                self._gathered += group.count
            else:
                self._reduced += group.count

    def uses(self, tokens: int, requests: int) -> list[Use]:
        return self.layers(tokens) + self.logits(requests)

    def layers(self, tokens: int, parts: int = 1) -> list[Use]:
        """`tokens` are those of the data-parallel rank with most, which sets the pace. They may run in `parts`."""
        execution, size = self._execution, tokens * self._token_bytes / parts
        uses = []
        if execution.attention_tp > 1 and self._reduced:
            uses.append(Use(self._own.all_reduce(size), parts * self._reduced, execution.dp))
        if execution.attention_tp > 1 and self._normed:
            variances = self._own.all_reduce(tokens * _VARIANCE_BYTES / parts)
            uses.append(Use(variances, parts * self._normed, execution.dp))
        if execution.attention_tp > 1 and self._scattered:  # attention's sum is scattered, and gathered after the MLP
            uses.append(Use(self._own.reduce_scatter(size), parts * self._scattered, execution.dp))
            uses.append(Use(self._own.all_gather(size), parts * self._scattered, execution.dp))
        if self._gathered:  # data-parallel ranks gather an MLP's inputs and scatter its sums
            uses.append(Use(self._all.all_gather(size * execution.dp), parts * self._gathered))
            uses.append(Use(self._all.reduce_scatter(size * execution.dp), parts * self._gathered))
        if execution.pp > 1:
            uses.append(self._hand_offs(2 * parts * size))  # the hidden state and the residual
        return uses

    def logits(self, requests: int) -> list[Use]:
        execution = self._execution
        if execution.moe.shared_head:
            rows = requests * execution.dp
            return [Use(self._all.all_gather(rows * size), 1) for size in (self._token_bytes, self._logit_bytes)]
        if execution.attention_tp == 1:
            return []
        return [Use(self._own.all_gather(requests * self._logit_bytes), 1, execution.dp)]

    def seconds(self, uses: list[Use]) -> float:
        """What they add to a step, with the wait for the slowest rank to reach each."""
        total = 0.0
        for exchange, count, _, cover in uses:
            wait = 0 if exchange.name in _UNSYNCHRONISED else self._wait * log2(exchange.ranks)
            saved = self._fused if exchange.name == "all-reduce" else 0
            total += count * (max((exchange.seconds + wait - cover) * self._scale, 0) - saved)
        return total

    def _hand_offs(self, size: float) -> Use:
        """The slowest stands for them all. Where only some cross nodes, the cover brings it down to their mean."""
        each = [self._all.hand_off(size, stage) for stage in range(self._execution.pp - 1)]
        slowest = max(each, key=lambda exchange: exchange.seconds)
        return Use(slowest, len(each), cover=sum(slowest.seconds - other.seconds for other in each) / len(each))
