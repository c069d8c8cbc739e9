"""The sizes and speeds of HiCache's tiers."""

from math import inf
from typing import Annotated

from msgspec import Meta, Struct, ValidationError, convert, structs

from dryserve.deployment.replica import Replica, setting
from dryserve.deployment.tiers import TierLinks
from dryserve.engines.sglang.settings import HiCacheSettings, SglangSettings
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario, Tiers
from dryserve.units import GIB, SECOND

_RATIO = 2.0
_RESERVE = 10 * GIB  # of host memory, which SGLang leaves when it chooses the size itself
_SHARE = 0.8  # that it takes of the rest

_Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class _Prefetch(Struct):
    """The keys of --hicache-storage-backend-extra-config that steer the scheduler. The others are the backend's."""

    prefetch_threshold: Annotated[int, Meta(ge=1, le=2**40)] = 256
    prefetch_timeout_base: _Seconds = 1.0
    prefetch_timeout_per_ki_token: _Seconds = 0.25


def hicache(settings: SglangSettings, replica: Replica, links: TierLinks, gpu_share: float) -> HiCacheSettings | None:
    """`gpu_share` is the `--mem-fraction-static` in force."""
    command, model, page = replica.command, replica.model, settings.page_size
    if not command.flags.get("enable_hierarchical_cache"):
        if any(command.flags.get(flag) for flag in ("hicache_ratio", "hicache_size", "hicache_storage_backend")):
            replica.notes.append("The --hicache flags have no effect without --enable-hierarchical-cache.")
        return None
    if settings.disable_radix_cache:
        raise InputError("SGLang does not start with both --enable-hierarchical-cache and --disable-radix-cache.")
    if model.sliding_window or model.state_bytes(1):
        replica.notes.append("HiCache is simulated as if every layer kept every token, so its hits are approximate.")
    tiers = HiCacheSettings(
        host_tokens=(_host_tokens(settings, replica, links, gpu_share) // page + 1) * page,
        host_time=SECOND / links.host_rate,
        layers=max(sum(group.count for group in model.groups) // settings.pp_size, 1),
    )
    if not _stores(command):
        return tiers
    tokens = links.storage_tokens / (1 if links.storage_shared else replica.layout.schedulers)
    if tokens < page:
        raise InputError("tiers.storage_gb does not hold one page of KV. Raise it.")
    return structs.replace(
        tiers,
        storage_tokens=0 if tokens == inf else int(min(tokens, 2**60)) // page * page,
        storage_time=SECOND / links.storage_rate,
        storage_latency=links.storage_latency,
        storage_shared=links.storage_shared,
        **structs.asdict(_prefetch(replica)),
    )


def check_tiers(scenario: Scenario) -> None:
    """Refuse the keys of `tiers` that no command of the scenario uses."""
    tiers, unset = scenario.tiers or Tiers(), Tiers()
    command = (scenario.prefill and scenario.prefill.serve) or scenario.serve
    for key in Tiers.__struct_fields__:
        if getattr(tiers, key) == getattr(unset, key):
            continue
        if not command.flags.get("enable_hierarchical_cache"):
            raise InputError(f"tiers.{key} has no effect without --enable-hierarchical-cache. Add that, or remove it.")
        if key != "host_gb_s" and not _stores(command):
            raise InputError(f"tiers.{key} has no effect without --hicache-storage-backend. Add that, or remove it.")


def _stores(command: Command) -> bool:
    return bool(command.flags.get("hicache_storage_backend"))


def _host_tokens(settings: SglangSettings, replica: Replica, links: TierLinks, gpu_share: float) -> int:
    command, gpu = replica.command, replica.gpu
    if gpu.memory_kind == "lpddr":
        room = replica.free_bytes() * (1 - gpu_share)
        where = f"that SGLang leaves of the one memory that a {gpu.name}'s CPU and GPU share"
        remedy = "lower --mem-fraction-static, though the same memory serves better as KV cache"
    else:
        room = links.host_bytes / links.ranks
        where = "of the node's memory that falls to each GPU"
        remedy = "set node.host_memory_gb and node.gpus to your machine's"
    if size := setting(command, "hicache_size", 0):
        flag, tokens = "--hicache-size", int(size * 1e9 // links.token_bytes)
    elif ratio := setting(command, "hicache_ratio", 0):
        flag, tokens = "--hicache-ratio", int(settings.max_total_tokens * ratio)
    else:
        flag, tokens = "HiCache's default --hicache-ratio", int(settings.max_total_tokens * _RATIO)
        reserve = _RESERVE * links.node_share
        if 0 < (fitting := int((room - reserve) * _SHARE / links.token_bytes)) < tokens:
            replica.notes.append(f"Host memory limits HiCache to {fitting:,} tokens, not twice the GPU's.")
            tokens = fitting
    if tokens * links.token_bytes > room:
        raise InputError(
            f"{flag} asks for {tokens * links.token_bytes / 1e9:,.1f} GB, more than the {room / 1e9:,.1f} GB {where}. "
            f"Lower it, or {remedy}."
        )
    return tokens


def _prefetch(replica: Replica) -> _Prefetch:
    flag = "--hicache-storage-backend-extra-config"
    config = replica.command.flags.get("hicache_storage_backend_extra_config") or {}
    if isinstance(config, str) and config.startswith("@"):
        replica.notes.append(f"The file of {flag} is not read. Give its prefetch settings as JSON.")
        return _Prefetch()
    try:
        return convert(config, _Prefetch)
    except ValidationError as error:
        raise InputError(f"{flag} must be a JSON object with numbers for its prefetch settings: {error}.") from error
