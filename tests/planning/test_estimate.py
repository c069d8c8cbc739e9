import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve import InputError
from dryserve.cli.main import main
from dryserve.planning import demand
from dryserve.planning.estimate import estimate
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

VLLM = "vllm serve Qwen/Qwen3-8B"
SGLANG = "python -m sglang.launch_server --model-path Qwen/Qwen3-8B"
DEPLOYMENTS = {
    "vllm": {"serve": VLLM},
    "sglang": {"serve": SGLANG},
    "replicas": {"serve": VLLM + " -tp 2", "replicas": 2},
    "dp": {"serve": VLLM + " -dp 2"},
    "experts": {"serve": "vllm serve Qwen/Qwen3-30B-A3B -dp 2 --enable-expert-parallel"},
    "vllm-pp": {"serve": VLLM + " -pp 2"},
    "sglang-pp": {"serve": SGLANG + " --pp-size 2"},
    "prefill-pool": {"serve": SGLANG, "prefill": {"replicas": 1}},
    "small-pool": {"serve": VLLM + " --max-model-len 8192", "kv_tokens": 20000},
    "few-slots": {"serve": SGLANG + " --max-running-requests 16"},
}
OTHERS = [
    {"serve": VLLM + " -pp 4"},
    {"serve": VLLM + " --enforce-eager --no-enable-prefix-caching --max-num-batched-tokens 1024"},
    {"serve": VLLM, "prefill": {"replicas": 2}},
    {"serve": VLLM, "gpu": "l40s"},
    {"serve": "vllm serve openai/gpt-oss-20b"},
    {"serve": SGLANG + " --enable-mixed-chunk --chunked-prefill-size 512"},
    {"serve": SGLANG, "step_time": {"base_us": 5000, "token_us": 20, "context_us": 0.01}},
]
LENGTHS = {"input_tokens": {"min": 500, "max": 1500}, "output_tokens": {"min": 50, "max": 150}}


def scenario(deployment, **workload):
    return load_scenario({"gpu": "h100-sxm", **deployment, "workload": workload})


def test_figures_that_can_be_checked_by_hand():
    deployment = {"serve": VLLM + " --max-num-seqs 10", "step_time": {"base_us": 10_000, "token_us": 100}}
    workload = {"requests": 1000, "input_tokens": 100, "output_tokens": 101, "rate": 8, "burstiness": "inf"}
    found = estimate(scenario(deployment | {"replicas": 2}, **workload))
    assert found["requests_at_once"] == 20
    assert found["unloaded_ttft_ms"] == pytest.approx(20)
    assert found["unloaded_tpot_ms"] == pytest.approx(10.1)
    # A request has a tenth of 100 steps of 11 ms, and its prompt adds 10 ms.
    assert found["peak_request_throughput"] == pytest.approx(2 / 0.12)
    assert found["load"] == pytest.approx(8 * 0.12 / 2, rel=0.01)
    assert found["bounds"]["min_busy_s"] == pytest.approx(0.9 * 1000 * 0.12 / 2, rel=0.01)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_estimates_are_close_to_simulations(name):
    def both(**workload):
        one = scenario(DEPLOYMENTS[name], **LENGTHS, **workload)
        return estimate(one), run(one).summary

    found, flooded = both(requests=1200)
    assert found["peak_request_throughput"] == pytest.approx(flooded["request_throughput"], rel=0.15)
    assert 1 < found["bounds"]["max_request_throughput"] / flooded["request_throughput"] < 1.6
    found, alone = both(requests=20, concurrency=1)
    assert found["unloaded_tpot_ms"] == found["loaded_tpot_ms"] == pytest.approx(alone["mean_tpot_ms"], rel=0.02)
    assert found["unloaded_ttft_ms"] == pytest.approx(alone["mean_ttft_ms"], rel=0.05)
    found, loaded = both(requests=400, rate=0.6 * flooded["request_throughput"])
    tolerance = {"experts": 0.3, "vllm-pp": 0.5, "sglang-pp": 0.2}.get(name, 0.1)
    assert found["loaded_tpot_ms"] == pytest.approx(loaded["mean_tpot_ms"], rel=tolerance)


