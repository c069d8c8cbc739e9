"""Reading a job, and refusing one that no framework could run."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import inspect as types

from dryserve.catalog.architecture import describe_model
from dryserve.catalog.hardware import find_gpu
from dryserve.catalog.model import GroupedAttention, Model, MoeMlp, StateMixer
from dryserve.catalog.sources import find_config
from dryserve.errors import InputError
from dryserve.network.keys.gpu import GpuParts
from dryserve.scenario.conform import KeyProblem, conform, converted
from dryserve.scenario.draft import Draft, make_absolute
from dryserve.scenario.fabric import serving_fabric
from dryserve.training.job import Job

MAX_GPUS = 1 << 20
MAX_PASSES = 1 << 19  # of a micro-batch through a chunk of layers

_EXAMPLES = {"gpu": "h100-sxm", "model": "Qwen/Qwen3-8B", "sequence_length": 8192, "global_batch": 128}

JobSource = str | os.PathLike[str] | Mapping[str, Any]


def load_job(source: JobSource, overrides: Mapping[str, Any]) -> tuple[Job, Model]:
    draft = Draft(source)
    if isinstance(source, Mapping):
        draft.name = "job"
    for key, value in overrides.items():
        draft.override(str(key), value)
    try:
        job = _job(draft)
        model = _model(job.model, draft.folder_of(("model",)))
        for key, message in (*_layout_problems(job), *_hardware_problems(job), *_model_problems(job, model)):
            raise KeyProblem(tuple(key.split(".")), message)
    except KeyProblem as problem:
        raise InputError(f"{draft.place(problem.path)}: {problem}") from None
    return job, model


def _job(draft: Draft) -> Job:
    if draft.flags or draft.prefill_flags:
        raise InputError("override: a training job has no launch command. Set one of its keys, such as tp=8.")
    data = conform(draft.data, types.type_info(Job))
    for key, example in _EXAMPLES.items():
        if key not in data:
            raise KeyProblem((), f"the key {key} is missing. Add it, as in `{key}: {example}`.")
    if isinstance(data.get("network"), dict):
        make_absolute(draft, data["network"], ("network", "topology_file"))
        data["network"] = serving_fabric(data["network"])
    job: Job = converted(data, Job)
    return job


def _model(name: str, folder: str) -> Model:
    path = os.path.join(folder, os.path.expanduser(name))
    try:
        return describe_model(*find_config(os.path.abspath(path) if name and os.path.isdir(path) else name))
    except InputError as error:
        raise KeyProblem(("model",), str(error)) from None


def _layout_problems(job: Job) -> Iterator[tuple[str, str]]:
    if job.gpus > MAX_GPUS:
        yield "dp", f"dp x tp x cp x pp is {job.gpus:,} GPUs, over the limit of {MAX_GPUS:,}. Lower one of them."
    if job.global_batch % (least := job.dp * job.micro_batch):
        yield "global_batch", f"global_batch must be a multiple of dp x micro_batch, which is {least:,}."
    if job.micro_batches * job.pp * job.virtual_stages > MAX_PASSES:
        yield "global_batch", f"micro-batches x pp x virtual_stages is over {MAX_PASSES:,}. Lower global_batch."
    if job.virtual_stages > 1 and job.pp == 1:
        yield "virtual_stages", "virtual_stages has no effect without a pipeline. Remove it, or raise pp."
    if job.virtual_stages > 1 and job.micro_batches % job.pp:
        problem = f"interleaving needs a multiple of pp ({job.pp}) micro-batches, not {job.micro_batches:,}"
        yield "virtual_stages", f"{problem}. Change global_batch."
    if job.replicas % job.ep:
        yield "ep", f"ep must divide dp x cp, which is {job.replicas:,}."
    if job.sequence_length % job.cp:
        yield "cp", "cp must divide sequence_length."
    if job.overlap_tp and not (job.tp > 1 and job.sequence_parallel):
        yield "overlap_tp", "overlap_tp needs sequence_parallel and a tp over 1. Remove it, or change those."
    if job.expert_dispatch == "deepep" and job.ep == 1:
        yield "expert_dispatch", "expert_dispatch has no effect without an ep over 1. Remove it, or raise ep."
    if job.expert_imbalance > job.ep:
        yield "expert_imbalance", f"expert_imbalance cannot exceed ep ({job.ep}), where one rank has every token."


def _hardware_problems(job: Job) -> Iterator[tuple[str, str]]:
    try:
        gpu = find_gpu(job.gpu)
    except InputError as error:
        raise KeyProblem(("gpu",), str(error)) from None
    if job.network is None:
        return
    if job.network.placement is not None:
        yield "network.placement", "network: placement is for serving. A job's ranks fill nodes in order. Remove it."
    parts = job.network.gpu or GpuParts()
    if gpu.sms and parts.sms not in (None, gpu.sms):
        yield "network.gpu.sms", f"network: gpu.sms is for serving. A job has all {gpu.sms} SMs. Remove it."


def _model_problems(job: Job, model: Model) -> Iterator[tuple[str, str]]:
    layers = sum(group.count for group in model.groups)
    if model.sparse:
        yield "model", f"{model.name} has sparse attention, whose training is not modelled. Choose another model."
    if job.pp * job.virtual_stages > layers:
        yield "pp", f"pp x virtual_stages cannot exceed the {layers} layers of {model.name}."
    if job.ep > 1 and not model.has_experts:
        yield "ep", f"{model.name} has no experts. Remove ep."
    for group in model.groups:
        kind = group.attention
        if kind.heads % job.tp:
            yield "tp", f"tp must divide the {kind.heads} attention heads of {model.name}."
        if isinstance(kind, GroupedAttention) and max(kind.kv_heads, job.tp) % min(kind.kv_heads, job.tp):
            yield "tp", f"tp must divide the {kind.kv_heads} KV heads of {model.name}, or be a multiple of them."
        if isinstance(kind, StateMixer) and job.cp > 1:
            yield "cp", f"cp is not modelled for the Mamba or linear layers of {model.name}. Remove it."
        if isinstance(group.mlp, MoeMlp) and group.mlp.experts % job.ep:
            yield "ep", f"ep must divide the {group.mlp.experts} experts of {model.name}."
