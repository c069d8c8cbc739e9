"""Pipelines, data-parallel ranks and the time that a request takes to reach its scheduler."""

import pytest
from msgspec import structs

import dryserve
from dryserve.cost.base import UNBOUNDED, Cost
from dryserve.deployment.deploy import deploy
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run
from dryserve.units import MS

VLLM = "vllm serve Qwen/Qwen3-8B"
SGLANG = "sglang serve --model-path Qwen/Qwen3-8B"


def scenario(serve, tmp_path, rows, **step_time):
    trace = tmp_path / "trace.csv"
    trace.write_text(
        "\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *(",".join(map(str, r)) for r in rows)])
    )
    return {"gpu": "h200-sxm", "serve": serve, "step_time": step_time, "workload": {"trace": str(trace)}}


def column(given, name):
    return [row[name] for row in dryserve.simulate(given).requests()]


@pytest.mark.parametrize(
    "serve", [f"{VLLM} --max-num-batched-tokens 100 -pp", f"{SGLANG} --chunked-prefill-size 100 --pp-size"]
)
@pytest.mark.parametrize(("stages", "ttft"), [(1, 32), (2, 18), (4, 11)])
def test_chunks_follow_each_other_through_the_stages(serve, stages, ttft, tmp_path):
    """Eight chunks of 4 ms: the first takes all of that, and each later one a stage's share more."""
    assert column(scenario(f"{serve} {stages}", tmp_path, [(0, 800, 1)], base_us=4000), "ttft_ms") == [ttft]


@pytest.mark.parametrize(
    "serve",
    [
        f"{VLLM} --max-num-batched-tokens 100 -pp 2",
        f"{VLLM} --max-num-batched-tokens 100 -pp 2 --no-async-scheduling",
        f"{SGLANG} --chunked-prefill-size 100 --pp-size 2",
    ],
)
def test_a_decode_waits_for_all_stages_while_another_batch_fills_the_gap(serve, tmp_path):
    assert column(scenario(serve, tmp_path, [(0, 100, 10)] * 2, base_us=4000), "e2e_ms") == [40, 42]


@pytest.mark.parametrize(
    ("serve", "ttft"),
    [
        (f"{VLLM} -dp 2", [100, 10]),
        (f"{SGLANG} --dp-size 2", [100, 10]),
        ("vllm serve Qwen/Qwen3-30B-A3B -dp 2", [100, 100]),
        (f"{SGLANG} --tp-size 2 --dp-size 2 --enable-dp-attention", [100, 100]),
    ],
)
def test_ranks_that_share_layers_wait_for_the_slowest(serve, ttft, tmp_path):
    given = scenario(serve, tmp_path, [(0, 100, 1), (0, 10, 1)], token_us=1000)
    assert column(given, "ttft_ms") == ttft
    assert dryserve.simulate(given).summary["gpus"] == 2


def test_an_idle_rank_joins_at_the_next_common_step(tmp_path):
    serve = "vllm serve Qwen/Qwen3-30B-A3B -dp 2 --no-async-scheduling"
    assert column(scenario(serve, tmp_path, [(0, 100, 1), (0.03, 10, 1)], token_us=1000), "ttft_ms") == [100, 80]


@pytest.mark.parametrize(("serve", "ttft"), [(f"{VLLM} -dp 2", 10), (f"{SGLANG} --dp-size 2", 60)])
def test_vllm_picks_the_least_loaded_rank_and_sglang_the_next(serve, ttft, tmp_path):
    given = scenario(serve, tmp_path, [(0, 100, 1), (0, 10, 1), (0.05, 10, 1)], token_us=1000)
    assert column(given, "ttft_ms")[2] == ttft


class SlowDoor(Cost):
    def gpu_time(self, batch):
        return MS, 0, UNBOUNDED

    def host_time(self, batch):
        return 0

    def intake_time(self, input_tokens, streams):
        return input_tokens * MS, 3 * MS


def test_the_api_server_takes_in_one_request_at_a_time(tmp_path):
    loaded = load_scenario(scenario(VLLM, tmp_path, [(0, 10, 1), (0, 20, 1)], base_us=1))
    rows = run(loaded, deployment=structs.replace(deploy(loaded), cost=SlowDoor())).requests()
    assert [(row["queue_ms"], row["ttft_ms"]) for row in rows] == [(0, 14), (0, 34)]


@pytest.mark.parametrize("serve", [f"{VLLM} -pp 4", f"{VLLM} -pp 4 --no-async-scheduling", f"{SGLANG} --pp-size 4"])
def test_a_pipeline_makes_no_lone_decode_faster(serve, tmp_path):
    assert column(scenario(serve, tmp_path, [(0, 100, 10)], base_us=4000), "e2e_ms") == [40]
