"""SGLang's memory pools: one of keys, and one more for sliding windows or for the states of Mamba and its like."""

from dryserve.deployment.replica import Replica, fraction, setting, whole
from dryserve.errors import InputError
from dryserve.units import UNLIMITED

_WINDOW_POOL_FAMILIES = ("gpt_oss", "llama4_text", "gemma4_text")  # the others keep every key in every layer
_EVICTION_INTERVAL = 128  # tokens between the times that a request's old window is freed


def size_pools(replica: Replica, share: float, chunk: int, page: int, overlapped: bool) -> tuple[int, int]:
    """The `max_total_num_tokens` of the log, and the most requests that the second pool lets run."""
    stages = replica.stages()
    budget = (replica.free_bytes() - replica.communication_bytes()) * share
    running = UNLIMITED
    if state := max(stage.state for stage in stages):
        slots = _state_slots(replica, budget - replica.weight_bytes(), state)
        budget -= (slots + 1) * state
        running = slots // _slots_for_a_request(replica, overlapped)
    ratio, fixed = _window_pool(replica, chunk * (2 if overlapped else 1), page)
    tokens = replica.kv_tokens or min(
        int((budget - stage.weights - fixed * stage.window_kv) / token_bytes)
        for stage in stages
        if (token_bytes := stage.full_kv + ratio * stage.window_kv or stage.window_kv)
    )
    if not replica.kv_tokens:
        if tokens < 256:
            replica.refuse_size("--mem-fraction-static", share)
        tokens = _within_limit(replica, tokens)
    if running < 1:
        raise InputError(
            f"SGLang would not start: the state cache of {replica.model.name} holds no request. "
            "Raise --max-mamba-cache-size, --mamba-full-memory-ratio or --mem-fraction-static."
        )
    if 0 < ratio < 1 and replica.typical_tokens:
        held = min(replica.typical_tokens, replica.model.sliding_window + _EVICTION_INTERVAL // 2)
        if held > ratio * replica.typical_tokens:  # the windows' pool then fills first
            running = max(1, int(tokens * ratio / held))
    return tokens, running


def _within_limit(replica: Replica, tokens: int) -> int:
    wanted = whole(replica.command, "max_total_tokens", tokens)
    if wanted > tokens:
        replica.notes.append(f"--max-total-tokens {wanted} is more than fits, so SGLang uses {tokens:,}.")
    return min(wanted, tokens)


def _fixed_requests(replica: Replica) -> int:
    """Without a radix cache, a limit on running requests sizes the second pool. Otherwise 0."""
    wanted = whole(replica.command, "max_running_requests", 0)
    return (
        max(1, wanted // replica.layout.attention_dp)
        if wanted and replica.command.flags.get("disable_radix_cache")
        else 0
    )


def _state_slots(replica: Replica, room: float, state: float) -> int:
    if slots := whole(replica.command, "max_mamba_cache_size", 0):
        return slots // replica.layout.attention_dp
    ratio = float(setting(replica.command, "mamba_full_memory_ratio", 0.9))
    return _fixed_requests(replica) or max(0, int(room * ratio / (1 + ratio) // state) - 1)


def _slots_for_a_request(replica: Replica, overlapped: bool) -> int:
    flags = replica.command.flags
    if flags.get("disable_radix_cache"):
        return 1
    strategy = setting(replica.command, "mamba_radix_cache_strategy", "auto")
    if strategy == "no_buffer" or (
        strategy == "auto" and not overlapped and setting(replica.command, "page_size", 1) == 1
    ):
        return 3
    return 5 if overlapped and strategy != "extra_buffer_lazy" else 4


def _window_pool(replica: Replica, in_flight: int, page: int) -> tuple[float, int]:
    """Its tokens: so many for each token of the pool of keys, and so many more."""
    command, model = replica.command, replica.model
    separate = model.family in _WINDOW_POOL_FAMILIES and not command.flags.get("disable_hybrid_swa_memory")
    if not (separate and model.sliding_window):
        return 1, 0
    if in_flight and (requests := _fixed_requests(replica)):
        return 0, requests * (model.sliding_window + _EVICTION_INTERVAL + 2 * page) + in_flight + page
    return fraction(command, "swa_full_tokens_ratio", 0.8), 0
