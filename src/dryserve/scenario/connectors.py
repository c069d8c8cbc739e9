"""What dryserve makes of vLLM's `--kv-transfer-config`."""

from typing import Any

OFFLOADING = "OffloadingConnector"

_DEFAULT_OPTIONS: dict[str, tuple[Any, ...]] = {
    "blocks_per_chunk": (1,),
    "eviction_policy": ("lru",),
    "offload_prompt_only": (True,),
    "spec_name": ("CPUOffloadingSpec",),
    "store_threshold": (0, 1),
    "sync_load_budget_bytes": (0,),
}
_KEYS = {"kv_connector", "kv_role", "kv_connector_extra_config", "engine_id", "kv_load_failure_policy"}


def connector(config: Any) -> Any:
    return config.get("kv_connector") if isinstance(config, dict) else None


def options(config: dict[str, Any]) -> dict[str, Any]:
    extra = config.get("kv_connector_extra_config")
    return extra if isinstance(extra, dict) else {}


def is_modelled(config: Any) -> bool:
    """No connector, or the offloading one with its default options."""
    if connector(config) != OFFLOADING:
        return not config
    usual = (
        name == "cpu_bytes_to_use" or value in _DEFAULT_OPTIONS.get(name, ()) for name, value in options(config).items()
    )
    return config.keys() <= _KEYS and config.get("kv_role") == "kv_both" and all(usual)
