"""One training step, from a job to its summary."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from msgspec import structs

from dryserve.catalog.hardware import Gpu, find_gpu
from dryserve.catalog.model import Model
from dryserve.catalog.precision import BF16
from dryserve.cost.base import attended_pairs
from dryserve.cost.constants import default_constants
from dryserve.cost.kernels import Kernels
from dryserve.cost.scales import Scales
from dryserve.deployment.node import wired
from dryserve.network.devices.gpu import gpu_box
from dryserve.training.job import Job
from dryserve.training.layers import KINDS, VALUE_BYTES, Layers, Pass
from dryserve.training.load import JobSource, load_job
from dryserve.training.memory import OPTIMIZER_BYTES, stage_memory, updated
from dryserve.training.pipeline import finishes, most_held, turns
from dryserve.training.replicas import Chunk, Replicas
from dryserve.training.traffic import Traffic
from dryserve.units import GIB


def train(job: JobSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What `dryserve train --json` prints, for a job's file or its keys. `overrides` have dotted keys."""
    return _Step(*load_job(job, overrides or {})).summary()


def sequence_flops(model: Model, length: int) -> float:
    """Of both passes, with causal attention and without recomputation."""
    total = 2.0 * length * model.hidden * model.vocab
    for group in model.groups:
        weights = sum(matrix.active * matrix.inputs * matrix.outputs for matrix in group.matrices(model.hidden, 1))
        kind = group.attention
        attention = int(attended_pairs(length, kind.window or length)) * kind.pair_flops(1, decoding=False)
        total += group.count * (2 * length * weights + attention)
    return 3 * total


class _Step:
    def __init__(self, job: Job, model: Model) -> None:
        self._job = job
        self._model = model = structs.replace(model, dtype=BF16, vision=None)
        self._gpu = gpu = find_gpu(job.gpu)
        self._node, self._keys = wired(gpu, job.node, job.network)
        box = gpu_box(gpu, self._node, self._keys)
        self._kernels = Kernels(gpu, model, default_constants(), Scales(), early=False)
        traffic = Traffic(job, self._node, self._keys, self._kernels.reach.link_time)
        layers = Layers(job, model, self._kernels, traffic, box)
        self._replicas = Replicas(job, traffic, box)
        self._hand_offs = traffic.hand_offs(layers.held_bytes)
        self._chunks = _chunks(job, model, layers)
        self._stages = [tuple(self._chunks[stage :: job.pp]) for stage in range(job.pp)]
        self._orders = [turns(stage, job.pp, job.virtual_stages, job.micro_batches) for stage in range(job.pp)]

    def summary(self) -> dict[str, Any]:
        job, gpu = self._job, self._gpu
        parts = self._seconds()
        seconds, tokens = sum(parts.values()), job.global_batch * job.sequence_length
        tflops = job.global_batch * sequence_flops(self._model, job.sequence_length) / seconds / job.gpus / 1e12
        return {
            "model": self._model.name,
            "parameters": self._model.parameters(),
            "gpu": gpu.name,
            "gpus": job.gpus,
            "nodes": -(-job.gpus // self._node.gpus),
            "layout": {kind: getattr(job, kind) for kind in KINDS},
            "micro_batches": job.micro_batches,
            "network": self._keys.chosen_model,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "tokens_per_gpu_second": tokens / seconds / job.gpus,
            "tflops_per_gpu": tflops,
            "mfu": tflops / gpu.bf16_tflops,
            **{f"{name}_seconds": parts[name] for name in ("compute", "optimizer", "bubble")},
            "exposed_seconds": {kind: parts[kind] for kind in KINDS},
            **self._memory(gpu),
        }

    def _seconds(self) -> dict[str, float]:
        """The step as the busiest stage spends it."""
        job, replicas = self._job, self._replicas
        passes = [replicas.passes(chunk) for chunk in self._chunks]
        times = [(forward.work().seconds, backward.work().seconds) for forward, backward in passes]
        stages = (Pass(one for both in passes[stage :: job.pp] for one in both) for stage in range(job.pp))
        busiest = max(stages, key=lambda stage: stage.work().seconds)
        parts = {kind: job.micro_batches * seconds for kind, seconds in busiest.seconds.items()}
        ends = finishes(self._orders, times, self._hand_offs)
        unhindered = max(finishes(self._orders, times, [0] * job.pp))
        parts["bubble"] = max(unhindered - sum(parts.values()), 0) if job.pp > 1 else 0
        parts["pp"] = max(ends) - unhindered
        # A later stage gathers while the pipeline fills, and reduces while it drains.
        gathers, reductions = zip(*map(replicas.around, self._stages), strict=True)
        starts = accumulate((forward for forward, _ in times), initial=0.0)
        parts["dp"] += max(gather - start for gather, start in zip(gathers, starts, strict=False))
        parts["dp"] += max(end + reduction for end, reduction in zip(ends, reductions, strict=True)) - max(ends)
        # Adam reads and writes its state, and writes the weight. A gradient is read for its norm, used, and zeroed.
        each = 2 * OPTIMIZER_BYTES + VALUE_BYTES + 3 * job.gradient_bytes
        most = max(updated(job, sum(stage, ())) for stage in self._stages)
        return parts | {"optimizer": self._kernels.elementwise(most * each)}

    def _memory(self, gpu: Gpu) -> dict[str, Any]:
        kept = [sum(layer.kept for layer in chunk) for chunk in self._chunks]
        stages = [
            stage_memory(self._job, sum(chunks, ()), most_held(order, kept))
            for chunks, order in zip(self._stages, self._orders, strict=True)
        ]
        fullest = max(stages, key=lambda parts: sum(parts.values()))
        total, capacity = sum(fullest.values()), (gpu.memory_mib - gpu.os_memory_mib) * 2**20
        sizes = fullest | {"total": total, "capacity": capacity}
        return {
            "memory_gib": {name: size / GIB for name, size in sizes.items()},
            "fullest_stage": stages.index(fullest),
            "fits": total <= capacity,
        }


def _chunks(job: Job, model: Model, layers: Layers) -> list[Chunk]:
    """Where layers do not divide evenly, the last chunk has fewer, since it also has the output head."""
    kinds = [layers.layer(group) for group in model.groups]
    order = model.order
    count = job.pp * job.virtual_stages
    bounds = [-(-len(order) * chunk // count) for chunk in range(count + 1)]
    chunks = [tuple(kinds[at] for at in order[first:end]) for first, end in pairwise(bounds)]
    chunks[0] = (layers.embedding(), *chunks[0])
    chunks[-1] = (*chunks[-1], layers.head())
    return chunks
