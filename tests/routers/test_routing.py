"""Each router's choices in cases small enough to check by hand. Steps take 1 ms, and blocks hold 16 tokens."""

import json
from collections import Counter

import pytest

import dryserve
from dryserve.cluster.routers import base
from dryserve.cluster.routers.base import Replica
from dryserve.cluster.routers.build import build_router
from dryserve.cluster.routers.settings import Caches
from dryserve.engines.base import Engine
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run
from dryserve.workload.request import Program, Request, Run

VLLM = "vllm serve Qwen/Qwen3-8B --no-async-scheduling --max-model-len auto"
SGLANG = "sglang serve --model-path Qwen/Qwen3-8B --disable-overlap-schedule"
BASE = {"gpu": "h100-sxm", "serve": VLLM, "step_time": {"base_us": 1000}, "replicas": 2}
NAMES = ["round-robin", "random", "least-loaded", "power-of-two", "sticky", "cache-aware", "dynamo-kv", "llm-d"]
BUSY = {
    "requests": 120,
    "rate": 400,
    "input_tokens": 400,
    "output_tokens": {"min": 1, "max": 60},
    "shared_prefix": {"groups": 9, "tokens": 320},
}


@pytest.fixture
def places(tmp_path):
    """Rows are (ms, a letter for each 512 tokens, answer tokens). Replicas are lettered as they are first chosen."""

    def places(rows, name, keys=None, **settings):
        trace = tmp_path / "trace.jsonl"
        lines = [
            {"timestamp": ms, "input_length": 512 * len(text), "output_length": out, "hash_ids": [*map(ord, text)]}
            for ms, text, out in rows
        ]
        trace.write_text("\n".join(map(json.dumps, lines)))
        scenario = BASE | {"router": {"name": name, **settings}, "workload": {"trace": str(trace)}} | (keys or {})
        found = set()
        for seed in range(6):  # a choice that was a tie differs between them
            chosen = replicas(dryserve.simulate(scenario | {"seed": seed}))
            found.add("".join("XYZ"[list(dict.fromkeys(chosen)).index(one)] for one in chosen))
        return " ".join(sorted(found))

    return places


def replicas(result):
    return [row["replica"] for row in result.requests()]


def busy(name, keys=None, **settings):
    return BASE | {"replicas": 4, "workload": BUSY, "router": {"name": name, **settings}} | (keys or {})


@pytest.mark.parametrize("name", ["least-loaded", "power-of-two"])
def test_load_is_what_has_not_ended(name, places):
    assert places([(0, "a", 100), (10, "b", 1), (20, "c", 1), (30, "d", 1)], name) == "XYYY"


def started(spec, fleet, **tiers):
    router = build_router(load_scenario(BASE | {"router": spec}).router, 0, Caches(16, 10_000, **tiers))
    for replica in fleet:
        router.joined(replica)
    return router


def test_power_of_two_never_takes_the_busiest():
    fleet = [Replica(number, Engine()) for number in range(3)]
    router = started("power-of-two", fleet)
    for replica in fleet:
        replica.load = replica.number
    counts = Counter(router.route(Request(0, 0, Run(), 1, 1, 1), fleet, 0).number for _ in range(3000))
    assert (counts[0], counts[2]) == (pytest.approx(2000, abs=100), 0)


def test_random_follows_the_seed_and_spreads():
    first, again, other = (replicas(dryserve.simulate(busy("random", {"seed": seed}))) for seed in (1, 1, 2))
    assert first == again != other
    assert min(first.count(number) for number in range(4)) > 15


@pytest.mark.parametrize("keys", [lambda n: (f"user-{n}", None), lambda n: ("same", n)])
def test_sticky_moves_a_key_only_from_a_replica_that_leaves_or_to_one_that_joins(keys):
    fleet = [Replica(number, Engine()) for number in range(6)]
    router = started("sticky", fleet[:5])

    def place(key, program):
        request = Request(0, 0, Run(), 100, 1, 1)
        request.routing_key = key
        if program is not None:
            request.program = Program(1)
            request.program.number = program
        return router.route(request, list(router.by_number.values()), 0).number

    before = [place(*keys(n)) for n in range(3000)]
    for change, number in ((router.left, 0), (router.left, 4), (router.joined, 5), (router.joined, 0)):
        change(fleet[number])
        after = [place(*keys(n)) for n in range(3000)]
        assert all(old == new or number in (old, new) for old, new in zip(before, after, strict=True))
        assert Counter(after) == pytest.approx(dict.fromkeys(router.by_number, 3000 / len(router.by_number)), rel=0.1)
        before = after


def test_sticky_falls_back_on_the_first_block(places):
    rows = [(0, "ab", 1), (1, "ac", 1), (2, "abd", 1)]
    assert places(rows, "sticky") == "XXX"
    assert places(rows, "sticky", prefix_tokens=1024) == "XXX XYX"


