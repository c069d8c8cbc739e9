"""The predictors that may stand in for the physical model's GPU times."""

import json
import os
import tempfile
from typing import Any

from dryserve.catalog.sources import find_config
from dryserve.cost.aiconfigurator import AiconfiguratorCost, refusals
from dryserve.cost.base import Cost
from dryserve.deployment.replica import Replica
from dryserve.errors import InputError
from dryserve.scenario.flags import TITLES

_SYSTEMS = {
    "a100-sxm-80gb": "a100_sxm",
    "h100-sxm": "h100_sxm",
    "h200-sxm": "h200_sxm",
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "gb200": "gb200",
    "l40s": "l40s",
    "rtx-pro-6000": "rtx_pro_6000_server",
}
_MODES = {"bf16": "bfloat16", "fp16": "bfloat16", "int4": "int4_wo", "int8": "int8_wo", "mxfp4": "w4a16_mxfp4"}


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
        from aiconfigurator_core.sdk.perf_database import get_latest_database_version
    except ImportError:
        raise InputError(
            "predictor: AIConfigurator is not installed. Run: pip install 'dryserve[aiconfigurator]'"
        ) from None
    config = find_config(command.model, command.flags.get("revision"))[1]
    # Given a folder, it downloads nothing.
    with tempfile.TemporaryDirectory() as folder, refusals():
        with open(os.path.join(folder, "config.json"), "w", encoding="utf-8") as file:
            json.dump(config, file)
        release = get_latest_database_version(_SYSTEMS[gpu], command.engine)
        settings = _parallelism(replica, lockstep) | _precisions(replica)
        handle = EngineHandle.compile(folder, _SYSTEMS[gpu], command.engine, backend_version=release, **settings)
    replica.notes.append(
        f"GPU times are from AIConfigurator's tables for {TITLES[command.engine]} {release} on {_SYSTEMS[gpu]}. "
        "They ignore the node's links and the flags for CUDA graphs."
    )
    return AiconfiguratorCost(physical, handle)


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
    if replica.command.flags.get("quantization"):
        used = model.groups[-1].precisions
        modes["gemm_quant_mode"] = _mode(used["qkv"].name)
        modes["moe_quant_mode"] = _mode(used.get("experts", used["qkv"]).name)
    return modes


def _mode(precision: str) -> str:
    return _MODES.get(precision, precision)
