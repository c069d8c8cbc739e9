"""What a micro-batch costs in one layer, on one rank: the time of its two passes, and the memory that it keeps."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dryserve.catalog.model import LayerGroup, Matrix, Model, MoeMlp, StateMixer
from dryserve.catalog.precision import BF16
from dryserve.cost.base import attended_pairs
from dryserve.cost.kernels import Kernels
from dryserve.network.devices.gpu import GpuBox
from dryserve.training.job import Job
from dryserve.training.overlap import Side, Work, exposed
from dryserve.training.traffic import Operation, Traffic, Transfer

KINDS = ("dp", "tp", "cp", "ep", "pp")
VALUE_BYTES = 2
_ATTENTION_BACKWARD = 2.5  # five products against two, since FlashAttention computes the scores again
_ELEMENTWISE_BACKWARD = 2  # it reads what was kept, as well as the gradient
_LOSS_BYTES = 4  # the softmax is kept in 32 bits


class Pass:
    def __init__(self, parts: Iterable["Pass"] = ()) -> None:
        self.seconds = dict.fromkeys(("compute", *KINDS), 0.0)  # of communication, only what is exposed
        self.moved = 0.0  # bytes to and from memory
        for part in parts:
            self.moved += part.moved
            for kind, seconds in part.seconds.items():
                self.seconds[kind] += seconds

    def work(self) -> Work:
        return Work(sum(self.seconds.values()), self.moved)


class Layer:
    """The embedding and the output head are layers too."""

    def __init__(self) -> None:
        self.forward, self.backward = Pass(), Pass()
        self.dense = self.experts = 0.0  # parameters
        self.kept = 0.0  # bytes, from the forward pass to the backward one
        self.working = 0.0  # more bytes while it is recomputed


class _Product(NamedTuple):
    forward: Work
    input_gradient: Work
    weight_gradient: Work


class Layers:
    def __init__(self, job: Job, model: Model, kernels: Kernels, traffic: Traffic, box: GpuBox) -> None:
        self._job, self._model, self._kernels, self._traffic, self._box = job, model, kernels, traffic, box
        self._hidden_bytes = job.tokens * model.hidden * VALUE_BYTES
        self.held_bytes = job.own_tokens * model.hidden * VALUE_BYTES

    def embedding(self) -> Layer:
        layer = Layer()
        layer.dense = self._model.vocab * self._model.hidden / self._job.tp
        self._elementwise(layer, 2 * self._hidden_bytes, kernels=1)
        self._run(layer.forward, None, "tp", self._sum(self._hidden_bytes))
        self._run(layer.backward, None, "tp", self._gather(self._hidden_bytes))
        return layer

    def head(self) -> Layer:
        job, model, layer = self._job, self._model, Layer()
        matrix = Matrix("out", model.hidden, model.vocab / job.tp)
        self._widen(layer, self._product(matrix, job.tokens), self._hidden_bytes)
        logits = job.tokens * matrix.outputs
        self._elementwise(layer, 2 * self.held_bytes + logits * (VALUE_BYTES + _LOSS_BYTES), kernels=2)
        layer.dense = model.hidden + (0 if model.tied_embeddings and job.pp == 1 else matrix.inputs * matrix.outputs)
        layer.kept = 2 * self.held_bytes + logits * _LOSS_BYTES
        return layer

    def layer(self, group: LayerGroup) -> Layer:
        job, hidden, layer = self._job, self._model.hidden, Layer()
        if matrices := group.attention.matrices(hidden, job.tp):
            self._block(layer, matrices)
            self._attention(layer, group)
        matrices = group.mlp.matrices(hidden, job.tp)
        if isinstance(group.mlp, MoeMlp):
            self._experts(layer, group.mlp, matrices)
        elif matrices:
            self._block(layer, matrices)
        if job.recompute == "full":
            layer.backward = Pass((layer.forward, layer.backward))
            layer.kept, layer.working = self.held_bytes, layer.kept
        return layer

    def _block(self, layer: Layer, matrices: list[Matrix]) -> None:
        """A norm, and the products of attention or a dense MLP."""
        tokens = self._job.tokens
        first, *between, last = (self._product(matrix, tokens) for matrix in matrices)
        self._norm(layer)
        self._widen(layer, first, self._hidden_bytes)
        for product in between:
            self._plain(layer, product)
        self._activation(layer, matrices, tokens)
        self._narrow(layer, last, self._hidden_bytes)
        layer.dense += sum(matrix.inputs * matrix.outputs for matrix in matrices)

    def _attention(self, layer: Layer, group: LayerGroup) -> None:
        job, kernels, traffic, kind = self._job, self._kernels, self._traffic, group.attention
        if isinstance(kind, StateMixer):
            flops = job.tokens * kind.token_flops(job.tp, decoding=False) / kernels.kinds.scan
        else:
            pairs = attended_pairs(job.sequence_length, kind.window or job.sequence_length) * job.micro_batch / job.cp
            flops = (pairs + job.tokens * kernels.reach.ramp_keys) * kernels.prefill_flops(kind, job.tp)
        seconds = kernels.reach.attention_us * kernels.microsecond + flops / kernels.attention_flops
        keys = job.tokens * job.cp * kind.cached_values(job.tp) * VALUE_BYTES
        gather = traffic.run(traffic.cp, "all_gather", keys)
        self._run(layer.forward, Work(seconds, keys), "cp", gather)
        gradients = traffic.run(traffic.cp, "reduce_scatter", keys)
        self._run(layer.backward, Work(seconds * _ATTENTION_BACKWARD, 2 * keys), "cp", gather + gradients)

    def _experts(self, layer: Layer, mlp: MoeMlp, matrices: list[Matrix]) -> None:
        """With thousands of rows each, experts are multiplied as dense matrices are."""
        job, traffic = self._job, self._traffic
        up, down = (matrix for matrix in matrices if matrix.role == "experts")
        own, rows = mlp.experts // job.ep, job.tokens * mlp.active * job.expert_imbalance
        self._norm(layer)
        for matrix in matrices:
            if matrix.role != "experts":
                self._plain(layer, self._product(matrix, job.tokens))
                layer.dense += matrix.inputs * matrix.outputs
        if mlp.shared_width:
            self._activation(layer, [matrix for matrix in matrices if matrix.role == "shared"][:2], job.tokens)
        routed = rows * up.inputs * VALUE_BYTES
        # Rows are sorted by expert and summed again. For an all-to-all, they are sorted for the way there and back too.
        self._elementwise(layer, 2 * routed * (1 + 1 / mlp.active), kernels=2)
        if job.expert_dispatch == "deepep":
            exchanges = traffic.deepep(mlp, round(up.inputs), job.own_tokens * job.expert_imbalance)
        else:
            exchanges = 2 * traffic.run(traffic.ep, "all_to_all", routed * job.own_tokens / job.tokens)
        for one in layer.forward, layer.backward:
            self._run(one, Work(self._kernels.reach.routing_us * self._kernels.microsecond, 0))
            self._run(one, None, "ep", exchanges)
        if job.ep > 1 and own > 1 and job.expert_dispatch == "all-to-all":
            self._elementwise(layer, 4 * routed, kernels=2)
        among_tp = routed if job.ep > 1 and job.sequence_parallel else self._hidden_bytes
        self._widen(layer, self._product(up, rows / own, own), among_tp)
        self._activation(layer, [up, down], rows)
        self._narrow(layer, self._product(down, rows / own, own), among_tp)
        layer.experts = own * (up.inputs * up.outputs + down.inputs * down.outputs)
        layer.kept += 2 * routed

    def _norm(self, layer: Layer) -> None:
        layer.dense += self._model.hidden
        layer.kept += self.held_bytes
        self._elementwise(layer, 4 * self.held_bytes, self._kernels.kinds.block_kernels / 2, self.held_bytes)

    def _activation(self, layer: Layer, matrices: list[Matrix], rows: float) -> None:
        """RoPE or the activation function. Attention's output is not cheap to compute again."""
        output = rows * matrices[-1].inputs * VALUE_BYTES
        cheap = 0 if matrices[-1].role == "out" else output
        layer.kept += rows * sum(matrix.outputs for matrix in matrices[:-1]) * VALUE_BYTES + output - cheap
        self._elementwise(layer, 3 * output, self._kernels.kinds.block_kernels / 2, cheap)

    def _elementwise(self, layer: Layer, moved: float, kernels: float, output: float = 0) -> None:
        """`output` is what selective recomputation need not keep."""
        again = bool(output) and self._job.recompute == "selective"
        layer.kept += 0 if again else output
        seconds = kernels * self._kernels.floor + self._kernels.elementwise(moved)
        self._run(layer.forward, Work(seconds, moved))
        times = _ELEMENTWISE_BACKWARD + again
        self._run(layer.backward, Work(times * seconds, times * moved))

    def _product(self, matrix: Matrix, rows: float, copies: int = 1) -> _Product:
        inputs, outputs = matrix.inputs, matrix.outputs
        moved = copies * (inputs * outputs + rows * (inputs + outputs)) * VALUE_BYTES

        def work(tall: float, deep: float, wide: float) -> Work:
            return Work(copies * self._kernels.matmul(Matrix(matrix.role, deep, wide), BF16, tall), moved)

        return _Product(work(rows, inputs, outputs), work(rows, outputs, inputs), work(inputs, rows, outputs))

    def _plain(self, layer: Layer, product: _Product) -> None:
        self._run(layer.forward, product.forward)
        self._run(layer.backward, product.input_gradient)
        self._run(layer.backward, product.weight_gradient)

    def _widen(self, layer: Layer, product: _Product, size: float) -> None:
        """Split by columns. Going backward, each product is independent of one collective, which runs beside it."""
        self._run(layer.forward, product.forward, "tp", self._gather(size), self._job.overlap_tp)
        self._run(layer.backward, product.input_gradient, "tp", self._gather(size))
        self._run(layer.backward, product.weight_gradient, "tp", self._sum(size))

    def _narrow(self, layer: Layer, product: _Product, size: float) -> None:
        """Split by rows."""
        self._run(layer.forward, product.forward, "tp", self._sum(size), self._job.overlap_tp)
        self._run(layer.backward, product.input_gradient, "tp", self._gather(size), self._job.overlap_tp)
        self._run(layer.backward, product.weight_gradient)

    def _gather(self, size: float) -> list[Transfer]:
        return self._traffic.run(self._traffic.tp, "all_gather", size) if self._job.sequence_parallel else []

    def _sum(self, size: float) -> list[Transfer]:
        operation: Operation = "reduce_scatter" if self._job.sequence_parallel else "all_reduce"
        return self._traffic.run(self._traffic.tp, operation, size)

    def _run(
        self, into: Pass, work: Work | None, kind: str = "", transfers: Sequence[Transfer] = (), beside: bool = True
    ) -> None:
        if work:
            into.seconds["compute"] += work.seconds
            into.moved += work.moved
        if transfers:
            sides = [Side(transfer) for transfer in transfers]
            into.seconds[kind] += exposed(self._box, [work] if work else [], sides, beside)