@settings(max_examples=60)
@given(
    deployment=st.sampled_from([*DEPLOYMENTS.values(), *OTHERS]),
    prompt=st.sampled_from([4, 100, 3000]),
    answer=st.sampled_from([1, 8, 200]),
    spread=st.booleans(),
    shared=st.booleans(),
    requests=st.sampled_from([1, 30, 150]),
    pace=st.sampled_from([{}, {"rate": 5}, {"rate": 200}, {"concurrency": 1}, {"concurrency": 24}]),
)
def test_no_simulation_beats_the_bounds(deployment, prompt, answer, spread, shared, requests, pace):
    lengths = {
        key: {"min": tokens, "max": 2 * tokens} if spread else tokens
        for key, tokens in (("input_tokens", prompt), ("output_tokens", answer))
    }
    prefix = {"shared_prefix": {"groups": 2, "tokens": prompt * 3 // 4}} if shared else {}
    check_bounds(scenario(deployment, requests=requests, **lengths, **prefix, **pace))


def test_the_bounds_allow_for_idle_ranks_whose_experts_help():
    check_bounds(scenario(DEPLOYMENTS["experts"], requests=2, input_tokens=3000, output_tokens=2, concurrency=1))


def test_the_bounds_hold_for_agents_and_classes():
    agents = {"agents": {"preset": "chat", "programs": 40, "rate": 20}}
    batch = {"requests": 100, "concurrency": 8, **LENGTHS}
    check_bounds(scenario({"serve": SGLANG}, **agents))
    check_bounds(scenario({"serve": VLLM}, classes={"chat": agents, "batch": batch}))


def check_bounds(one):
    bounds, summary = estimate(one)["bounds"], run(one).summary
    assert summary["rejected"] == 0
    assert summary["duration"] >= bounds["min_busy_s"]
    assert summary["duration"] >= demand.demand(one.workload, one.seed).span_s + bounds["min_drain_s"]
    assert summary["request_throughput"] <= bounds["max_request_throughput"]
    assert summary["output_throughput"] <= bounds["max_output_throughput"]
    assert summary["mean_ttft_ms"] >= bounds["min_mean_ttft_ms"]
    if summary["mean_tpot_ms"] is not None:
        assert min(summary["mean_tpot_ms"], summary["median_tpot_ms"]) >= bounds["min_tpot_ms"]


def test_a_shared_prefix_is_held_and_computed_once():
    deployment = DEPLOYMENTS["small-pool"]
    workload = {"requests": 600, "input_tokens": 2000, "output_tokens": 100, "shared_prefix": {"tokens": 1600}}
    found = estimate(scenario(deployment, **workload))
    simulated = run(scenario(deployment, **workload)).summary
    uncached = estimate(
        scenario(deployment | {"serve": deployment["serve"] + " --no-enable-prefix-caching"}, **workload)
    )
    assert (found["requests_at_once"], uncached["requests_at_once"]) == (40, 9)
    assert found["ideal_cache_hit_rate"] == pytest.approx(simulated["cache_hit_rate"])
    assert found["peak_request_throughput"] == pytest.approx(simulated["request_throughput"], rel=0.15)


def test_a_slow_network_sets_the_peak():
    deployment = {"serve": VLLM, "prefill": {"replicas": 1}, "node": {"gpus": 1, "nics": 1, "nic_gbps": 10}}
    one = scenario(deployment, requests=200, **LENGTHS)
    found = estimate(one)
    assert found["peak_set_by"] == "transfer"
    assert found["peak_request_throughput"] == pytest.approx(run(one).summary["request_throughput"], rel=0.15)


def test_a_trace_is_read_once_until_it_changes(tmp_path, monkeypatch):
    trace, opened, real = tmp_path / "trace.jsonl", [], demand.open_traffic
    monkeypatch.setattr(demand, "open_traffic", lambda *given: opened.append(1) or real(*given))
    for tokens in (10, 200):
        rows = ({"timestamp": 1000 * n, "input_length": tokens, "output_length": 5} for n in range(3))
        trace.write_text("\n".join(map(json.dumps, rows)))
        for serve in (VLLM, SGLANG):
            assert estimate(scenario({"serve": serve}, trace=str(trace)))["mean_input_tokens"] == tokens
    assert len(opened) == 2


def test_nothing_is_promised_for_a_sample_or_for_requests_that_may_not_complete():
    sampled = estimate(scenario({"serve": VLLM}, requests=10**8, rate=5, **LENGTHS), sample=True)
    assert sampled["bounds"] is None and sampled["offered_rate"] == pytest.approx(5, rel=0.03)
    assert estimate(scenario({"serve": VLLM}, requests=50, timeout_s=1, **LENGTHS))["bounds"] is None
    tight = estimate(scenario({"serve": VLLM + " --max-model-len 1024"}, requests=50, **LENGTHS))
    assert tight["bounds"] is None and not tight["longest_fits"] and "only 1,024 fit" in tight["notes"][-1]
    with pytest.raises(InputError, match="does not fit"):
        estimate(scenario({"serve": "vllm serve meta-llama/Llama-3.1-70B-Instruct"}, requests=5, **LENGTHS))


def test_the_command_labels_its_answer(capsys, tmp_path):
    words = ["run", "examples/chat.yaml", "--estimate"]
    assert main(words) == 0
    assert capsys.readouterr().out.startswith("Estimate      in closed form, not simulated")
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == estimate(load_scenario("examples/chat.yaml"))
    assert main([*words, "--out", str(tmp_path)]) == 2
