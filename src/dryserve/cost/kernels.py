"""What one kernel takes on one GPU, in seconds."""

from math import sqrt
from typing import TYPE_CHECKING

from msgspec import structs

from dryserve.catalog.hardware import Gpu
from dryserve.catalog.model import Attention, Matrix, Model, Precision
from dryserve.cost.constants import Constants, EarlyConstants, FormatConstants
from dryserve.cost.scales import Scales
from dryserve.network.moe.maxima import expected_maximum

if TYPE_CHECKING:
    from dryserve.network.moe.experts import Placement

_POWER_EXPONENT = 0.5  # the voltage rises with the clock, so power grows about as the clock's square
_TILE = 128  # rows and columns of a product that one SM works out at a time
_TUNED = EarlyConstants(1, 1)
_USUAL_SMS = 132  # where a data sheet gives none, and little depends on them
_UNPACK_RIDGE = 6  # unpacking goes on while weights are read, so the slower sets the pace


def experts_touched(experts: int, active: int, tokens: float, skew: float) -> float:
    """The expected number, where the experts' popularity follows a gamma distribution of variance `skew`."""
    if active >= experts:
        return experts
    if skew < 1e-6:
        return float(experts * (1 - (1 - active / experts) ** tokens))
    rate = (1 - active / experts) ** -skew - 1  # such that one token touches `active`
    return float(experts * (1 - (1 + rate * tokens) ** (-1 / skew)))


def _norm(first: float, second: float, order: float) -> float:
    return float((first**order + second**order) ** (1 / order))


