"""Cases small enough to check by hand. Steps take 1 ms, and blocks hold 4 tokens. A row is (request, new, context)."""

import pytest
from rig import Rig, call, vllm

from dryserve.units import MS
from dryserve.workload.request import Run


def test_decodes_and_chunks_share_the_budget():
    rig = Rig(vllm(max_num_batched_tokens=8), [call(0, 6, 3), call(0, 12, 1)])
    assert rig.batches() == [[(0, 6, 6), (1, 2, 2)], [(0, 1, 7), (1, 7, 9)], [(0, 1, 8), (1, 3, 12)]]
    assert rig.column("ttft_ms") == [1, 3]


def test_without_chunking_a_prompt_waits_for_a_whole_budget():
    settings = vllm(max_num_batched_tokens=16, max_model_len=16, enable_chunked_prefill=False)
    assert Rig(settings, [call(0, 6, 1), call(0, 12, 1)]).batches() == [[(0, 6, 6)], [(1, 12, 12)]]


@pytest.mark.parametrize(("asynchronous", "ttft"), [(True, 2.5), (False, 1.5)])
def test_async_scheduling_sees_an_arrival_one_step_later(asynchronous, ttft):
    rig = Rig(vllm(async_scheduling=asynchronous), [call(0, 4, 10), call(2.5, 4, 1)])
    assert rig.column("ttft_ms")[1] == ttft


def test_max_num_seqs_holds_requests_back():
    rig = Rig(vllm(max_num_seqs=1, async_scheduling=False), [call(0, 4, 3), call(0, 4, 1)])
    assert rig.column("queue_ms") == [0, 3]


@pytest.mark.parametrize(("caching", "hits"), [(True, [0, 8, 4]), (False, [0, 0, 0])])
def test_hits_are_whole_blocks_and_leave_a_token_to_compute(caching, hits):
    text = Run()
    requests = [call(0, 12, 1, (text, 12)), call(0, 12, 1, (text, 12)), call(5, 12, 1, (text, 7))]
    assert Rig(vllm(enable_prefix_caching=caching), requests).column("cached_tokens") == hits


def test_eviction_takes_the_end_of_the_oldest_prompt():
    old, new = Run(), Run()
    requests = [call(0, 16, 1, (old, 16)), call(5, 12, 1, (new, 12)), call(10, 8, 1), call(15, 17, 1, (old, 16))]
    # Of 8 blocks, 7 are cached when the third request needs 2.
    assert Rig(vllm(num_gpu_blocks=9), requests).column("cached_tokens") == [0, 0, 0, 12]


def test_the_last_admitted_is_preempted_and_hits_its_own_blocks():
    rig = Rig(vllm(num_gpu_blocks=6, async_scheduling=False), [call(0, 7, 4), call(0, 7, 4)])
    assert rig.batches()[2:] == [[(0, 1, 9)], [(0, 1, 10)], [(1, 1, 9)], [(1, 1, 10)]]
    assert rig.column("preemptions") == [0, 1]
    assert rig.column("cached_tokens") == [0, 0]


@pytest.mark.parametrize(("reserve", "queued"), [(True, 4), (False, 0)])
def test_admission_wants_room_for_the_whole_prompt(reserve, queued):
    settings = vllm(
        num_gpu_blocks=6, max_num_batched_tokens=8, async_scheduling=False, scheduler_reserve_full_isl=reserve
    )
    assert Rig(settings, [call(0, 5, 4), call(0, 16, 1)]).column("queue_ms")[1] == queued


def test_the_next_turn_hits_the_answer_so_far():
    session = Run()
    rig = Rig(vllm(async_scheduling=False), [(0, session, 4, 40, 40, {}), (20_000_000, session, 50, 1, 1, {})])
    assert rig.column("cached_tokens") == [0, 24]


def test_an_answer_that_ends_on_eos_wastes_one_step():
    rig = Rig(vllm(), [call(0, 4, 2, max_tokens=9)])
    assert rig.batches() == [[(0, 4, 4)], [(0, 1, 5)], [(0, 1, 6)]]
    assert rig.column("e2e_ms") == [2]


def test_refusals_have_their_reason_and_answers_stop_at_the_context_length():
    requests = [call(0, 20, 1), call(0, 4, 21), call(0, 0, 1), call(0, 17, 2), call(0, 14, 1)]
    rig = Rig(vllm(max_model_len=20, num_gpu_blocks=5), requests)
    assert rig.column("status") == ["too-long", "too-long", "no-tokens", "pool-too-small", "completed"]
    assert Rig(vllm(max_model_len=20), [call(0, 15, 10)]).column("output_tokens") == [5]


@pytest.mark.parametrize(("policy", "queued"), [("fcfs", [0, 1, 2]), ("priority", [2, 0, 1])])
def test_lower_priority_values_go_first_and_ties_in_order(policy, queued):
    settings = vllm(scheduling_policy=policy, max_num_seqs=1, async_scheduling=False)
    assert Rig(settings, [call(0, 4, 1, priority=5), call(0, 4, 1), call(0, 4, 1)]).column("queue_ms") == queued


