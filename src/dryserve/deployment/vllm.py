"""How vLLM resolves its defaults and sizes its KV cache as it starts."""

from bisect import bisect_right
from math import ceil
from typing import Any

from dryserve.deployment.replica import Layout, Replica, fraction, given, ranks, setting, spelled, whole
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.units import MIB, UNLIMITED

# vLLM measures these in a profiling run, so they are estimates.
SAMPLER_BYTES_PER_LOGIT = 12  # the 16-bit logits, their 32-bit copy, and working space
LIBRARY_BYTES = 100 * MIB  # workspaces outside PyTorch
GRAPH_BYTES = 500 * MIB


def layout(command: Command) -> Layout:
    tp = ranks(command, "tensor_parallel_size")
    pp = ranks(command, "pipeline_parallel_size")
    dp = ranks(command, "data_parallel_size")
    ep = tp * dp if command.flags.get("enable_expert_parallel") else 1
    return Layout(tp, pp, tp * pp * dp, tp, expert_split=dp, schedulers=dp, shares_experts=dp > 1, ep=ep)


def start(replica: Replica) -> tuple[VllmSettings, int]:
    """The scheduler's settings, and the "GPU KV cache size" of the log."""
    command = replica.command
    fit_length = command.flags.get("max_model_len") in (-1, "auto")
    length = (
        replica.model.max_length if fit_length else replica.max_length("max_model_len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    )
    chunked = setting(command, "enable_chunked_prefill", True)
    overlapped = setting(command, "async_scheduling", True)
    budget, seqs = _batch_limits(replica, length, chunked)
    pool = _Pool(replica, _block_size(replica), in_flight=budget * (2 if overlapped else 1))
    pool.size(length, budget, seqs)
    longest = pool.longest_request(length)
    if longest < length:
        if not (fit_length and longest):
            raise InputError(_too_long(replica, length, longest))
        replica.notes.append(f"--max-model-len auto chose {longest:,} tokens, the most that the KV cache holds.")
        length = longest
    resolved: dict[str, Any] = {
        "num_gpu_blocks": pool.scheduler_blocks(length),
        "block_size": pool.block_size,
        "max_model_len": length,
        "max_num_batched_tokens": budget,
        "max_num_seqs": seqs,
    }
    settings = VllmSettings(**given(command, VllmSettings) | resolved)
    _check(settings)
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


def _batch_limits(replica: Replica, length: int, chunked: bool) -> tuple[int, int]:
    command, gpu = replica.command, replica.gpu
    budget, seqs = 2048, 256
    if gpu.memory_mib >= 160 * 1024:
        budget, seqs = 16384, 1024
    elif gpu.memory_mib >= 70 * 1024 and "a100" not in gpu.device.lower() and gpu.compute_capability != 12.1:
        budget, seqs = 8192, 1024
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


def _block_size(replica: Replica) -> int:
    # FlashInfer's MLA kernels, the default on these GPUs, take no block under 32 tokens.
    default = 32 if replica.model.latent and replica.gpu.generation == "blackwell" else 16
    return whole(replica.command, "block_size", default)


class _Pool:
    """The KV cache, counted in blocks that span every layer. A layer with a window holds only part of a request."""

    def __init__(self, replica: Replica, block_size: int, in_flight: int) -> None:
        self._replica = replica
        self.block_size = block_size
        self._token_bytes = replica.kv_bytes(windowed=False) + replica.kv_bytes(windowed=True)
        self._windowed_share = replica.kv_bytes(windowed=True) / self._token_bytes
        self._window_blocks = ceil((replica.model.window - 1 + in_flight) / block_size) + 1
        self._blocks = 0

    def size(self, length: int, budget: int, seqs: int) -> None:
        replica = self._replica
        command = replica.command
        block_bytes = self.block_size * self._token_bytes
        utilization = fraction(command, "gpu_memory_utilization", 0.92)
        if replica.kv_tokens:
            self._blocks = round(replica.kv_tokens * self._request_blocks(length) / length)
        elif blocks := whole(command, "num_gpu_blocks_override", 0):
            self._blocks = blocks
        elif size := whole(command, "kv_cache_memory_bytes", 0):
            self._blocks = int(size // block_bytes)
        else:
            allowed = min(replica.visible_bytes() * utilization, replica.free_bytes())
            self._blocks = int(
                (allowed - replica.weight_bytes() - _overhead_bytes(replica, budget, seqs)) // block_bytes
            )
            if self._blocks < 2:
                replica.refuse_size("--gpu-memory-utilization", utilization)
        if replica.weight_bytes() + self._blocks * block_bytes > replica.free_bytes():
            replica.notes.append(
                f"The KV cache is simulated as given, but is more than a real {replica.gpu.name} holds."
            )

    def longest_request(self, limit: int) -> int:
        """One block is the null block, which no request gets."""
        return bisect_right(range(1, limit + 1), self._blocks - 1.0, key=self._request_blocks)

    def logged_tokens(self, length: int) -> int:
        """The requests of the greatest length that fit, times that length."""
        return int(self._blocks * length // self._request_blocks(length))

    def scheduler_blocks(self, length: int) -> int:
        """As many blocks as hold those requests whole, since the scheduler keeps one pool for all layers."""
        return int((self._blocks - 1) * ceil(length / self.block_size) // self._request_blocks(length)) + 1

    def _request_blocks(self, length: int) -> float:
        blocks = ceil(length / self.block_size)
        return blocks - self._windowed_share * max(0, blocks - self._window_blocks)


def _overhead_bytes(replica: Replica, budget: int, seqs: int) -> float:
    """The peak of the largest step or of sampling, and what lies outside PyTorch."""
    model = replica.model
    width = max(group.mlp.active_width() for group in model.groups) / replica.layout.tp
    forward = budget * (4 * model.hidden + 3 * width) * model.dtype.bits / 8
    sampling = seqs * model.vocab * SAMPLER_BYTES_PER_LOGIT
    graphs = 0 if replica.command.flags.get("enforce_eager") else GRAPH_BYTES
    return max(forward, sampling) + graphs + LIBRARY_BYTES + replica.communication_bytes()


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
