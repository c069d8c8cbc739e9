"""How SGLang resolves its defaults and sizes its KV cache as it starts."""

from typing import Any

from dryserve.catalog.model import VisionTower
from dryserve.deployment.replica import Layout, Replica, fraction, given, ranks, setting, whole
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.errors import InputError
from dryserve.scenario.command import Command

# Below this many GiB: the chunk size, and the largest decode graph under 4 ranks and from 4.
_TIERS = ((20, 2048, 8, 8), (35, 4096, 48, 160), (60, 4096, 32, 160), (160, 8192, 256, 512))
_TOP_TIER = (16384, 512, 512)
# Prefill graphs are captured at every so many tokens, up to each limit.
_PREFILL_GRAPH_STEPS = ((4, 32), (16, 256), (32, 512), (64, 1024), (256, 4096), (512, 1 << 62))
_EVICTION_OPTIONS = {"slru": ("protected_threshold",), "tlru": ("threshold", "next_prompt_estimate")}
_WINDOW_POOL_RATIO = 0.8  # --swa-full-tokens-ratio
_TWO_POOL_FAMILIES = ("gpt_oss", "llama4_text")


def layout(command: Command) -> Layout:
    tp = ranks(command, "tp_size")
    pp = ranks(command, "pp_size")
    dp = ranks(command, "dp_size")
    attention_dp = ranks(command, "attn_dp_size")
    if command.flags.get("enable_dp_attention"):  # the data-parallel ranks are then the tensor-parallel ones
        dp, attention_dp = 1, max(dp, attention_dp)
    ep = ranks(command, "ep_size")
    return Layout(tp, pp, tp * pp * dp, max(1, tp // attention_dp), 1, dp * attention_dp, attention_dp > 1, ep)


def start(replica: Replica) -> tuple[SglangSettings, int]:
    """The scheduler's settings, and the `max_total_num_tokens` of the log."""
    command = replica.command
    length = replica.max_length("context_length", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
    page = _page_size(replica)
    chunk = max(0, setting(command, "chunked_prefill_size", _tier(replica)[0]))
    if chunk % page:
        raise InputError(
            f"--chunked-prefill-size ({chunk}) must be a multiple of the page size ({page}). Change either."
        )
    tokens = (replica.kv_tokens or _pool_tokens(replica, chunk)) // page * page
    if tokens < max(8, 2 * page):
        raise InputError(f"A KV cache of {tokens} tokens holds no request. Raise kv_tokens or --max-total-tokens.")
    running = whole(command, "max_running_requests", max(2048, min(int(tokens / length * 512), 4096)))
    resolved: dict[str, Any] = {
        "max_total_tokens": tokens,
        "page_size": page,
        "context_length": length,
        "max_running_requests": min(running, tokens // 2),
        "chunked_prefill_size": chunk,
    }
    settings = SglangSettings(**given(command, SglangSettings) | resolved)
    _check_policies(settings)
    return settings, tokens


def _check_policies(settings: SglangSettings) -> None:
    policy = settings.schedule_policy
    if policy == "priority":
        raise InputError("SGLang does not start with --schedule-policy priority. Use --enable-priority-scheduling.")
    if settings.enable_priority_scheduling and policy not in ("fcfs", "lof"):
        raise InputError(f"--enable-priority-scheduling needs --schedule-policy fcfs or lof, not {policy}.")
    if settings.retraction_policy == "priority" and not settings.enable_priority_scheduling:
        raise InputError("--retraction-policy priority needs --enable-priority-scheduling.")
    if policy == "shortest-prefill-first" and settings.disable_radix_cache:
        raise InputError(f"--schedule-policy {policy} needs the radix cache. Remove --disable-radix-cache.")
    known = _EVICTION_OPTIONS.get(settings.radix_eviction_policy, ())
    options = settings.radix_eviction_policy_config
    if not isinstance(options, dict) or not all(
        name in known and isinstance(value, int) and abs(value) < 2**40 for name, value in options.items()
    ):
        takes = f"whole numbers for {' and '.join(known)}" if known else "nothing"
        raise InputError(f"--radix-eviction-policy-config: {settings.radix_eviction_policy} takes {takes}.")
    estimate = options.get("next_prompt_estimate", 0)
    if settings.radix_eviction_policy == "tlru" and not 0 <= estimate < options.get("threshold", 0):
        raise InputError(
            "--radix-eviction-policy tlru needs a threshold above its next_prompt_estimate, as in "
            """--radix-eviction-policy-config '{"threshold": 4096, "next_prompt_estimate": 512}'."""
        )


def _tier(replica: Replica) -> tuple[int, ...]:
    return next((tier[1:] for tier in _TIERS if replica.gpu.memory_mib < tier[0] * 1024), _TOP_TIER)


def _page_size(replica: Replica) -> int:
    """The attention backend has the last word."""
    command, model = replica.command, replica.model
    page = whole(command, "page_size", 1)
    backend = command.flags.get("attention_backend")
    if not backend and replica.gpu.generation == "blackwell":
        backend = "trtllm_mha" if not model.latent else "" if model.family == "deepseek_v2" else "trtllm_mla"
    allowed = {"trtllm_mha": (16, 32, 64, 128), "trtllm_mla": (32, 64), "flashmla": (64,)}.get(backend or "", (page,))
    if page in allowed:
        return page
    if "page_size" in command.flags:
        replica.notes.append(f"SGLang's {backend} backend changes --page-size {page} to 64.")
    return 64


def _pool_tokens(replica: Replica, chunk: int) -> int:
    share = fraction(replica.command, "mem_fraction_static", default_mem_fraction(replica, chunk))
    size = (replica.free_bytes() - replica.communication_bytes()) * share - replica.weight_bytes()
    window_ratio = _WINDOW_POOL_RATIO if replica.model.family in _TWO_POOL_FAMILIES else 1
    tokens = int(size / (replica.kv_bytes(windowed=False) + window_ratio * replica.kv_bytes(windowed=True)))
    if tokens < 256:
        replica.refuse_size("--mem-fraction-static", share)
    wanted = whole(replica.command, "max_total_tokens", tokens)
    if wanted > tokens:
        replica.notes.append(f"--max-total-tokens {wanted} is more than fits, so SGLang uses {tokens:,}.")
    return min(wanted, tokens)


def default_mem_fraction(replica: Replica, chunk: int) -> float:
    memory = replica.gpu.memory_mib
    activation_tokens = max(chunk or whole(replica.command, "max_prefill_tokens", 16384), 2048)
    reserve = 512 + 1.5 * activation_tokens + 128 * replica.layout.tp * replica.layout.pp + _graph_mib(replica, chunk)
    if memory > 60 * 1024:
        reserve = max(reserve, 10 * 1024)
    share = round((memory - reserve) / memory, 3)
    return share * _vision_factor(replica.model.vision) if replica.model.vision else share


def _graph_mib(replica: Replica, chunk: int) -> int:
    command = replica.command
    largest = _tier(replica)[1 if replica.layout.tp < 4 else 2]
    decode = 2 * min(largest, whole(command, "max_running_requests", largest))
    if replica.gpu.generation.startswith("cdna") or command.flags.get("disable_prefill_cuda_graph"):
        return decode
    if replica.model.latent:
        return decode + 1536
    tokens = min(chunk, whole(command, "max_total_tokens", chunk))
    graphs = start = 0
    for step, end in _PREFILL_GRAPH_STEPS:
        graphs += max(0, min(tokens, end) - start) // step
        start = end
    return decode + 8 * graphs


def _vision_factor(tower: VisionTower) -> float:
    """SGLang keeps more back the larger the tower is beside ViT-L/14."""
    relative_size = tower.layers * tower.hidden**2 / (24 * 1024**2)
    return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (relative_size - 1)))
