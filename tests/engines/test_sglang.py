"""Cases small enough to check by hand. Steps take 1 ms. A row is (request, new, context)."""

import pytest
from rig import Rig, call, sglang

from dryserve.metrics.summary import summarise
from dryserve.units import MS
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


@pytest.mark.parametrize(
    ("settings", "order"),
    [
        ({}, [0, 1, 2]),
        ({"schedule_policy": "lof"}, [1, 0, 2]),
        ({"schedule_policy": "shortest-prefill-first"}, [2, 1, 0]),
        ({"schedule_policy": "hrrn"}, [0, 2, 1]),  # nobody has waited at first; then the shortest gains fastest
        ({"enable_priority_scheduling": True}, [2, 0, 1]),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, [1, 0, 2]),
    ],
)
def test_queue_orders(settings, order):
    requests = [call(0, 30, 1, None, 5, priority=1), call(0, 20, 1, None, 9), call(0, 10, 1, priority=2)]
    assert admission_order(Rig(plain(prefill_max_requests=1, **settings), requests)) == order


def test_decode_steps_count_as_waiting_for_hrrn():
    # No prefill runs while the two wait, yet the later and shorter one overtakes.
    requests = [call(0, 5, 9), call(2, 30, 1), call(3, 10, 1)]
    assert admission_order(Rig(plain(schedule_policy="hrrn", max_running_requests=1), requests)) == [0, 2, 1]


def test_random_shuffles_the_queue_the_same_way_each_run():
    settings, requests = plain(schedule_policy="random", prefill_max_requests=1), [call(0, 5, 1) for _ in range(8)]
    order = admission_order(Rig(settings, requests))
    assert order != sorted(order)
    assert order == admission_order(Rig(settings, requests))


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2]), ("routing-key", [0, 2, 1])])
def test_routing_key_prefers_the_key_that_is_running(policy, order):
    requests = [call(0, 5, 9, routing_key="b"), call(1, 5, 1, routing_key="a"), call(1, 5, 1, routing_key="b")]
    assert admission_order(Rig(plain(schedule_policy=policy, prefill_max_requests=1), requests)) == order


def test_shortest_prefill_first_shrinks_the_open_chunk_for_a_short_request():
    rig = Rig(plain(schedule_policy="shortest-prefill-first", chunked_prefill_size=8), [call(0, 20, 1), call(1, 3, 1)])
    assert rig.batches() == [[(0, 8, 8)], [(0, 5, 13), (1, 3, 3)], [(0, 7, 20)]]


@pytest.mark.parametrize(
    ("settings", "preemptions", "wait_ms"),
    [
        ({}, 1, 0),
        ({"disable_priority_preemption": True}, 0, 8),
        ({"priority_scheduling_preemption_threshold": 11}, 0, 8),
    ],
)
def test_a_far_more_urgent_request_preempts(settings, preemptions, wait_ms):
    settings = plain(enable_priority_scheduling=True, max_running_requests=1, **settings)
    rig = Rig(settings, [call(0, 5, 10), call(2, 5, 1, priority=11)])
    assert rig.column("preemptions") == [preemptions, 0]
    assert rig.column("queue_ms") == [0, wait_ms]


@pytest.mark.parametrize(("policy", "preemptions"), [("length", [0, 1]), ("priority", [1, 0])])
def test_retraction_takes_the_youngest_or_the_least_urgent(policy, preemptions):
    settings = plain(
        max_total_tokens=70, schedule_conservativeness=0.1, enable_priority_scheduling=True, retraction_policy=policy
    )
    assert Rig(settings, [call(0, 10, 40), call(2, 10, 40, priority=1)]).column("preemptions") == preemptions


@pytest.mark.parametrize(("prioritising", "refused"), [(False, 2), (True, 1)])
def test_a_full_queue_turns_away_the_newest_of_the_least_urgent(prioritising, refused):
    settings = plain(max_queued_requests=2, enable_priority_scheduling=prioritising)
    statuses = Rig(settings, [call(0, 5, 1), call(0, 5, 1), call(0, 5, 1, priority=1)]).column("status")
    assert statuses == ["queue-full" if at == refused else "completed" for at in range(3)]


@pytest.mark.parametrize(("interval", "wait_ms"), [(1, 0), (5, 4)])
def test_input_is_read_after_a_prefill_and_then_every_so_many_decodes(interval, wait_ms):
    rig = Rig(plain(scheduler_recv_interval=interval), [call(0, 5, 20), call(2, 5, 1)])
    assert rig.column("queue_ms") == [0, wait_ms]


@pytest.mark.parametrize(("interval", "longest_ms"), [(1, 2), (4, 1.25)])
def test_tokens_streamed_together_share_a_stall(interval, longest_ms):
    rig = Rig(plain(stream_interval=interval), [call(0, 5, 9), call(2, 5, 1)])
    assert summarise(rig.results, [None], False)["p99_itl_ms"] == pytest.approx(longest_ms, abs=0.1)


@pytest.mark.parametrize(
    ("policy", "options", "hits"),
    [
        ("lru", {}, [0, 10, 20]),
        ("lfu", {}, [20, 0, 20]),
        ("slru", {}, [20, 0, 20]),
        ("slru", {"protected_threshold": 3}, [0, 10, 20]),
        ("priority", {}, [20, 10, 0]),
        ("tlru", {"threshold": 15}, [20, 0, 20]),
        ("tlru", {"threshold": 15, "next_prompt_estimate": 6}, [0, 10, 20]),
    ],
)
def test_eviction_policies(policy, options, hits):
    """The oldest prompt was used twice, the next is short, and the newest has the lowest priority. One must go."""
    texts = [(Run(), 20), (Run(), 10), (Run(), 20)]
    requests = [call(0, 20, 1, texts[0]), call(1, 21, 1, texts[0]), call(2, 10, 1, texts[1])]
    requests += [call(3, 20, 1, texts[2], priority=-1), call(4, 11, 1)]
    settings = plain(max_total_tokens=60, radix_eviction_policy=policy, radix_eviction_policy_config=options)
    probes = [Rig(settings, [*requests, call(9, text[1] + 1, 1, text)]) for text in texts]
    assert [probe.column("cached_tokens")[-1] for probe in probes] == hits


def test_an_early_eos_wastes_one_row_under_overlap():
    assert Rig(sglang(), [call(0, 5, 2)]).batches() == [[(0, 5, 5)], [(0, 1, 6)]]
    assert Rig(sglang(), [call(0, 5, 2, max_tokens=9)]).batches() == [[(0, 5, 5)], [(0, 1, 6)], [(0, 1, 7)]]


def test_a_client_that_leaves_ends_a_waiting_request_at_once_and_a_running_one_a_token_later():
    requests = [call(0, 5, 20, patience_ns=3_000_000), call(0, 5, 20, patience_ns=2_000_000)]
    rig = Rig(plain(max_running_requests=1), requests)
    assert rig.ends == [(1, 2 * MS), (0, 4 * MS)]
    assert rig.column("output_tokens") == [4, 0]


def test_preemption_does_not_count_the_prompt_of_a_request_that_has_only_waited():
    # The victim's place is not enough for 60 tokens of prompt, but SGLang finds that out only after it has gone.
    settings = plain(enable_priority_scheduling=True, max_running_requests=2, max_total_tokens=100)
    requests = [call(0, 50, 9, priority=11), call(0, 5, 9), call(2, 60, 1, priority=11)]
    assert Rig(settings, requests).column("preemptions")[1] > 0
