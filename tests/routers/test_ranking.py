"""Routers that keep replicas in order against the same rules applied to every replica, and the work that they save."""

from collections import Counter
from math import isclose
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryserve
from dryserve.cluster import pool
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.dynamo import DynamoKv
from dryserve.cluster.routers.llm_d import LlmD
from dryserve.cluster.routers.load import LeastLoaded
from dryserve.cluster.routers.ranking import Ranking

interpreted = pytest.mark.skipif(not pool.__file__.endswith(".py"), reason="a compiled class takes no stand-in")
VLLM = "vllm serve Qwen/Qwen3-8B --max-model-len 4096"
SGLANG = "sglang serve --model-path Qwen/Qwen3-8B --context-length 4096 --page-size 16"
STORAGE = " --enable-hierarchical-cache --hicache-ratio 1.5 --hicache-storage-backend file"
AGENTS = {
    "programs": 24,
    "rate": 60,
    "system_tokens": 300,
    "turns": 2,
    "think_s": 0.05,
    "answer_tokens": {"min": 1, "max": 40},
    "tool_calls": 1,
    "tool_s": 0.02,
    "tool_result_tokens": 200,
    "subagent_share": 0.3,
    "subagent_tool_calls": 1,
    "context_tokens": 2500,
    "summary_tokens": 20,
}
GROUPS = {
    "requests": 100,
    "rate": 300,
    "input_tokens": {"min": 500, "max": 900},
    "output_tokens": {"min": 1, "max": 40},
    "shared_prefix": {"groups": 6, "tokens": 500},
}
EVENTS = [{"at_s": 0.1, "fail": 0, "for_s": 0.1}, {"at_s": 0.15, "drain": 1}, {"at_s": 0.2, "join": 2}]
BASE = {"gpu": "h100-sxm", "serve": VLLM, "replicas": 6, "kv_tokens": 4608, "events": EVENTS, "retry_s": 0.01}
FLEETS = {
    "groups": {"workload": GROUPS},
    "samples": {"workload": GROUPS | {"n": 2}, "serve": SGLANG},
    "host tier": {"workload": {"agents": AGENTS}, "serve": VLLM + " --kv-offloading-size 2"},
    "storage": {"workload": {"agents": AGENTS}, "serve": SGLANG + STORAGE},
    "prefill pool": {"workload": GROUPS, "prefill": {"replicas": 4}},
    "ranks": {"workload": GROUPS, "serve": VLLM + " -dp 2"},
}


def members(bits):
    return {number for number in range(bits.bit_length()) if bits >> number & 1}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.none() | st.integers(0, 30), st.sets(st.integers(0, 99)))))
def test_a_ranking_finds_the_cheapest_of_any_set(steps):
    ranking, costs = Ranking(), {}
    for number, cost, among in steps:
        if cost is None:
            ranking.remove(number)
            costs.pop(number, None)
        else:
            ranking.place(number, float(cost))
            costs[number] = cost
        assert ranking.costs == sorted(set(costs.values()))
        for some in (among & costs.keys(), costs.keys() - among):
            least = min(map(costs.get, some), default=None)
            found = ranking.cheapest(sum(1 << one for one in some))
            assert members(found.replicas) == {one for one in some if costs[one] == least}


@settings(derandomize=True)
@given(st.sets(st.integers(0, 2000), min_size=1), st.integers())
def test_a_draw_from_a_set_is_that_from_its_sorted_list(numbers, seed):
    place = Dice(Random(seed)).below(len(numbers))
    assert Dice(Random(seed)).number_in(sum(1 << number for number in numbers)) == sorted(numbers)[place]


def prefixes(request):
    """Every token of the prompt, as the run that holds it and its place."""
    runs = request.text.at(request.input_tokens - 1).lineage()
    ends = [run.start for run in runs[1:]] + [request.input_tokens]
    return {(run, at) for run, end in zip(runs, ends, strict=True) for at in range(run.start, end)}


def dynamo_costs(router, request, replicas, now):
    for replica in replicas:
        gpu, host, disk = replica.read(now).cached(request)  # which also brings out any first token that was held back
        credit = router._gpu_weight * gpu + 0.75 * host + 0.25 * disk
        prefill = max(0, request.input_tokens + router._work[replica.number].prefill_tokens - credit)
        kv = len(prefixes(request).union(*map(prefixes, replica.requests.values())))
        yield router._request_tokens * replica.load + prefill * router._prefills + kv * router._decodes


def llm_d_costs(router, request, replicas, now):
    for replica in replicas:
        replica.poll(now)
    queues = [replica.polled_queue for replica in replicas]
    blocks = request.input_tokens // 16
    levels = router._history.matches(request.text.lineage(), blocks * 16, router.serving)
    for replica in replicas:
        matched = next(tokens for tokens, holders in levels if replica.number in members(holders)) // 16
        queue = (max(queues) - replica.polled_queue) / (max(queues) - min(queues)) if len(set(queues)) > 1 else 1
        yield -(3 * matched / blocks + 2 * queue + 2 * (1 - replica.polled_kv_usage))


@interpreted
@pytest.mark.parametrize("fleet", FLEETS)
@pytest.mark.parametrize(
    ("spec", "kind", "costs"),
    [
        ("least-loaded", LeastLoaded, lambda router, request, replicas, now: [one.load for one in replicas]),
        ("dynamo-kv", DynamoKv, dynamo_costs),
        ({"name": "dynamo-kv", "overlap_score_credit": 0.5, "decode_active_request_weight": 3}, DynamoKv, dynamo_costs),
        ("llm-d", LlmD, llm_d_costs),
    ],
)
def test_the_choice_is_the_best_of_all_and_scoring_all_changes_nothing(spec, kind, costs, fleet, monkeypatch):
    scenario = BASE | FLEETS[fleet] | {"router": spec}
    rows, route, gaps = dryserve.simulate(scenario).requests(), kind.route, []

    def checked(router, request, replicas, now):
        replicas[0].pool.can_fail = True  # so that a prefill replica lists its requests too
        cost = dict(zip(replicas, costs(router, request, replicas, now), strict=True))
        chosen = route(router, request, replicas, now)
        assert isclose(cost[chosen], min(cost.values()))
        gaps.append(max(cost.values()) - cost[chosen])
        return chosen

    monkeypatch.setattr(kind, "route", checked)
    assert dryserve.simulate(scenario).requests() == rows
    assert sum(map(bool, gaps)) > len(rows) / 2


@interpreted
@pytest.mark.parametrize("fleet", ["groups", "storage"])
@pytest.mark.parametrize("name", ["dynamo-kv", "llm-d"])
def test_replicas_at_rest_cost_a_request_nothing(name, fleet, monkeypatch):
    looks, poll = Counter(), pool.Member.poll

    def counted(member, now):
        looks[len(member.pool.members)] += 1
        poll(member, now)

    monkeypatch.setattr(pool.Member, "poll", counted)
    for replicas in (100, 400):
        dryserve.simulate(BASE | FLEETS[fleet] | {"router": name, "replicas": replicas, "events": []})
    assert looks[400] < 1.2 * looks[100]
