"""How vLLM resolves its defaults and sizes its KV cache as it starts."""

from typing import Any

from msgspec import structs

from dryserve.deployment.experts import check_experts, vllm_settings
from dryserve.deployment.replica import Layout, Replica, given, ranks, setting, spelled, tier, whole
from dryserve.deployment.vllm_offload import check_tiers as check_tiers
from dryserve.deployment.vllm_offload import with_tiers as with_tiers
from dryserve.deployment.vllm_pool import LOW_LATENCY_TOKENS, Pool
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.scenario.releases import rules
from dryserve.units import UNLIMITED

# From so many GiB: the tokens and the requests of a batch.
_TIERS = ((0, 2048, 256), (70, 8192, 1024), (160, 16384, 1024))


def layout(command: Command) -> Layout:
    tp = ranks(command, "tensor_parallel_size")
    pp = ranks(command, "pipeline_parallel_size")
    dp = ranks(command, "data_parallel_size")
    ep = tp * dp if command.flags.get("enable_expert_parallel") else 1
    moe = vllm_settings(command, dp, ep)
    return Layout(tp, pp, tp * pp * dp, tp, expert_split=dp, schedulers=dp, shares_experts=dp > 1, ep=ep, moe=moe)


def start(replica: Replica) -> tuple[VllmSettings, int]:
    """The scheduler's settings, and the "GPU KV cache size" of the log."""
    command = replica.command
    if command.flags.get("enable_expert_parallel") and not replica.model.has_experts:
        raise InputError(f"vLLM would not start: {replica.model.name} has no experts. Remove --enable-expert-parallel.")
    check_experts(replica)
    fit_length = command.flags.get("max_model_len") == -1
    length = _length(replica)
    overlapped = setting(command, "async_scheduling", True)
    budget, seqs = batch_limits(replica)
    caching = setting(command, "enable_prefix_caching", rules(command).caches_state or not replica.model.state_bytes(1))
    pool = Pool(replica, budget * (replica.layout.pp + overlapped), caching)
    pool.size(length, budget, seqs)
    longest = pool.longest_request(length)
    if longest < length:
        if not (fit_length and longest):
            raise InputError(_too_long(replica, length, longest))
        replica.notes.append(f"--max-model-len auto chose {longest:,} tokens, the most that the KV cache holds.")
        length = longest
    resolved: dict[str, Any] = {
        "max_model_len": length,
        "max_num_batched_tokens": budget,
        "enable_prefix_caching": caching,
    }
    settings = VllmSettings(**given(command, VllmSettings) | resolved | pool.settings(length, seqs))
    _check(structs.replace(settings, max_num_seqs=seqs))
    return settings, replica.kv_tokens or pool.logged_tokens(length)


def _check(settings: VllmSettings) -> None:
    for flag, limit in (("max_num_active_seqs", "max_num_seqs"), ("long_prefill_token_threshold", "max_model_len")):
        value, most = getattr(settings, flag), getattr(settings, limit)
        if most < value < UNLIMITED:
            raise InputError(f"{spelled(flag)} ({value}) is above {spelled(limit)} ({most}). Lower it.")
    if not settings.enable_chunked_prefill and settings.max_num_scheduled_tokens < settings.max_model_len:
        raise InputError(
            "Without chunked prefill, a prompt longer than --max-num-scheduled-tokens would wait for ever. "
            f"Raise it to --max-model-len ({settings.max_model_len}), or leave chunked prefill on."
        )


def _length(replica: Replica) -> int:
    """Before it is fitted to the KV cache."""
    if replica.command.flags.get("max_model_len") in (None, -1):
        return replica.model.short_length or replica.model.max_length
    return replica.max_length("max_model_len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")


def batch_limits(replica: Replica) -> tuple[int, int]:
    """The tokens and the requests of a batch."""
    command, gpu = replica.command, replica.gpu
    length, chunked = _length(replica), setting(command, "enable_chunked_prefill", True)
    tiers = rules(command).batch_tiers or _TIERS
    held_back = "a100" in gpu.device.lower() or gpu.compute_capability == 12.1
    budget, seqs = tier(tiers[:1] if held_back else tiers, gpu)
    if replica.layout.moe.all_to_all == "low_latency":
        budget = LOW_LATENCY_TOKENS
    if command.flags.get("performance_mode") == "throughput":
        budget, seqs = 2 * budget, 2 * seqs
    if not chunked:
        budget = max(budget, length)
    budget = whole(command, "max_num_batched_tokens", min(budget, whole(command, "max_num_seqs", seqs) * length))
    seqs = whole(command, "max_num_seqs", min(seqs, budget))
    if budget < length and not chunked:
        raise InputError(
            f"Without chunked prefill, --max-num-batched-tokens ({budget}) must be at least --max-model-len "
            f"({length}). Raise the first, lower the second, or leave chunked prefill on."
        )
    if budget < seqs:
        raise InputError(
            f"--max-num-batched-tokens ({budget}) must be at least --max-num-seqs ({seqs}). "
            "Raise the first or lower the second."
        )
    return budget, seqs


def _too_long(replica: Replica, length: int, longest: int) -> str:
    flags = replica.command.flags
    if replica.kv_tokens:
        grow = "raise kv_tokens"
    elif "num_gpu_blocks_override" in flags:
        grow = "raise --num-gpu-blocks-override"
    elif "kv_cache_memory_bytes" in flags:
        grow = "raise --kv-cache-memory-bytes"
    else:
        grow = "make room with --gpu-memory-utilization, --kv-cache-dtype fp8 or --tensor-parallel-size"
    shorten = f"Set --max-model-len to {longest} or less (or to auto), or {grow}" if longest else f"To start, {grow}"
    return (
        f"vLLM would not start: one request of the maximum length, {length} tokens, does not fit in the KV cache "
        f"of {replica.model.name} on {replica.gpu.name}. {shorten}."
    )