class Kernels:
    """A kernel takes its floor, plus its memory traffic and its arithmetic, which mostly overlap."""

    def __init__(
        self, gpu: Gpu, model: Model, constants: Constants, scales: Scales, early: bool, compiled: bool = False
    ) -> None:
        activations = model.dtype
        # FP8 checkpoints with experts usually have block scales, and the others tensor or channel scales.
        self._fp8 = "fp8-blocks" if model.has_experts else "fp8-fused" if compiled else "8-bit"
        self._gpu = gpu
        self._formats = constants.formats
        if compiled:  # the norm or activation before a product then quantises its input, unless scales are by block
            apart = constants.formats["8-bit"]
            self._formats = self._formats | {"fp8-fused": structs.replace(apart, kernels=apart.kernels - 1, fused=True)}
        self._scales = scales
        self.kinds = constants.kernels
        self.reach = reach = constants.generations[gpu.generation]
        self.age = constants.early if early and not reach.settled else _TUNED
        self.value_bytes = activations.bits / 8
        self.microsecond = 1e-6 * scales.kernel
        self.floor = reach.kernel_us * self.microsecond
        sheet = gpu.bandwidth_gb_s * 1e9 * self.kinds.memory_kinds.get(gpu.memory_kind, 1)
        self._bandwidth = sheet / scales.memory
        self._copy_bandwidth = self._limited(
            self._bandwidth * self.kinds.elementwise, self.kinds.sm_gb_s * 1e9 / scales.memory
        )
        self.kv_bandwidth = sheet * reach.kv_bandwidth
        # Tensor cores at full rate draw more than most GPUs may, so the power limit sets their clock.
        self._power = (gpu.watts / gpu.bf16_tflops / reach.watts_per_tflop) ** _POWER_EXPONENT if gpu.watts else 1
        self.attention_flops = gpu.tflops(activations.math) * 1e12 * self._share(reach.attention)

    def overlap(self, memory: float, arithmetic: float) -> float:
        return _norm(memory, arithmetic, self.kinds.ridge)

    def elementwise(self, size: float) -> float:
        return size / self._copy_bandwidth

    def prefill_flops(self, kind: Attention, tp: int) -> float:
        """For a query and a key. With narrow heads the softmax sets the pace, as if they were wider."""
        return max(4 * kind.heads / tp * self.reach.softmax_dim, kind.pair_flops(tp, decoding=False))

    def format(self, precision: Precision) -> tuple[FormatConstants, float]:
        """How the GPU multiplies such weights, and the data sheet's FLOPs for those units."""
        gpu = self._gpu
        if precision.bits >= 16:
            name, peak = "16-bit", gpu.tflops(precision.math)
        elif precision.name == "mxfp4":
            name = self.reach.mxfp4
            peak = (name == "mxfp4" and gpu.tflops(precision.math)) or gpu.bf16_tflops
        elif precision.math != "bf16" and gpu.tflops(precision.needs) and gpu.tflops(precision.math):
            name = "4-bit" if precision.bits < 8 else self._fp8 if precision.name == "fp8" else "8-bit"
            peak = gpu.tflops(precision.math)
        else:
            name, peak = "unpacked", gpu.bf16_tflops
        return self._formats[name], peak * 1e12 / self._scales.compute

    def matmul(self, matrix: Matrix, precision: Precision, tokens: float) -> float:
        kind, flops = self.format(precision)
        size = matrix.inputs * matrix.outputs
        memory = self._read(size, precision, kind, self.reach.bandwidth * kind.bandwidth)
        memory += tokens * (matrix.inputs + matrix.outputs) * self.value_bytes / self._bandwidth
        flops *= self._share(self.reach.matmul * kind.matmul)
        floors = kind.kernels * self.floor + self._splitting(matrix, tokens)
        quantising = self._quantising(precision, kind, tokens * matrix.inputs)
        return floors + quantising + self.overlap(memory, 2 * tokens * size / flops)

    def experts(
        self, up: Matrix, down: Matrix, precision: Precision, tokens: float, ep: int, placement: "Placement | None"
    ) -> float:
        """A layer's routed experts on the slowest of the `ep` ranks that they are spread over."""
        return self.expert_work(up, down, precision, *self._busiest_rank(up, tokens, ep, placement))

    def expert_work(self, up: Matrix, down: Matrix, precision: Precision, touched: float, rows: float) -> float:
        """On a rank that reads `touched` experts and multiplies `rows`."""
        kind, flops = self.format(precision)
        size = up.inputs * up.outputs + down.inputs * down.outputs
        reading = self._read(touched * size, precision, kind, self.reach.expert_bandwidth * kind.expert_bandwidth)
        narrow = down.inputs / (down.inputs + self.kinds.narrow_width)
        flops *= self._share(self.reach.matmul * self.reach.expert_matmul * kind.expert_matmul * narrow)
        flops = self._limited(flops, kind.expert_sm_tflops * 1e12 * narrow / self._scales.compute)
        arithmetic = 2 * (rows + touched * self.kinds.expert_padding) * size / flops
        products = _norm(reading, arithmetic, self.kinds.expert_ridge)
        # Each row's activation is read and written, and its output is read again to be summed.
        copies = self.elementwise(rows * (up.outputs + down.inputs + down.outputs) * self.value_bytes)
        floors = (self.reach.routing_us + kind.routing_us) * self.microsecond + 2 * kind.kernels * self.floor
        return floors + products + copies + self._quantising(precision, kind, rows * down.inputs)

    def _quantising(self, precision: Precision, kind: FormatConstants, values: float) -> float:
        """Narrow units need narrow inputs, so a kernel before the product reads them and writes them again."""
        if precision.bits >= 16 or kind.unpacks or kind.fused:
            return 0
        return self.elementwise(values * (self.value_bytes + (0.5 if precision.math == "fp4" else 1)))

    def _splitting(self, matrix: Matrix, tokens: float) -> float:
        """With fewer tiles than SMs, one SM goes through all the inputs, or several do and their sums are added."""
        tiles = max(1, tokens / _TILE) * matrix.outputs / _TILE
        idle = max(0, 1 - tiles / (self._gpu.sms or _USUAL_SMS))
        alone = matrix.inputs * self.kinds.input_ns * 1e-3 * self.microsecond
        return idle * min(alone, self.kinds.split_kernels * self.floor)

    def _limited(self, rate: float, sm_rate: float) -> float:
        """What is left of a rate where each SM reaches at most `sm_rate`. With 0 there is no such limit."""
        most = self._gpu.sms * sm_rate
        return 1 / self.overlap(1 / rate, 1 / most) if most else rate

    def _share(self, measured: float) -> float:
        """Of this GPU's FLOPs, for a kernel that reached `measured` on the one that stands for its generation."""
        return min(self.reach.most_flops, measured * self._power)

    def _read(self, weights: float, precision: Precision, kind: FormatConstants, share: float) -> float:
        reading = weights * precision.bits / 8 / (self._bandwidth * share)
        if not (kind.unpacks and self._gpu.sms):
            return reading
        unpacking = weights / (self._gpu.sms * self.reach.unpack_rate * 1e9) * self._scales.memory
        return _norm(reading, unpacking, _UNPACK_RIDGE)

    def _busiest_rank(
        self, matrix: Matrix, tokens: float, ep: int, placement: "Placement | None"
    ) -> tuple[float, float]:
        """The experts that it reads, and the rows that it multiplies."""
        slots, skew = (placement.slots, placement.slot_skew) if placement else (matrix.copies, self.kinds.expert_skew)
        touched = experts_touched(slots, matrix.active, tokens**self.kinds.expert_independence, skew)
        rows = tokens * matrix.active
        excess = expected_maximum(ep)
        most_touched = touched / ep + excess * sqrt(touched / ep * max(0, 1 - touched / slots))
        if placement:
            return min(max(1, most_touched), touched, -(-slots // ep)), placement.rows.busiest(tokens)
        most_rows = rows / ep * (1 + excess * sqrt(skew * ep / slots + ep / rows))
        return min(most_touched, touched, max(1, slots / ep)), min(most_rows, rows)
