"""What each part of a forward pass takes on one rank, from the model's shape and the GPU's data sheet."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from dryserve.catalog.model import GroupedAttention, LatentAttention, LayerGroup, Matrix, MoeMlp, StateMixer
from dryserve.cost.attention import attention_rates, kv_heads
from dryserve.cost.base import Batch, HostRates
from dryserve.cost.communication import Communication
from dryserve.cost.kernels import Kernels
from dryserve.cost.physical import Attention, Curve, Launches
from dryserve.cost.setup import Setup
from dryserve.network.moe.maxima import expected_maximum
from dryserve.units import SECOND, US

if TYPE_CHECKING:
    from dryserve.cost.routes import Routing

_SCAN_KERNELS = 6  # the convolution, the gates, the scan and the gated norm, with the copies between them
_JOINT_NORM_KERNELS = 2  # the variances before their all-reduce, and the scaling after it
_INDEXER_KERNELS = 8  # its norm, RoPE, quantising and cache write, the scores and the top-k


def curve(seconds: Callable[[int], float]) -> Curve:
    return Curve(lambda count: round(seconds(count) * SECOND))


class Roofline:
    """Times are in seconds, for all the layers. Prefills and decodes share one pass over the weights."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._model = model = setup.model
        self._execution = execution = setup.execution
        self.kernels = kernels = Kernels(
            setup.gpu, model, setup.constants, setup.scales, execution.early, execution.compiled
        )
        self.attention = Attention(attention_rates(setup, kernels, False), attention_rates(setup, kernels, True))
        self._tp = execution.attention_tp
        self._all = execution.attention_tp * execution.dp
        self._shares_mlps = execution.mlp_tp > execution.attention_tp
        self.communication = Communication(setup, kernels)
        self._mixers = [(group, group.attention.matrices(model.hidden, self._tp)) for group in model.groups]
        self._mlps = [(group, self._mlp_matrices(group)) for group in model.groups]
        self._picked_mlps = {
            routed: [pair for pair in self._mlps if pair[1] and routed in (None, isinstance(pair[0].mlp, MoeMlp))]
            for routed in (None, False, True)
        }

    @cached_property
    def routing(self) -> "Routing":
        from dryserve.cost.routes import Routing

        return Routing(self.setup, self.kernels)

    @cached_property
    def _expected_experts(self) -> Curve:
        return curve(self.experts)

    def rerouted(self, batches: list[Batch], tokens: int) -> int:
        """In picoseconds, how much longer the recorded experts take than those expected of so many tokens."""
        recorded = self.routing.step(batches)
        return 0 if recorded is None else recorded[0] - int(self._expected_experts.at(tokens))

    def own_layers(self, tokens: int) -> float:
        return self.own_compute(tokens) + self.communication.seconds(self.communication.layers(tokens))

    def own_compute(self, tokens: int) -> float:
        """What a data-parallel rank does for its own tokens, but for attention's work on the context."""
        return self.mixers(tokens) + self.own_mlps(tokens)

    def mixers(self, tokens: int) -> float:
        return sum(
            group.count * (self._block(group, matrices, tokens) + self._mixing(group))
            for group, matrices in self._mixers
            if matrices
        )

    def own_mlps(self, tokens: int, routed: bool | None = None) -> float:
        """`routed` picks the layers with experts, or those without."""
        total = 0.0
        for group, matrices in self._picked_mlps[routed]:
            if self._execution.moe.scatters(group.mlp):
                total += group.count * self._block(group, matrices, -(-tokens // self._tp))
            elif not self._shares_mlps:
                total += group.count * self._block(group, matrices, tokens)
        return total

    def shared_experts(self, tokens: int) -> float:
        """The part of `own_mlps` that need not wait for a dispatch or a combine."""
        return sum(
            group.count * self.kernels.matmul(matrix, group.precisions["shared"], -(-tokens // self._tp))
            for group, matrices in self._picked_mlps[True]
            for matrix in matrices[1:3]  # after the router, and before any latent projections
            if self._execution.moe.all_to_all and isinstance(group.mlp, MoeMlp) and group.mlp.shared_width
        )

    def shared_layers(self, tokens: int) -> float:
        """What the data-parallel ranks do together, for the tokens of them all."""
        return self.shared_mlps(tokens) + self.experts(tokens)

    def shared_mlps(self, tokens: int, routed: bool | None = None) -> float:
        return sum(
            group.count * self._block(group, matrices, tokens)
            for group, matrices in self._picked_mlps[routed]
            if self._shares_mlps and not self._execution.moe.scatters(group.mlp)
        )

    def experts(self, tokens: int) -> float:
        routed = (group for group in self._model.groups if isinstance(group.mlp, MoeMlp))
        return sum(group.count * self._experts(group, tokens) for group in routed)

    def requests(self, count: int) -> float:
        """What grows with the step's requests. Only each one's last token gets logits."""
        kernels, engine = self.kernels, self.setup.engine
        total = self.logits(count) + count * 2 * self.state_pass()
        heads = sum(group.count * kv_heads(group, self._tp) for group in self._model.groups)
        total += count * heads * kernels.kinds.head_ns * 1e-3 * kernels.microsecond
        return total + (engine.gap_us + count * engine.gap_request_us) * 1e-6 * self.setup.scales.host

    def logits(self, count: int) -> float:
        """The output head and sampling."""
        model, kernels = self._model, self.kernels
        sharing = self._execution.dp if self._execution.moe.shared_head else 1
        head = Matrix("out", model.hidden, model.vocab / (self._tp * sharing))
        total = kernels.matmul(head, model.dtype, count * sharing)
        total += self.communication.seconds(self.communication.logits(count))
        total += kernels.kinds.sampling_kernels * kernels.floor
        return total + kernels.elementwise(count * model.vocab * kernels.kinds.logit_bytes)

    def state_pass(self) -> float:
        """To read or to write one request's states."""
        return self._model.state_bytes(self._tp) / self.kernels.kv_bandwidth * self.setup.scales.decode_attention

    def host_rates(self) -> HostRates:
        engine, execution, scales = self.setup.engine, self._execution, self.setup.scales
        step, intake = scales.host * US, scales.intake * US
        return HostRates(
            round(engine.step_us * step),
            round(engine.request_us * step),
            round(engine.token_us * step),
            round(engine.http_us * intake / execution.api_servers),
            round(engine.tokenize_us * intake / execution.api_servers),
            round(engine.latency_us * intake),
            round(engine.stream_us * intake / execution.stream_interval),
        )

    def launches(self) -> Launches:
        kernels, engine, graphs = self.kernels, self.setup.engine, self._execution.graphs
        count = pieces = 0.0
        for (group, mixer), (_, mlp) in zip(self._mixers, self._mlps, strict=True):
            products = sum(kernels.format(group.precisions[matrix.role])[0].kernels for matrix in mixer + mlp)
            beside = group.blocks * (kernels.kinds.block_kernels + (self._all > 1)) + self._mixer_kernels(group)
            routing = engine.routing_launches if isinstance(group.mlp, MoeMlp) else 0
            count += group.count * (products + beside + routing + bool(mixer))
            if mixer and not graphs.whole:
                # A scan runs outside the pieces, as attention does, but has more kernels.
                scan = _SCAN_KERNELS * engine.launch_us if isinstance(group.attention, StateMixer) else 0
                pieces += group.count * (engine.piece_launch_us + scan)
        breaks = 0 if graphs.whole else sum(group.count for group, mixer in self._mixers if mixer)
        microsecond = US * self.setup.scales.launch
        # Each rank has a process of its own, and collectives hold them all to the slowest.
        slowest = microsecond * (1 + kernels.kinds.launch_spread * expected_maximum(self._all))
        return Launches(
            graphs.decode,
            graphs.piecewise,
            round(pieces * slowest),
            round(count * engine.launch_us * kernels.reach.launch * slowest),
            round(breaks * kernels.kinds.piece_us * microsecond),
        )

    def _mlp_matrices(self, group: LayerGroup) -> list[Matrix]:
        tp = 1 if self._execution.moe.scatters(group.mlp) else self._execution.mlp_tp
        matrices = group.mlp.matrices(self._model.hidden, tp)
        return [matrix for matrix in matrices if matrix.role != "experts"]

    def _block(self, group: LayerGroup, matrices: list[Matrix], tokens: int) -> float:
        """A norm, the dense products of attention or an MLP, and the small kernels between those."""
        kernels = self.kernels
        products = sum(kernels.matmul(matrix, group.precisions[matrix.role], tokens) for matrix in matrices)
        # The norm reads and writes the hidden state and the residual. RoPE and the activation move about three values
        # for each that the last product takes in.
        values = 4 * self._model.hidden + (0 if matrices[-1].role == "router" else 3 * matrices[-1].inputs)
        floors = kernels.kinds.block_kernels * kernels.floor
        return products + floors + kernels.elementwise(tokens * values * kernels.value_bytes)

    def _mixing(self, group: LayerGroup) -> float:
        kernels = self.kernels
        floor = 0 if isinstance(group.attention, StateMixer) else kernels.reach.attention_us * kernels.microsecond
        return floor + self._mixer_kernels(group) * kernels.floor

    def _mixer_kernels(self, group: LayerGroup) -> float:
        if isinstance(group.attention, LatentAttention):
            return self.kernels.kinds.latent_kernels + (_INDEXER_KERNELS if group.indexer else 0)
        if isinstance(group.attention, GroupedAttention):
            return _JOINT_NORM_KERNELS if group.attention.joint_norm and self._tp > 1 else 0
        return _SCAN_KERNELS if isinstance(group.attention, StateMixer) else 0

    def _experts(self, group: LayerGroup, tokens: int) -> float:
        ep = min(self._execution.ep, self._all)
        matrices = group.mlp.matrices(self._model.hidden, self._all // ep)
        up, down = (matrix for matrix in matrices if matrix.role == "experts")
        return self.kernels.experts(up, down, group.precisions["experts"], tokens, ep, self.setup.placement)
