"""The model as a launch command has it served."""

from typing import Any

from dryserve.catalog.architecture import describe_model
from dryserve.catalog.hardware import Gpu
from dryserve.catalog.model import Model
from dryserve.catalog.sources import find_config
from dryserve.deployment.replica import setting, spelled
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.scenario.releases import merged

_OVERRIDES = {"vllm": "hf_overrides", "sglang": "json_model_override_args"}


def load_model(command: Command, gpu: Gpu) -> Model:
    name, config = find_config(command.model, command.flags.get("revision"))
    config = _overridden(command, config)
    kv_dtype = setting(command, "kv_cache_dtype", "auto")
    sparse = config.get("model_type") in ("deepseek_v32", "glm_moe_dsa")
    if kv_dtype == "auto" and sparse and command.engine == "sglang" and gpu.generation.startswith("blackwell"):
        kv_dtype = "fp8"
    dtype = setting(command, "dtype", "auto")
    return describe_model(
        name, config, command.flags.get("quantization"), dtype, kv_dtype, _state_dtype(command, config)
    )


def _overridden(command: Command, config: dict[str, Any]) -> dict[str, Any]:
    flag = _OVERRIDES[command.engine]
    changes = setting(command, flag, {})
    if not isinstance(changes, dict):
        raise InputError(f"""{spelled(flag)} takes a JSON object, such as '{{"max_position_embeddings": 65536}}'.""")
    return merged(config, changes) if changes else config


def _state_dtype(command: Command, config: dict[str, Any]) -> str | None:
    """None leaves it to the config, and else 32 bits."""
    for flag in ("mamba_ssm_dtype", "mamba_ssm_cache_dtype"):
        if (dtype := setting(command, flag, "auto")) != "auto":
            return str(dtype)
    if command.engine == "vllm" and config.get("model_type") == "qwen3_next":
        return "float32" if command.flags.get("mamba_cache_dtype") == "float32" else "bfloat16"
    return None
