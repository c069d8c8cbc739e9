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
_MOST_DESCRIBED = 16

_described: dict[str, Model] = {}  # a search deploys the same few models again and again


def load_model(command: Command, gpu: Gpu) -> Model:
    name, config = find_config(command.model, command.flags.get("revision"))
    config = _overridden(command, config)
    kv_dtype = setting(command, "kv_cache_dtype", "auto")
    sparse = config.get("model_type") in ("deepseek_v32", "glm_moe_dsa")
    if kv_dtype == "auto" and sparse and command.engine == "sglang" and gpu.generation.startswith("blackwell"):
        kv_dtype = "fp8"
    flags = (
        command.flags.get("quantization"),
        setting(command, "dtype", "auto"),
        kv_dtype,
        _state_dtype(command, config),
    )
    key = repr((name, config, flags))
    if key not in _described:
        if len(_described) >= _MOST_DESCRIBED:
            _described.clear()
        _described[key] = describe_model(name, config, *flags)
    return _described[key]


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


def model_facts(model: Model) -> dict[str, Any]:
    """What a result says of it."""
    return {
        "name": model.name,
        "parameters": model.parameters(),
        "precision": model.precision(),
        "weights_gb": round(model.weight_bytes() / 1e9, 2),
        "kv_precision": model.kv_dtype.name,
    }