def test_the_gateway_follows_a_match_above_its_threshold(places):
    rows = [(0, "ab", 100), (1, "acd", 100), (2, "aefg", 100)]  # a third matches, then a quarter
    assert places(rows, "cache-aware") == "XXY"
    assert places(rows[:2], "cache-aware", cache_threshold=0.34) == "XY"


def test_the_gateway_balances_when_both_thresholds_are_passed(places):
    rows = [(ms, "a", 100) for ms in range(6)]
    assert places(rows, "cache-aware") == "XXXXXX"
    assert places(rows, "cache-aware", balance_abs_threshold=1) == "XXYXYX"
    assert places(rows, "cache-aware", balance_abs_threshold=1, balance_rel_threshold=3) == "XXYXXY"


def test_the_gateway_forgets_only_when_it_trims(places):
    rows = [(0, "a", 1), (10, "abc", 1), (20, "ade", 3000), (2000, "abcfgh", 1)]
    small = {"max_tree_size": 3 * 512 * 4}
    assert places(rows, "cache-aware", {"kv_tokens": 8192}, **small) == "XXXX"
    assert places(rows, "cache-aware", eviction_interval_secs=1) == "XXXX"
    assert places(rows, "cache-aware", eviction_interval_secs=1, **small) == "XXXY"


def test_dynamo_weighs_a_hit_against_the_kv_in_use(places):
    # In units of 512 tokens, X costs 1 to prefill and 6 + 1 of KV, and Y costs 3 + 3.
    rows = [(0, "abcdef", 100), (10, "abx", 1)]
    assert places(rows, "dynamo-kv") == "XY"
    assert places(rows, "dynamo-kv", prefill_load_scale=3) == "XX"
    rows = [(0, "abc", 100), (10, "abx", 1)]  # 1 + 4 against 6
    assert places(rows, "dynamo-kv") == "XX"
    assert places(rows, "dynamo-kv", overlap_score_credit=0.25) == "XY"
    assert places(rows, "dynamo-kv", decode_active_request_weight=33) == "XY"
    assert places(rows, "dynamo-kv", decode_active_request_weight=31) == "XX"
    assert places(rows, "dynamo-kv", temperature=100) == "XX XY"


@pytest.mark.skipif(not base.__file__.endswith(".py"), reason="a compiled class takes no stand-in")
@pytest.mark.parametrize(
    ("settings", "chosen"),
    [({}, 1), ({"host_cache_hit_weight": 0.5}, 0), ({"disk_cache_hit_weight": 0.5}, 2)],
)
def test_dynamo_credits_each_tier_by_its_weight(settings, chosen):
    class Holding(Replica):
        def read(self, now):
            return self

        def cached(self, request):
            return [(500, 0, 0), (0, 800, 0), (0, 0, 1600)][self.number]

    fleet, text = [Holding(number, Engine()) for number in range(3)], Run()
    text.sent_to = 0b111
    router = started({"name": "dynamo-kv", **settings}, fleet, host_tier=True, storage_tier=True)
    assert router.route(Request(0, 0, text, 1600, 1, 1), fleet, 0).number == chosen


def test_dynamo_counts_a_prefill_until_its_first_token(places):
    for ms, expected in ((0, "XY"), (10, "XX")):
        assert places([(0, "abc", 100), (ms, "abx", 1)], "dynamo-kv", kv_events=False) == expected


def test_dynamo_without_events_believes_its_history_for_a_while(places):
    rows = [(0, "ab", 1), (5000, "ab", 1)]
    no_cache = {"serve": VLLM + " --no-enable-prefix-caching"}
    assert places(rows, "dynamo-kv", no_cache) == "XX XY"
    assert places(rows, "dynamo-kv", no_cache, kv_events=False) == "XX"
    assert places(rows, "dynamo-kv", kv_events=False, ttl_secs=4) == "XX XY"


def test_llm_d_weighs_the_prefix_against_kv_use_as_last_polled(places):
    # X scores 3 x 1/4 for its prefix, and loses 2 x 1/2 once a poll has seen its pool half full.
    keys = {"kv_tokens": 4096}
    rows = [(0, "abcd", 100), (60, "axyz", 1)]
    assert places(rows, "llm-d", keys) == "XY"
    assert places([rows[0], (40, "axyz", 1)], "llm-d", keys) == "XX"
    for setting in (
        {"refresh_metrics_ms": 70},
        {"prefix_weight": 5},
        {"kv_weight": 1},
        {"max_prefix_blocks_to_match": 64},
    ):
        assert places(rows, "llm-d", keys, **setting) == "XX"


def test_llm_d_avoids_the_longest_queue(places):
    keys = {"serve": VLLM + " --max-num-seqs 1"}
    rows = [(0, "a", 100), (1, "a", 100), (60, "ab", 1)]  # 3 x 1/2 against 2
    assert places(rows, "llm-d", keys) == "XXY"
    assert places(rows, "llm-d", keys, queue_weight=1) == "XXX"


