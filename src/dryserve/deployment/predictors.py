"""The predictors that may stand in for the physical model's GPU times."""

import json
import logging
import os
import tempfile
from typing import Any

from dryserve.catalog.model import GroupedAttention
from dryserve.catalog.sources import find_config
from dryserve.cost.aiconfigurator import AiconfiguratorCost, refusals
from dryserve.cost.base import Cost
from dryserve.deployment.replica import Replica
from dryserve.errors import InputError
from dryserve.scenario.flags import TITLES
from dryserve.scenario.schema import Scenario, StepTable

_SYSTEMS = {
    "a100-sxm-80gb": "a100_sxm",
    "h100-sxm": "h100_sxm",
    "h200-sxm": "h200_sxm",
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "gb200": "gb200",
    "gb300": "gb300",
    "l40s": "l40s",
    "rtx-pro-6000": "rtx_pro_6000_server",
}
_PLAIN = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "mixtral": "Mixtral"}
_MODES = {"bf16": "bfloat16", "fp16": "bfloat16", "int4": "int4_wo", "int8": "int8_wo", "mxfp4": "w4a16_mxfp4"}


def other_predictor(scenario: Scenario, replica: Replica, physical: Cost, lockstep: bool) -> Cost:
    if replica.features.speculation:
        raise InputError("predictor: its tables have no steps that draft or verify. Remove it, or the speculation.")
    if scenario.profile is not None:
        replica.notes.append("With another predictor, the profile no longer sets the GPU's times, only the host's.")
    if isinstance(scenario.predictor, StepTable):
        return replay_cost(scenario.predictor.steps, replica, physical)
    return aiconfigurator_cost(replica, physical, lockstep)


def replay_cost(path: str, replica: Replica, physical: Cost) -> Cost:
    from dryserve.cost.replay import ReplayCost
    from dryserve.cost.steps import read_steps

    table = read_steps(path)
    replica.notes.append(f"GPU times are replayed from {len(table):,} measured shapes, and interpolated between them.")
    return ReplayCost(physical, table)


def aiconfigurator_cost(replica: Replica, physical: Cost, lockstep: bool) -> Cost:
    command, gpu = replica.command, replica.gpu.name
    if gpu not in _SYSTEMS:
        raise InputError(f"predictor: AIConfigurator has no tables for {gpu}, only for {', '.join(_SYSTEMS)}.")
    try:
        from aiconfigurator_core.sdk import EngineHandle
        from aiconfigurator_core.sdk.common import DefaultHFModels
        from aiconfigurator_core.sdk.perf_database import get_latest_database_version
    except ImportError:
        raise InputError(
            "predictor: AIConfigurator is not installed. Run: pip install 'dryserve[aiconfigurator]'"
        ) from None
    logging.getLogger("aiconfigurator_core").setLevel(logging.ERROR)  # it warns of every table, used or not
    name = replica.model.name
    known = os.path.isdir(name) or name in DefaultHFModels
    config = None if known else _config(replica)
    # It would download the config of a model that it does not ship.
    with tempfile.TemporaryDirectory() as folder, refusals():
        if config:
            with open(os.path.join(folder, "config.json"), "w", encoding="utf-8") as file:
                json.dump(config, file)
        release = get_latest_database_version(_SYSTEMS[gpu], command.engine)
        settings = _parallelism(replica, lockstep) | _precisions(replica) | {"backend_version": release}
        handle = EngineHandle.compile(name if known else folder, _SYSTEMS[gpu], command.engine, **settings)
    replica.notes.append(
        f"GPU times are from AIConfigurator's tables for {TITLES[command.engine]} {release} on {_SYSTEMS[gpu]}. "
        "They ignore the node's links and the flags for CUDA graphs."
    )
    return AiconfiguratorCost(physical, handle)


def _config(replica: Replica) -> dict[str, Any]:
    """A built-in config holds only what dryserve reads, which for the plainest families is nearly enough."""
    model, command = replica.model, replica.command
    config = find_config(command.model, command.flags.get("revision"))[1]
    if "architectures" in config:
        return config
    attention = model.groups[0].attention
    if model.family not in _PLAIN or "quantization_config" in config or not isinstance(attention, GroupedAttention):
        raise InputError(f"predictor: AIConfigurator needs the whole config.json of {model.name}. Serve its folder.")
    shape = {"head_dim": attention.head_dim, "num_key_value_heads": attention.kv_heads}
    return config | shape | {"architectures": [f"{_PLAIN[model.family]}ForCausalLM"]}


def _parallelism(replica: Replica, lockstep: bool) -> dict[str, Any]:
    layout = replica.layout
    ranks = layout.schedulers if lockstep else 1
    return {
        "tp_size": layout.attention_tp,
        "pp_size": layout.pp,
        "attention_dp_size": ranks,
        "moe_ep_size": layout.ep,
        "moe_tp_size": max(1, layout.attention_tp * ranks // layout.ep),
    }


def _precisions(replica: Replica) -> dict[str, Any]:
    """It reads a checkpoint's own precisions from the config, more finely than their names say."""
    model = replica.model
    modes = {"kvcache_quant_mode": _mode(model.kv_dtype.name)}
    if model.kv_dtype.bits == 16:  # it would pair FP8 weights with FP8 attention, which needs an FP8 cache
        modes["fmha_quant_mode"] = "bfloat16"
    if replica.command.flags.get("quantization"):
        used = model.groups[-1].precisions
        modes["gemm_quant_mode"] = _mode(used["qkv"].name)
        modes["moe_quant_mode"] = _mode(used.get("experts", used["qkv"]).name)
    return modes


def _mode(precision: str) -> str:
    return _MODES.get(precision, precision)
