"""What each part of a forward pass takes on one rank, from the model's shape and the GPU's data sheet."""

from dryserve.catalog.hardware import Gpu, Node
from dryserve.catalog.model import LayerGroup, Matrix, Model, MoeMlp, Precision
from dryserve.cost.constants import Constants, default_constants
from dryserve.cost.physical import AttentionRates, Curve, PhysicalCost
from dryserve.cost.scales import Scales
from dryserve.network.analytic import Collectives
from dryserve.units import SECOND, US

_LOGIT_BYTES = 16  # written in 16 bits, widened to 32, then read to normalise and to sample


def physical_cost(
    model: Model,
    gpu: Gpu,
    node: Node,
    tp: int,
    engine: str,
    constants: Constants | None = None,
    scales: Scales | None = None,
) -> PhysicalCost:
    constants = constants or default_constants()
    scales = scales or Scales()
    roofline = Roofline(model, gpu, node, tp, constants, scales)
    host = constants.engines[engine]
    return PhysicalCost(
        Curve(lambda tokens: round(roofline.layers(tokens) * SECOND)),
        Curve(lambda requests: round(roofline.sampling(requests) * SECOND)),
        roofline.attention(windowed=False),
        roofline.attention(windowed=True),
        model.window,
        round(host.step_us * scales.host * US),
        round(host.request_us * scales.host * US),
    )


def experts_touched(experts: int, active: int, tokens: int) -> float:
    """The expected number, where each token picks its experts evenly at random."""
    return experts * (1 - (1 - active / experts) ** tokens)


class Roofline:
    """Times are in seconds. A kernel takes its floor, plus the longer of its memory traffic and its arithmetic."""

    def __init__(
        self, model: Model, gpu: Gpu, node: Node, tp: int, constants: Constants, scales: Scales | None = None
    ) -> None:
        self._scales = scales = scales or Scales()
        self._model = model
        self._gpu = gpu
        self._tp = tp
        self._reach = constants.generations[gpu.generation]
        self._kernels = constants.kernels
        self._floor = self._reach.kernel_us * 1e-6 * scales.kernel
        self._bandwidth = gpu.bandwidth_gb_s * 1e9 * self._reach.bandwidth / scales.memory
        self._activation_bytes = model.dtype.bits / 8
        self._collectives = Collectives(node, tp)
        self._groups = [(group, group.matrices(model.hidden, tp)) for group in model.groups]

    def layers(self, tokens: int) -> float:
        """All but attention's work on the context. Prefills and decodes share one pass over the weights."""
        all_reduces = (
            2
            * self._scales.collectives
            * self._collectives.all_reduce(tokens * self._model.hidden * self._activation_bytes)
        )
        total = 0.0
        for group, matrices in self._groups:
            products = sum(self._matmul(matrix, group.precisions[matrix.role], tokens) for matrix in matrices)
            total += group.count * (products + self._small_kernels(group, tokens) + all_reduces)
        return total

    def sampling(self, requests: int) -> float:
        """Only each request's last token gets logits."""
        model = self._model
        head = self._matmul(Matrix("out", model.hidden, model.vocab / self._tp), model.dtype, requests)
        gather = self._collectives.all_gather(requests * model.vocab * self._activation_bytes)
        traffic = requests * model.vocab * _LOGIT_BYTES
        return head + gather + self._kernels.sampling_kernels * self._floor + traffic / self._bandwidth

    def attention(self, windowed: bool) -> AttentionRates:
        flops = self._flops(self._model.dtype) * self._reach.attention
        decode_key = prefill_key = prefill_pair = 0.0
        for group in self._model.groups:
            kind = group.attention
            if bool(kind.window) == windowed:
                read = kind.cached_values(self._tp) * self._model.kv_dtype.bits / 8 / self._bandwidth
                decode_key += group.count * max(read, kind.pair_flops(self._tp, decoding=True) / flops)
                prefill_key += group.count * (read + kind.context_flops(self._tp) / flops)
                prefill_pair += group.count * kind.pair_flops(self._tp, decoding=False) / flops
        decode_key *= self._scales.decode_attention
        prefill_pair *= self._scales.prefill_attention
        return AttentionRates(round(decode_key * SECOND), round(prefill_key * SECOND), round(prefill_pair * SECOND))

    def _matmul(self, matrix: Matrix, precision: Precision, tokens: int) -> float:
        size = matrix.inputs * matrix.outputs
        rows = tokens * matrix.active
        weights = experts_touched(matrix.copies, matrix.active, tokens) * size * precision.bits / 8
        activations = rows * (matrix.inputs + matrix.outputs) * self._activation_bytes
        flops = self._flops(precision) * self._reach.matmul / self._scales.compute
        if matrix.role == "experts":
            flops *= self._kernels.expert_matmul
        return self._floor + max((weights + activations) / self._bandwidth, 2 * rows * size / flops)

    def _small_kernels(self, group: LayerGroup, tokens: int) -> float:
        kernels = self._kernels.layer_kernels
        # Each of two norms reads and writes the hidden state and the residual; the activation reads two and writes one.
        values = 8 * self._model.hidden + 3 * group.mlp.active_width() / self._tp
        if isinstance(group.mlp, MoeMlp):
            kernels += self._kernels.routing_kernels
            values += (group.mlp.active + 1) * self._model.hidden  # summing the experts' outputs
        return kernels * self._floor + tokens * values * self._activation_bytes / self._bandwidth

    def _flops(self, precision: Precision) -> float:
        native = self._gpu.tflops(precision.needs) and self._gpu.tflops(precision.math)
        if native and precision.bits < 16 and precision.math != "bf16":
            native *= self._kernels.quantized_matmul
        return (native or self._gpu.bf16_tflops) * 1e12
