"""Cases small enough to check by hand. Steps take 1 ms. A row is (request, new, context)."""

import pytest
from rig import Rig, call, sglang

from dryserve.workload.request import Run


def plain(**settings):
    return sglang(disable_overlap_schedule=True, **settings)


def admission_order(rig):
    return sorted(range(len(rig.rows)), key=lambda at: rig.rows[at]["arrival_s"] * 1e3 + rig.rows[at]["queue_ms"])


def test_prefill_chunks_stall_decoding():
    rig = Rig(plain(chunked_prefill_size=8), [call(0, 6, 2), call(0, 12, 1)])
    assert rig.batches() == [[(0, 6, 6), (1, 2, 2)], [(1, 8, 10)], [(1, 2, 12)], [(0, 1, 7)]]


def test_mixed_chunks_carry_the_decodes():
    rig = Rig(plain(chunked_prefill_size=8, enable_mixed_chunk=True), [call(0, 6, 2), call(0, 12, 1)])
    assert rig.batches() == [[(0, 6, 6), (1, 2, 2)], [(0, 1, 7), (1, 7, 9)], [(1, 3, 12)]]


@pytest.mark.parametrize(
    "limit",
    [{"max_prefill_tokens": 12, "chunked_prefill_size": 0}, {"prefill_max_requests": 1}, {"max_running_requests": 1}],
)
def test_limits_split_a_prefill_batch(limit):
    assert Rig(plain(), [call(0, 6, 1), call(0, 6, 1)]).column("ttft_ms") == [1, 1]
    assert Rig(plain(**limit), [call(0, 6, 1), call(0, 6, 1)]).column("ttft_ms") == [1, 2]


@pytest.mark.parametrize(
    ("settings", "hit"),
    [({}, 10), ({"page_size": 4}, 8), ({"disable_radix_cache": True}, 0), ({"disable_overlap_schedule": False}, 0)],
)
def test_a_prefill_hits_the_one_before_unless_they_overlap(settings, hit):
    text = Run()
    settings = sglang(**{"prefill_max_requests": 1, "disable_overlap_schedule": True} | settings)
    assert Rig(settings, [call(0, 12, 1, (text, 12)), call(0, 12, 1, (text, 10))]).column("cached_tokens") == [0, hit]


def test_eviction_takes_whole_nodes():
    old, new = Run(), Run()
    requests = [call(0, 20, 1, (old, 20)), call(5, 20, 1, (new, 20)), call(10, 11, 1)]
    requests += [call(15, 21, 1, (new, 20)), call(20, 21, 1, (old, 20))]
    # The third request is one token short, and all 20 of the oldest prompt go.
    assert Rig(plain(max_total_tokens=50), requests).column("cached_tokens") == [0, 0, 0, 20, 0]


@pytest.mark.parametrize(
    ("policy", "order"), [("fcfs", [2, 3, 4, 5]), ("lpm", [3, 4, 5, 2]), ("dfs-weight", [4, 3, 5, 2])]
)
def test_policies(policy, order):
    long, short = Run(), Run()
    requests = [call(0, 60, 1, (long, 60)), call(0, 40, 1, (short, 40))]
    requests += [call(9, 70, 1), call(9, 70, 1, (long, 60)), call(9, 70, 1, (short, 40)), call(9, 70, 1, (short, 40))]
    admitted = admission_order(Rig(plain(schedule_policy=policy, prefill_max_requests=1), requests))[2:]
    # For dfs-weight: once request 4 has gone, the two subtrees weigh the same and the older one comes first.
    assert admitted == order


def test_lpm_holds_back_a_request_whose_prefix_another_will_cache():
    text = Run()
    requests = [call(0, 50, 1, (text, 40)), call(0, 50, 1, (text, 40)), call(0, 50, 1)]
    rig = Rig(plain(schedule_policy="lpm", prefill_max_requests=2), requests)
    assert rig.column("queue_ms") == [0, 1, 0]
    assert rig.column("cached_tokens") == [0, 40, 0]


@pytest.mark.parametrize(
    ("conservativeness", "ignore_eos", "retractions"), [(0.1, False, 1), (1.0, False, 0), (0.1, True, 0)]
)
def test_a_bold_estimate_admits_more_and_then_retracts(conservativeness, ignore_eos, retractions):
    settings = plain(max_total_tokens=70, schedule_conservativeness=conservativeness)
    rig = Rig(settings, [call(0, 10, 40), call(1, 10, 40)], ignore_eos=ignore_eos)
    assert rig.column("preemptions") == [0, retractions]
    assert rig.column("output_tokens") == [40, 40]


def test_refusals_have_their_reason_and_answers_stop_at_the_pool():
    rig = Rig(sglang(context_length=50, max_total_tokens=30), [call(0, 20, 31), call(0, 24, 1), call(0, 20, 20)])
    assert rig.column("status") == ["too-long", "pool-too-small", "completed"]
    assert rig.column("output_tokens") == [0, 0, 8]
