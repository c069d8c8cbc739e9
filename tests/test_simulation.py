import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryserve
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
VLLM = f"vllm serve {MODEL}"
SGLANG = f"python -m sglang.launch_server --model-path {MODEL}"


def scenario(serve=VLLM, **keys):
    workload = {"requests": 4, "input_tokens": 100, "output_tokens": 11} | keys.pop("workload", {})
    return {"gpu": "h100-sxm", "serve": serve, "workload": workload} | keys


@pytest.mark.parametrize(
    ("serve", "ttft"),
    [
        (f"{VLLM} --max-num-batched-tokens 2048 --no-async-scheduling", 60),
        (f"{VLLM} --max-num-batched-tokens 2048", 51),
        (f"{SGLANG} --chunked-prefill-size 2048 --disable-overlap-schedule", 60),
        (f"{SGLANG} --chunked-prefill-size 2048", 51),
    ],
)
def test_overlap_hides_all_host_time_but_the_first(serve, ttft):
    step_time = {"base_us": 4000, "token_us": 3.90625, "host_us": 3000}
    workload = {"requests": 1, "input_tokens": 8192, "output_tokens": 1}
    summary = dryserve.simulate(scenario(serve, step_time=step_time, workload=workload)).summary
    assert summary["mean_ttft_ms"] == summary["mean_e2e_latency_ms"] == ttft
    assert summary["mean_tpot_ms"] is summary["p99_itl_ms"] is None


def test_the_summary_of_a_run_checked_by_hand():
    """One at a time: a prefill of 11 ms, then ten decodes of 1.1 ms."""
    given = scenario(f"{VLLM} --max-num-seqs 1", step_time={"base_us": 1000, "token_us": 100}, slo={"ttft_ms": 33})
    summary = dryserve.simulate(given).summary
    expected = {
        "completed": 4,
        "rejected": 0,
        "duration": 0.088,
        "total_input_tokens": 400,
        "total_output_tokens": 44,
        "request_throughput": 4 / 0.088,
        "output_throughput": 500,
        "total_throughput": 444 / 0.088,
        "mean_ttft_ms": 44,
        "median_ttft_ms": 44,
        "p90_ttft_ms": 70.4,
        "std_ttft_ms": 605**0.5,
        "mean_tpot_ms": 1.1,
        "p99_itl_ms": 1.1,
        "mean_e2e_latency_ms": 55,
        "mean_queue_ms": 33,
        "cache_hit_rate": 0,
        "slo_attainment": 0.5,
        "goodput": 2 / 0.088,
        "gpus": 1,
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("slo", "attained"), [({"tpot_ms": 1}, 1), ({"tpot_ms": 0.9}, 0), ({"e2e_ms": 10.9}, 0)])
def test_each_slo_limit_counts(slo, attained):
    assert dryserve.simulate(scenario(step_time={"base_us": 1000}, slo=slo)).summary["slo_attainment"] == attained


@pytest.mark.parametrize("serve", [f"{VLLM} --max-model-len 150", f"{SGLANG} --context-length 150"])
@pytest.mark.parametrize("load", [{"rate": 5}, {"concurrency": 2}])
def test_a_refused_request_is_a_miss_and_the_run_goes_on(serve, load):
    workload = {"requests": 40, "input_tokens": {"min": 100, "max": 200}, **load}
    summary = dryserve.simulate(scenario(serve, workload=workload, slo={"ttft_ms": 1e6})).summary
    assert 0 < summary["rejected"] == summary["rejected_by_reason"]["too-long"] == 40 - summary["completed"] < 40
    assert summary["slo_attainment"] == summary["completed"] / 40


def test_replicas_take_requests_in_turn():
    result = dryserve.simulate(scenario(f"{VLLM} -tp 2"), {"replicas": 3})
    assert [row["replica"] for row in result.requests()] == [0, 1, 2, 0]
    assert result.summary["gpus"] == 6


@settings(max_examples=25)
@given(st.sampled_from([VLLM, SGLANG]), st.integers(1, 3), st.integers(1, 7), st.integers(0, 99))
def test_a_closed_loop_sends_one_request_for_each_that_ends(serve, replicas, clients, seed):
    workload = {"requests": 20, "concurrency": clients, "output_tokens": {"min": 1, "max": 60}}
    loaded = load_scenario(scenario(serve, replicas=replicas, seed=seed, workload=workload))
    rows = run(loaded).requests()
    ends = sorted(row["arrival_s"] + row["e2e_ms"] / 1e3 for row in rows)
    assert [row["arrival_s"] for row in rows] == pytest.approx([0] * clients + ends[:-clients], abs=3e-9)
    assert rows == run(loaded, spans=False).requests()


def test_spans_equal_single_steps_under_the_physical_cost_of_a_windowed_model():
    workload = {"requests": 30, "rate": 20, "input_tokens": {"min": 10, "max": 200}, "output_tokens": 150}
    loaded = load_scenario(scenario("vllm serve openai/gpt-oss-20b", workload=workload))
    assert run(loaded).requests() == run(loaded, spans=False).requests()


def test_the_seed_decides_everything():
    runs = [dryserve.simulate(scenario(workload={"rate": 50}, seed=seed)).summary for seed in (1, 1, 2)]
    assert json.dumps(runs[0]) == json.dumps(runs[1]) != json.dumps(runs[2])


def test_a_trace_longer_than_64_bits_of_picoseconds(tmp_path):
    trace = tmp_path / "year.csv"
    trace.write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n0,10,5\n31536000.000000001,10,5\n")
    result = dryserve.simulate({**scenario(step_time={"base_us": 1000}), "workload": {"trace": str(trace)}})
    assert [row["e2e_ms"] for row in result.requests()] == [5, 5]
    assert result.summary["cache_hit_rate"] is None


def test_an_absurd_step_time_is_refused_before_it_overflows():
    with pytest.raises(dryserve.InputError, match="microseconds"):
        dryserve.simulate(scenario(step_time={"token_us": 1e9}))


def test_mooncake_reuse_with_a_pool_that_never_evicts(shared):
    trace = str(shared / "traces/mooncake_conversation.jsonl")
    summary = dryserve.simulate({**scenario(kv_tokens=10**9), "workload": {"trace": trace}}).summary
    assert summary["cache_hit_rate"] == pytest.approx(0.3736, abs=0.0005)


def test_the_recordings_of_the_real_schedulers(shared, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    check = subprocess.run([sys.executable, shared / "checks/parity.py", shared / "parity"], capture_output=True)
    assert check.returncode == 0, check.stdout