@pytest.mark.parametrize(("policy", "victims"), [("fcfs", [0, 1]), ("priority", [1, 0])])
def test_priority_preempts_the_least_urgent_even_if_it_is_already_in_the_batch(policy, victims):
    settings = vllm(scheduling_policy=policy, num_gpu_blocks=5, async_scheduling=False)
    rig = Rig(settings, [call(0, 5, 4, priority=5), call(1, 8, 2)])
    # The second request needs a fifth block, after the first has been given its token.
    assert rig.batches()[2] == ([(1, 1, 9)] if policy == "priority" else [(0, 1, 7)])
    assert rig.column("preemptions") == victims


@pytest.mark.parametrize(("watermark", "queued"), [(0.0, 0), (0.2, 0), (0.3, 3)])
def test_the_watermark_keeps_blocks_free_while_others_run(watermark, queued):
    # Of 9 blocks, the first request takes 2 and the second 5. The watermark is a share of 10.
    settings = vllm(num_gpu_blocks=10, watermark=watermark, async_scheduling=False)
    assert Rig(settings, [call(0, 5, 3), call(0, 20, 1)]).column("queue_ms") == [0, queued]


def test_the_watermark_does_not_hold_back_a_lone_request():
    assert Rig(vllm(num_gpu_blocks=10, watermark=0.9), [call(0, 20, 1)]).column("ttft_ms") == [1]


@pytest.mark.parametrize(("threshold", "adaptive", "chunk"), [(0, False, 30), (6, False, 6), (6, True, 20)])
def test_long_prompts_are_cut_until_they_are_alone(threshold, adaptive, chunk):
    settings = vllm(
        max_num_batched_tokens=40,
        long_prefill_token_threshold=threshold,
        long_prefill_token_threshold_adaptive=adaptive,
        async_scheduling=False,
    )
    rest = [[(0, 30 - chunk, 30)]] if threshold else []
    assert Rig(settings, [call(0, 30, 1), call(0, 4, 1)]).batches() == [[(0, chunk, chunk), (1, 4, 4)], *rest]


@pytest.mark.parametrize(("interval", "queued"), [(1, 0), (4, 3)])
def test_the_prefill_interval_holds_prompts_back_while_others_decode(interval, queued):
    settings = vllm(prefill_schedule_interval=interval, async_scheduling=False)
    assert Rig(settings, [call(0, 4, 9), call(1, 4, 1)]).column("queue_ms") == [0, queued]


def test_a_prompt_of_one_token_starts_no_prefill_interval():
    settings = vllm(prefill_schedule_interval=4, async_scheduling=False)
    assert Rig(settings, [call(0, 1, 9), call(1, 4, 1)]).column("queue_ms") == [0, 0]


def test_a_backlog_waives_the_prefill_interval():
    settings = vllm(prefill_schedule_interval=4, max_num_batched_tokens=8, async_scheduling=False)
    assert Rig(settings, [call(0, 8, 9), call(0, 4, 1)]).column("queue_ms") == [0, 1]


def test_max_num_active_seqs_lowers_the_number_that_run():
    rig = Rig(vllm(max_num_active_seqs=1, async_scheduling=False), [call(0, 4, 3), call(0, 4, 1)])
    assert rig.column("queue_ms") == [0, 3]


def test_max_num_scheduled_tokens_lowers_the_budget():
    assert Rig(vllm(max_num_scheduled_tokens=8), [call(0, 12, 1)]).batches() == [[(0, 8, 8)], [(0, 4, 12)]]


def test_max_num_queued_reqs_counts_those_that_run():
    rig = Rig(vllm(max_num_queued_reqs=1), [call(0, 4, 5), call(3, 4, 1), call(9, 4, 1)])
    assert rig.column("status") == ["completed", "queue-full", "completed"]


def test_max_num_queued_tokens_counts_prompts_until_their_first_token():
    rig = Rig(vllm(max_num_queued_tokens=8), [call(0, 7, 9), call(0, 7, 9), call(0, 1, 1), call(1, 1, 1)])
    assert rig.column("status") == ["completed", "completed", "queue-full", "completed"]


def test_tokens_that_are_streamed_together_share_their_gap():
    # Each step takes 1 ms more than the last, so the gaps are 2, 3, 4 and 5 ms, and in pairs 2.5 and 4.5.
    for interval, longest in ((1, 5), (2, 4.5)):
        rig = Rig(vllm(stream_interval=interval), [call(0, 1, 5)], (0, 0, MS, 0))
        assert rig.results.gaps.statistics(MS)["p99"] == pytest.approx(longest, abs=0.05)
        assert rig.column("e2e_ms") == [15]


@pytest.mark.parametrize(("cancels", "status"), [(True, "cancelled"), (False, "timed-out")])
def test_a_client_that_leaves_frees_its_place_at_the_next_pass(cancels, status):
    leaver = call(0, 4, 50, patience_ns=2_500_000, cancels=cancels)
    rig = Rig(vllm(max_num_seqs=1, async_scheduling=False), [leaver, call(0, 4, 1)])
    assert rig.column("status") == [status, "completed"]
    assert rig.column("output_tokens") == [3, 1]
    assert rig.column("queue_ms") == [0, 3]
