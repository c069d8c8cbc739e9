from hypothesis import strategies as st
from real.cases import MODEL, pick, spell

POLICIES = (
    None,
    None,
    None,
    "lof",
    "lof",
    "lpm",
    "dfs-weight",
    "hrrn",
    "random",
    "routing-key",
    "shortest-prefill-first",
)
EVICTION_OPTIONS = {
    "slru": (None, '{"protected_threshold": 3}'),
    "tlru": ('{"threshold": 120, "next_prompt_estimate": 30}', '{"threshold": 40}'),
}


@st.composite
def hicache_flags(draw):
    flags = {
        "enable-hierarchical-cache": True,
        "max-total-tokens": draw(pick(448, 256, 320, 640)),
        "hicache-ratio": draw(pick(None, 0.5, 1.2, 8)),
        "hicache-write-policy": draw(pick(None, "write_through_selective", "write_back")),
    }
    if draw(pick(False, True)):
        timeouts = '"prefetch_timeout_base": 0.002, "prefetch_timeout_per_ki_token": 0.03'
        flags |= {
            # Under write-back, SGLang runs out of memory if all of a small host tier waits to be stored.
            "hicache-ratio": 3 if flags["hicache-write-policy"] == "write_back" else draw(pick(1.2, 0.5, 2)),
            "hicache-storage-backend": draw(pick("file", "mooncake")),
            "hicache-storage-prefetch-policy": draw(pick(None, "wait_complete", "best_effort")),
            "hicache-storage-backend-extra-config": f'{{"prefetch_threshold": {draw(pick(8, 32))}, {timeouts}}}',
        }
    return flags


@st.composite
def commands(draw):
    policy, eviction = draw(pick(*POLICIES)), draw(pick(None, None, None, "lfu", "slru", "priority", "tlru"))
    flags = {
        "context-length": 512,
        "max-total-tokens": draw(pick(20000, 256, 448, 640, 1200)),
        "page-size": draw(pick(None, None, 4, 16)),
        "chunked-prefill-size": draw(pick(None, 48, 96, -1)),
        "max-prefill-tokens": draw(pick(None, None, 128)),
        "max-running-requests": draw(pick(None, None, 4, 12)),
        "prefill-max-requests": draw(pick(*[None] * 5, 2)),
        "schedule-policy": policy,
        "schedule-conservativeness": draw(pick(None, 0.05, 0.3)),
        "enable-mixed-chunk": draw(pick(None, None, True)),
        "disable-radix-cache": draw(pick(*[None] * 5, True)) if policy != "shortest-prefill-first" else None,
        "disable-overlap-schedule": draw(pick(None, None, True)),
        "max-queued-requests": draw(pick(*[None] * 5, 5)),
        "scheduler-recv-interval": draw(pick(*[None] * 4, 7, 1200)),
        "stream-interval": draw(pick(None, None, None, 5)),
        "radix-eviction-policy": eviction,
        "radix-eviction-policy-config": draw(pick(*EVICTION_OPTIONS.get(eviction, [None]))),
    }
    if draw(pick(False, False, True)):  # an optimist with a small pool, which retracts
        flags |= {"max-total-tokens": draw(pick(256, 320, 448)), "schedule-conservativeness": 0.01}
        flags["max-running-requests"] = None
    if policy in (None, "lof") and draw(pick(False, True, True)):
        flags |= {
            "enable-priority-scheduling": True,
            "schedule-low-priority-values-first": draw(pick(None, True)),
            "disable-priority-preemption": draw(pick(None, None, True)),
            "priority-scheduling-preemption-threshold": draw(pick(None, 0, 30)),
            "retraction-policy": draw(pick(None, "priority")),
            "max-running-requests": draw(pick(None, 2, 3)),  # only a lack of slots leads to preemption
        }
    # With a receive interval, real ranks make passes between which the simulation cannot hold them in step.
    layouts = [{"pp-size": 2}, {"pp-size": 3}, {"dp-size": 2}]
    if flags["scheduler-recv-interval"] is None:
        layouts.append({"tp-size": 2, "dp-size": 2, "enable-dp-attention": True, "max-total-tokens": 640})
    flags |= draw(pick(*[{}] * 7, *layouts))
    if "enable-dp-attention" in flags and (flags["chunked-prefill-size"], flags["page-size"]) == (48, 16):
        flags["chunked-prefill-size"] = 96  # each rank's half must be whole pages
    if not flags["disable-radix-cache"] and draw(pick(False, True)):
        flags |= draw(hicache_flags())
    return ["sglang", "serve", "--model-path", MODEL, *spell(flags)]
