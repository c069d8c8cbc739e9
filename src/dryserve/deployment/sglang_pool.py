"""SGLang's memory pools: one of keys, and one more for sliding windows or for the states of Mamba and its like."""

from dryserve.deployment.replica import Replica, fraction, setting, whole
from dryserve.engines.sglang.speculation import draft_slots
from dryserve.engines.sglang.swa import EVICTION_INTERVAL
from dryserve.errors import InputError
from dryserve.units import UNLIMITED

_WINDOW_POOL_FAMILIES = ("gpt_oss", "llama4_text", "gemma4_text")  # the others keep every key in every layer


def size_pools(replica: Replica, share: float, chunk: int, page: int, overlapped: bool) -> tuple[int, int]:
    """The `max_total_num_tokens` of the log, and the most requests that the states let run."""
    stages = replica.stages()
    budget = _budget(replica, share)
    running = UNLIMITED
    if state := max(stage.state for stage in stages):
        slots = state_slots(replica, share, page, overlapped)
        running = slots // _slots_for_a_request(replica, page, overlapped)
        verifying = min(running, wanted_requests(replica) or running)
        budget -= (slots + 1 + (verifying + 1) * _verified(replica)) * state
    ratio, fixed = _window_pool(replica, chunk, page, overlapped)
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
    return tokens, running


def _budget(replica: Replica, share: float) -> float:
    return (replica.free_bytes() - replica.communication_bytes()) * share


def _within_limit(replica: Replica, tokens: int) -> int:
    wanted = whole(replica.command, "max_total_tokens", tokens)
    if wanted > tokens:
        replica.notes.append(f"--max-total-tokens {wanted} is more than fits, so SGLang uses {tokens:,}.")
    return min(wanted, tokens)


def wanted_requests(replica: Replica) -> int:
    """Each rank's share of --max-running-requests, or 0."""
    wanted = whole(replica.command, "max_running_requests", 0)
    return max(1, wanted // replica.layout.attention_dp) if wanted else 0


def _fixed_requests(replica: Replica) -> int:
    """Without a radix cache, a limit on running requests sizes the second pool. Otherwise 0."""
    return wanted_requests(replica) if replica.command.flags.get("disable_radix_cache") else 0


def _verified(replica: Replica) -> int:
    speculation = replica.features.speculation
    return speculation.verified if speculation else 0


def state_slots(replica: Replica, share: float, page: int, overlapped: bool) -> int:
    """Under speculation, their share of memory also holds a state for each token that a request verifies."""
    if slots := whole(replica.command, "max_mamba_cache_size", 0):
        return slots // replica.layout.attention_dp
    room, state = _budget(replica, share) - replica.weight_bytes(), max(stage.state for stage in replica.stages())
    ratio = float(setting(replica.command, "mamba_full_memory_ratio", 0.9))
    states, verified = room * ratio / (1 + ratio) / state, _verified(replica)
    each = 1 + verified / _slots_for_a_request(replica, page, overlapped)
    return _fixed_requests(replica) or max(0, int((states - 1 - verified) / each))


def state_strategy(replica: Replica, page: int, overlapped: bool) -> str:
    if replica.command.flags.get("disable_radix_cache"):
        return "no_buffer"
    strategy: str = setting(replica.command, "mamba_radix_cache_strategy", "auto")
    return strategy if strategy != "auto" else "extra_buffer" if overlapped or page > 1 else "no_buffer"


def _slots_for_a_request(replica: Replica, page: int, overlapped: bool) -> int:
    if replica.command.flags.get("disable_radix_cache"):
        return 1
    strategy = state_strategy(replica, page, overlapped)
    return 3 if strategy == "no_buffer" else 5 if overlapped and strategy == "extra_buffer" else 4


def has_window_pool(replica: Replica) -> bool:
    model = replica.model
    separate = model.family in _WINDOW_POOL_FAMILIES and not replica.command.flags.get("disable_hybrid_swa_memory")
    return separate and model.sliding_window > 0 and any(stage.full_kv for stage in replica.stages())


def seen_window(replica: Replica) -> int:
    """SGLang's `sliding_window_size` leaves out the token itself, but not from Llama 4's chunks."""
    return max(1, replica.model.sliding_window - (replica.model.family != "llama4_text"))


def window_tokens(replica: Replica, tokens: int, chunk: int, page: int, overlapped: bool) -> int:
    """The size of the windows' pool, beside a pool of keys that has so many tokens."""
    ratio, fixed = _window_pool(replica, chunk, page, overlapped)
    if fixed and "max_total_tokens" in replica.command.flags:
        return min(fixed, tokens)
    return fixed + int(tokens * ratio) // page * page


def _window_pool(replica: Replica, chunk: int, page: int, overlapped: bool) -> tuple[float, int]:
    """Its tokens: so many for each token of the pool of keys, and so many more."""
    if not has_window_pool(replica):
        return 1, 0
    if chunk and (requests := _fixed_requests(replica)):
        speculation, in_flight = replica.features.speculation, 1 + overlapped
        ahead = in_flight * draft_slots(speculation, page) if speculation else page
        behind = seen_window(replica) + EVICTION_INTERVAL * max(_verified(replica), 1) + page
        tokens = requests * (behind + ahead) + chunk * in_flight + page
        return 0, -(-tokens // page) * page
    return fraction(replica.command, "swa_full_tokens_ratio", 0.8), 0
