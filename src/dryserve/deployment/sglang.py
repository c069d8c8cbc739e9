"""How SGLang resolves its defaults and sizes its KV cache as it starts."""

from typing import Any

from msgspec import structs

from dryserve.catalog.model import VisionTower
from dryserve.deployment.experts import check_experts, sglang_settings
from dryserve.deployment.replica import Layout, Replica, fraction, given, ranks, setting, tier, whole
from dryserve.deployment.sglang_hybrid import with_second_pool
from dryserve.deployment.sglang_pool import size_pools, wanted_requests
from dryserve.deployment.sglang_tiers import check_tiers as check_tiers
from dryserve.deployment.sglang_tiers import hicache
from dryserve.deployment.tiers import TierLinks
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.scenario.releases import rules
from dryserve.units import GIB

# From so many GiB: the chunk size, and the largest decode graph under 4 ranks and from 4.
_TIERS = ((0, 2048, 8, 8), (20, 4096, 48, 160), (35, 4096, 32, 160), (60, 8192, 256, 512), (160, 16384, 512, 512))
# Prefill graphs are captured at every so many tokens, up to each limit.
PREFILL_GRAPH_STEPS = ((4, 32), (16, 256), (32, 512), (64, 1024), (256, 4096), (512, 1 << 62))
_WIDE_MEM_FRACTION = 0.85
_PAGE_SIZES = {"trtllm_mha": (16, 32, 64, 128), "trtllm_mla": (32, 64), "flashmla": (64,), "dsa": (64,)}
_EVICTION_OPTIONS = {"slru": ("protected_threshold",), "tlru": ("threshold", "next_prompt_estimate")}


