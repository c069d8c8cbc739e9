"""How older releases of the engines differ from the supported ones: their defaults, and flags that changed shape."""

import re
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from dryserve.catalog.tables import read_table
from dryserve.scenario.command import Command, EngineName
from dryserve.scenario.flags import TITLES, table

_PASSES = {
    "enable_fi_allreduce_fusion": "fuse_allreduce_rms",
    "enable_fusion": "fuse_norm_quant",
    "enable_attn_fusion": "fuse_attn_quant",
    "enable_noop": "eliminate_noops",
}


class Rules(Struct, frozen=True):
    """The defaults that depend on the GPU or the model, and so are settled as the engine starts."""

    # From so many GiB. vLLM: tokens and requests in a batch. SGLang: chunk size, and the largest decode graph
    # under 4 ranks and from 4. Empty for the supported release.
    batch_tiers: tuple[tuple[float, ...], ...] = ()
    counts_graphs: bool = True  # whether vLLM's memory fraction covers CUDA graphs
    logit_bytes: int = 12  # what vLLM's sampler needs: 16-bit logits, their 32-bit copy, and working space
    caches_state: bool = True  # whether vLLM's prefix caching is on for Mamba and linear attention
    sparse_retention: bool = True  # whether vLLM keeps windows and states only where it expects a hit
    reserve: str = "by_batch"  # what SGLang's memory fraction follows


class _Change(Struct):
    before: str
    flags: dict[str, Any] = {}
    unless: list[str] = []  # flags that settle the same matter
    rules: dict[str, Any] = {}


def number(version: str) -> tuple[int, ...]:
    """A release candidate or post-release counts as its release."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def is_newer(engine: EngineName, version: str) -> bool:
    return number(version) > number(table(engine).release)


@cache
def _changes(engine: EngineName, version: str) -> list[_Change]:
    """Those made since `version`, the latest first."""
    changes = read_table(__file__, "tables/releases.json", dict[str, list[_Change]])[engine]
    return [change for change in changes if version and number(version) < number(change.before)]


def rules(command: Command) -> Rules:
    changes = _changes(command.engine, command.version)
    return msgspec.convert({name: value for change in changes for name, value in change.rules.items()}, Rules)


def with_defaults(engine: EngineName, version: str, given: dict[str, Any]) -> dict[str, Any]:
    """The flags that make the supported release behave as `version` does with those given."""
    flags = _vllm_spellings(given) if engine == "vllm" else _sglang_spellings(given)
    for change in reversed(_changes(engine, version)):
        if not any(given.get(name) for name in change.unless):
            flags = merged(change.flags, flags)
    return flags


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Nested mappings are merged too."""
    both = base | over
    for key, value in base.items():
        if isinstance(value, dict) and isinstance(inner := over.get(key), dict):
            both[key] = merged(value, inner)
    return both


def notes(command: Command) -> list[str]:
    title, supported = TITLES[command.engine], table(command.engine).release
    if not command.version or number(command.version) == number(supported):
        return []
    if is_newer(command.engine, command.version):
        return [f"{title} {command.version} is newer than dryserve knows: defaults and scheduling are {supported}'s."]
    return [f"Defaults are those of {title} {command.version}, but scheduling rules are always those of {supported}."]


def _vllm_spellings(given: dict[str, Any]) -> dict[str, Any]:
    flags = dict(given)
    if isinstance(rope := flags.get("rope_scaling"), dict):
        flags = merged({"hf_overrides": {"rope_scaling": rope}}, flags)
    if isinstance(config := flags.get("compilation_config"), dict):
        config = flags["compilation_config"] = dict(config)
        if "level" in config:
            config.setdefault("mode", config.pop("level"))
        if config.pop("full_cuda_graph", False):
            config.setdefault("cudagraph_mode", "FULL")
        if not config.pop("use_cudagraph", True):
            config.setdefault("cudagraph_mode", "NONE")
        if isinstance(passes := config.get("pass_config"), dict):
            config["pass_config"] = {_PASSES.get(name, name): value for name, value in passes.items()}
    return flags


def _sglang_spellings(given: dict[str, Any]) -> dict[str, Any]:
    flags = dict(given)
    if flags.get("enable_ep_moe"):
        flags["ep_size"] = flags.get("tp_size", 1)
    if flags.get("enable_deepep_moe"):
        flags.setdefault("moe_a2a_backend", "deepep")
    for backend in ("cutlass", "trtllm"):
        if flags.get(f"enable_flashinfer_{backend}_moe"):
            flags.setdefault("moe_runner_backend", f"flashinfer_{backend}")
    if flags.get("enable_flashinfer_allreduce_fusion"):
        flags.setdefault("flashinfer_allreduce_fusion_backend", "auto")
    return flags