def test_llm_d_remembers_whole_blocks_up_to_its_capacity(places):
    rows = [(0, "ab", 100), (60, "ac", 1)]
    keys = {"kv_tokens": 4096}
    assert places(rows, "llm-d", keys) == "XX"
    assert places(rows, "llm-d", keys, block_size_tokens=1024) == "XY"
    assert places(rows, "llm-d", keys, lru_capacity_per_server=8) == "XY"


@pytest.mark.parametrize("serve", [VLLM, SGLANG])
@pytest.mark.parametrize("name", NAMES)
def test_no_request_is_lost_and_spans_change_nothing(name, serve):
    events = [{"at_s": 0.05, "fail": 0, "for_s": 0.1}, {"at_s": 0.1, "drain": 1}, {"at_s": 0.2, "join": 1}]
    for keys in ({}, {"prefill": {"replicas": 2}}):
        scenario = load_scenario(busy(name, keys | {"serve": serve, "events": events, "retry_s": 0.01}))
        result = run(scenario)
        assert result.summary["completed"] == 120
        assert result.requests() == run(scenario, spans=False).requests()


@pytest.mark.parametrize("name", NAMES[5:])
def test_cache_aware_routers_hit_more_of_a_public_trace(name, shared):
    keys = {"gpu": "h100-sxm", "serve": "vllm serve meta-llama/Llama-3.1-8B-Instruct", "replicas": 8}
    keys["workload"] = {"trace": str(shared / "traces/mooncake_conversation.jsonl"), "limit": 1500}
    plain, aware = (dryserve.simulate(keys | {"router": one}).requests() for one in ("round-robin", name))
    assert sum(row["cached_tokens"] for row in aware) > 1.2 * sum(row["cached_tokens"] for row in plain)


def test_settings_can_be_laid_over_a_bare_name():
    keys = BASE | {"router": "Cache_Aware", "prefill": {"router": "llm-d"}}
    scenario = load_scenario(keys, {"router.cache-threshold": 0.5, "prefill.router.kv_weight": 1})
    assert (scenario.router.cache_threshold, scenario.prefill.router.kv_weight) == (0.5, 1)


@pytest.mark.parametrize(
    ("router", "message"),
    [
        ({"name": "cache-aware", "cache_treshold": 1}, "Did you mean cache_threshold"),
        ({"name": "cache-aware", "cache_threshold": 30}, "router.cache_threshold must be a number <= 1"),
        ({"name": "random", "temperature": 1}, "random has no settings"),
        ({"name": "dynamo-kv", "ttl_secs": 1}, "goes with kv_events: false"),
        ({"name": "dynamo"}, "Did you mean dynamo-kv"),
        ({"temperature": 1}, "router.name must be"),
        (3, "router must be"),
    ],
)
def test_bad_settings_are_named(router, message):
    with pytest.raises(dryserve.InputError, match=message):
        load_scenario(BASE | {"router": router})


class Noting:
    def __init__(self, choose=lambda replicas: replicas[-1]):
        self.choose, self.seen, self.requests = choose, [], []

    def route(self, request, replicas):
        self.requests.append(request)
        self.seen.append([(one.pool, one.number, one.load, one.cached_tokens(request)) for one in replicas])
        return self.choose(replicas)


def test_an_own_router_sees_the_present_and_no_answer():
    workload = BUSY | {"requests": 2, "rate": 10, "burstiness": 1e13, "output_tokens": 500}
    router = Noting()
    keys = BASE | {"workload": workload | {"shared_prefix": {"groups": 1, "tokens": 320}}}
    assert replicas(dryserve.simulate(keys, router=router)) == [1, 1]
    assert router.seen[1] == [("both", 0, 0, 0), ("both", 1, 1, 320)]
    first, second = router.requests
    assert (second.time_s, second.input_tokens, second.routing_key, second.program) == (0.1, 400, "prefix-0", None)
    assert first.prefix(320) == second.prefix(320)
    assert first.prefix(321) != second.prefix(321)
    public = {name for name in dir(first) if not name.startswith("_")}
    assert public == {"time_s", "input_tokens", "priority", "routing_key", "program", "prefix"}
    with pytest.raises(AttributeError):
        first.input_tokens = 1


def test_each_pool_gets_its_own_instance_of_a_class():
    made = []

    class Counted(Noting):
        def __init__(self):
            super().__init__(lambda replicas: 0)
            made.append(self)

    dryserve.simulate(busy("random", {"prefill": {"replicas": 2}}), router=Counted)
    assert [(one.seen[0][0][0], len(one.seen)) for one in made] == [("decode", 120), ("prefill", 120)]


@pytest.mark.parametrize("answer", [None, 4, -1, True, 1.0, "0"])
def test_a_bad_choice_is_an_error(answer):
    with pytest.raises(dryserve.InputError, match=r"Noting\.route must return one of the replicas"):
        dryserve.simulate(busy("random"), router=Noting(lambda replicas: answer))


def test_a_router_needs_a_route_method():
    with pytest.raises(dryserve.InputError, match=r"route\(request, replicas\)"):
        dryserve.simulate(busy("random"), router="sticky")