def layout(command: Command) -> Layout:
    tp = ranks(command, "tp_size")
    pp = ranks(command, "pp_size")
    dp = ranks(command, "dp_size")
    attention_dp = ranks(command, "attn_dp_size")
    if command.flags.get("enable_dp_attention"):  # the data-parallel ranks are then the tensor-parallel ones
        dp, attention_dp = 1, max(dp, attention_dp)
    if dp > 1 and attention_dp > 1:
        raise InputError("SGLang does not start with both --dp-size and --attn-dp-size. Use replicas for the first.")
    ep = ranks(command, "ep_size") if setting(command, "moe_a2a_backend", "none") == "none" else tp
    for size, what in ((attention_dp, "the data-parallel size of attention"), (ep, "--ep-size")):
        if tp % size:
            raise InputError(f"--tp-size ({tp}) must be a multiple of {what} ({size}). Change either.")
    moe = sglang_settings(command, tp, attention_dp, ep)
    return Layout(tp, pp, tp * pp * dp, tp // attention_dp, 1, dp * attention_dp, attention_dp > 1, ep, moe)


def with_tiers(settings: SglangSettings, replica: Replica, links: TierLinks) -> SglangSettings:
    chunk = settings.chunked_prefill_size * replica.layout.attention_dp
    return structs.replace(settings, hicache=hicache(settings, replica, links, _mem_fraction(replica, chunk)))


def start(replica: Replica) -> tuple[SglangSettings, int]:
    """The scheduler's settings, and the `max_total_num_tokens` of the log."""
    command, attention_dp = replica.command, replica.layout.attention_dp
    check_experts(replica)
    length = replica.max_length("context_length", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
    page = _page_size(replica)
    whole_chunk = _whole_chunk(replica, page)
    chunk = whole_chunk // attention_dp
    if chunk % page:
        each = f", {chunk} for each rank" if attention_dp > 1 else ""
        raise InputError(
            f"--chunked-prefill-size ({whole_chunk}{each}) must be a multiple of the page size ({page}). Change either."
        )
    overlapped = _overlaps(replica)
    share = _mem_fraction(replica, whole_chunk)
    tokens, most_running = size_pools(replica, share, chunk, page, overlapped)
    tokens = tokens // page * page
    if tokens < max(8, 2 * page):
        raise InputError(f"A KV cache of {tokens} tokens holds no request. Raise kv_tokens or --max-total-tokens.")
    conservativeness = setting(command, "schedule_conservativeness", 1.0)
    resolved: dict[str, Any] = {
        "max_total_tokens": tokens,
        "page_size": page,
        "context_length": length,
        "max_running_requests": _running_limit(replica, tokens, length, most_running),
        "chunked_prefill_size": chunk,
        "schedule_conservativeness": conservativeness * 0.3 if attention_dp > 1 else conservativeness,
        "disable_overlap_schedule": not overlapped,
    }
    settings = with_second_pool(SglangSettings(**given(command, SglangSettings) | resolved), replica, share)
    _check_policies(settings)
    return settings, tokens


def _whole_chunk(replica: Replica, page: int) -> int:
    """The `--chunked-prefill-size`, which the ranks of data-parallel attention divide among them."""
    command, layout = replica.command, replica.layout
    size: int = max(0, setting(command, "chunked_prefill_size", _tier(replica)[0]))
    least = page * layout.attention_dp
    if layout.moe.all_to_all and "chunked_prefill_size" not in command.flags and size < least:
        replica.notes.append(
            f"SGLang's default --chunked-prefill-size leaves each of {layout.attention_dp} ranks less than a page, "
            f"so a real server needs that flag. It is simulated as {least}."
        )
        return least
    return size


def _mem_fraction(replica: Replica, chunk: int) -> float:
    share = fraction(replica.command, "mem_fraction_static", default_mem_fraction(replica, chunk))
    if not replica.layout.moe.all_to_all or "mem_fraction_static" in replica.command.flags:
        return share
    room = share * (replica.free_bytes() - replica.communication_bytes()) - replica.weight_bytes()
    if room > GIB or share >= _WIDE_MEM_FRACTION:
        return share
    replica.note(
        "SGLang's default --mem-fraction-static leaves no room for a KV cache with so many ranks, so a real server "
        f"needs that flag. It is simulated as {_WIDE_MEM_FRACTION}."
    )
    return _WIDE_MEM_FRACTION


def _overlaps(replica: Replica) -> bool:
    flags = replica.command.flags
    unbuffered = flags.get("mamba_radix_cache_strategy") == "no_buffer" and not flags.get("disable_radix_cache")
    blocked = replica.layout.pp > 1 or (unbuffered and replica.model.state_bytes(1))
    return not (blocked or flags.get("disable_overlap_schedule"))


def _running_limit(replica: Replica, tokens: int, length: int, most: int) -> int:
    usual = max(2048, min(int(tokens / length * 512), 4096))
    limit = min(wanted_requests(replica) or usual, tokens // 2)
    if most < limit and replica.model.state_bytes(1):
        replica.notes.append(
            f"The state cache lets {most:,} requests run at once. --mamba-full-memory-ratio or --max-mamba-cache-size "
            "raises that."
        )
    return min(limit, most)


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


def _tier(replica: Replica) -> list[int]:
    return tier(rules(replica.command).batch_tiers or _TIERS, replica.gpu)


def largest_decode_graph(replica: Replica) -> int:
    """The `--cuda-graph-max-bs-decode` that is given, or that the release chooses for the GPU."""
    largest = _tier(replica)[1 if replica.layout.tp < 4 else 2]
    largest = min(largest, whole(replica.command, "max_running_requests", largest))
    return whole(replica.command, "cuda_graph_max_bs_decode", largest)


def _page_size(replica: Replica) -> int:
    """The attention backend has the last word."""
    command, model = replica.command, replica.model
    page = whole(command, "page_size", 1)
    backend = command.flags.get("attention_backend")
    if model.sparse and not replica.gpu.generation.startswith("cdna"):
        backend = "dsa"
    elif not backend and replica.gpu.generation == "blackwell":
        backend = "trtllm_mha" if not model.latent else "" if model.family == "deepseek_v2" else "trtllm_mla"
    if page in _PAGE_SIZES.get(backend or "", (page,)):
        return page
    if "page_size" in command.flags:
        replica.notes.append(f"SGLang's {backend} backend changes --page-size {page} to 64.")
    return 64


def default_mem_fraction(replica: Replica, chunk: int) -> float:
    memory, size = replica.gpu.memory_mib, replica.layout.tp * replica.layout.pp
    rule = rules(replica.command).reserve
    if rule == "by_ranks":
        reserve = _reserve_by_ranks(memory, size)
    elif rule == "by_memory":
        tiers = ((0, 2867 + 102 * size), (35, 9728 + 512 * size), (90, 12288 + 512 * size), (160, 32768))
        reserve = tier(tiers, replica.gpu)[0] + (4096 if replica.layout.attention_dp > 1 else 0)
    else:
        activation_tokens = max(chunk or whole(replica.command, "max_prefill_tokens", 16384), 2048)
        reserve = 512 + 1.5 * activation_tokens + 128 * size + _graph_mib(replica, chunk)
        if memory > 60 * 1024:
            reserve = max(reserve, 10 * 1024)
        eager = replica.command.flags.get("disable_cuda_graph")
        if replica.layout.moe.all_to_all in ("auto", "low_latency") and not eager:
            reserve += 2048  # DeepEP's buffers
    share = round((memory - reserve) / memory, 3)
    return share * _vision_factor(replica.model.vision) if replica.model.vision else share


def _reserve_by_ranks(memory: float, size: int) -> float:
    if memory > 96 * 1024:
        return 18 * 1024
    shares = ((16, 0.21), (8, 0.19), (4, 0.15), (2, 0.13), (1, 0.12))
    return memory * next(share for least, share in shares if least <= (size if memory <= 80 * 1024 else 1))


def _graph_mib(replica: Replica, chunk: int) -> float:
    command, attention_dp = replica.command, replica.layout.attention_dp
    largest = largest_decode_graph(replica)
    moe = replica.layout.moe
    eager = command.flags.get("disable_cuda_graph") or moe.all_to_all == "normal"
    decode = 0.0 if eager or command.flags.get("disable_decode_cuda_graph") else 2 * largest
    if attention_dp > 1:
        decode += largest * attention_dp * (4.5 if largest > 300 else 3)
    on_amd = replica.gpu.generation.startswith("cdna")
    if eager or moe.overlap or on_amd or command.flags.get("disable_prefill_cuda_graph"):
        return decode
    if moe.all_to_all:
        decode += 1024
    if replica.model.latent:
        return decode + 1536
    tokens = min(chunk, whole(command, "max_total_tokens", chunk))
    graphs = start = 0
    for step, end in PREFILL_GRAPH_STEPS:
        graphs += max(0, min(tokens, end) - start) // step
        start = end
    return decode + 8 * graphs


def _vision_factor(tower: VisionTower) -> float:
    """SGLang keeps more back the larger the tower is beside ViT-L/14."""
    relative_size = tower.layers * tower.hidden**2 / (24 * 1024**2)
    return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (relative_size - 1)))
