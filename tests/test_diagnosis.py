import json

import pytest

import dryserve
from dryserve.cli.main import main
from dryserve.planning.explain import explain
from dryserve.planning.one_request import explain_request
from dryserve.scenario.load import load_scenario

VLLM = "vllm serve meta-llama/Llama-3.1-8B-Instruct --max-model-len 16k"
SGLANG = "sglang serve --model-path meta-llama/Llama-3.1-8B-Instruct"


def scenario(serve, lengths, load, **keys):
    workload = {"requests": 200, "input_tokens": lengths[0], "output_tokens": lengths[1], **load}
    return {"gpu": "h100-sxm", "serve": serve, "workload": workload} | keys


SHARED = {"rate": 3, "shared_prefix": {"groups": 2, "tokens": 7800}}
CASES = {
    "overload": ("queueing", scenario(VLLM, (4000, 8), {"rate": 30})),
    "few slots": ("queueing", scenario(f"{VLLM} --max-num-seqs 2", (200, 200), {"rate": 5})),
    "small pool": ("kv-capacity", scenario(f"{VLLM} --gpu-memory-utilization 0.27", (2000, 1500), {"rate": 4})),
    "small pool, SGLang": ("kv-capacity", scenario(f"{SGLANG} --mem-fraction-static 0.24", (2000, 1500), {"rate": 4})),
    "no cache": ("cache-misses", scenario(f"{SGLANG} --disable-radix-cache", (8000, 8), SHARED)),
    "slow host": (
        "host",
        scenario(
            f"{VLLM} --no-async-scheduling", (200, 100), {"rate": 5}, step_time={"base_us": 4000, "host_us": 4000}
        ),
    ),
    "long prompts": ("prefill-stalls", scenario(SGLANG, (8000, 150), {"rate": 2.6})),
    "wide over PCIe": ("network", scenario(f"{VLLM} -tp 8", (2000, 50), {"rate": 0.5}, gpu="l40s")),
    "slow NICs": (
        "network",
        scenario(VLLM, (4000, 20), {"rate": 1}, prefill={}, node={"gpus": 1, "nics": 1, "nic_gbps": 10}),
    ),
    "idle": ("gpu", scenario(VLLM, (500, 200), {"rate": 0.5})),
}


@pytest.mark.parametrize(("bottleneck", "given"), CASES.values(), ids=CASES)
def test_the_bottleneck_is_named_and_the_first_remedy_helps(bottleneck, given):
    found = explain(given)
    assert found["diagnosis"]["bottleneck"] == bottleneck
    assert sum(found["diagnosis"]["shares"].values()) == pytest.approx(1, abs=1e-3)
    first = found["remedies"][0]
    assert first["mean_e2e_latency_ms"] < 0.8 * found["before"]["mean_e2e_latency_ms"]
    assert dryserve.simulate(given, first["set"]).summary["mean_e2e_latency_ms"] == first["mean_e2e_latency_ms"]


def trace(tmp_path, rows, **keys):
    path = tmp_path / "trace.csv"
    path.write_text(
        "\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *(",".join(map(str, r)) for r in rows)])
    )
    serve = f"{SGLANG} --disable-overlap-schedule"
    return {"gpu": "h100-sxm", "serve": serve, "step_time": {"token_us": 1000}, "workload": {"trace": str(path)}} | keys


def test_where_one_requests_time_went(tmp_path):
    loaded = load_scenario(trace(tmp_path, [(0, 10, 21), (0.0155, 50, 1)]))
    assert explain_request(loaded, 0)["parts_ms"] == {
        "its prefill": 10,
        "decoding": 20,
        "held up by others' prefills": 50,
    }
    assert explain_request(loaded, 1)["parts_ms"] == {"waiting in the queue": 0.5, "its prefill": 50}


def test_a_request_is_explained_without_the_rest_of_the_run(monkeypatch):
    given = scenario(VLLM, (500, 20), {"rate": 20})
    row = dryserve.simulate(given).requests()[7]
    monkeypatch.setattr("dryserve.simulation.conclude", lambda *_: pytest.fail("a run went on to its end"))
    found = explain_request(load_scenario(given), 7)
    assert found.pop("parts_ms") and found == row


def test_a_prefill_pool_is_routed_by_prefix_though_one_replica_decodes():
    load = {"rate": 3, "requests": 40, "shared_prefix": {"groups": 12, "tokens": 7800}}
    found = explain(scenario(VLLM, (8000, 2), load, prefill={"replicas": 3}))
    assert {"router": "cache-aware"} in [one["set"] for one in found["remedies"]]


def test_the_command(tmp_path, capsys):
    path = tmp_path / "scenario.yaml"
    path.write_text(json.dumps(CASES["no cache"][1]))
    assert main(["explain", str(path)]) == 0
    assert "--set serve.disable-radix-cache=false" in capsys.readouterr().out
    assert main(["explain", str(path), "--request", "7"]) == 0
    assert "its prefill" in capsys.readouterr().out
    assert main(["explain", str(path), "--request", "200"]) == 2
    assert "0 to 199" in capsys.readouterr().err


def test_a_peak_hour_is_not_averaged_away(tmp_path):
    """Of 3,200 requests, the 200 in two bursts either side of a full hour miss the target."""
    quiet = [(10 * at, 1, 1) for at in range(3000)]
    bursts = [(second, 10, 1) for second in (7195, 7205) for _ in range(100)]
    summary = dryserve.simulate(trace(tmp_path, sorted(quiet + bursts), slo={"ttft_ms": 50})).summary
    assert summary["slo_attainment"] > 0.9
    assert summary["worst_hour_attainment"] == 360 / 560
    assert summary["meets_slo"] is False


@pytest.mark.parametrize(("gap", "longest", "meets"), [(0.11, 100, True), (0.09, 100, False), (0.11, 10**6, False)])
def test_a_growing_queue_or_one_refusal_misses_the_slo(gap, longest, meets, tmp_path):
    rows = [(round(gap * at, 2), 100, 1) for at in range(200)] + [(round(gap * 200, 2), longest, 1)]
    summary = dryserve.simulate(trace(tmp_path, rows, slo={"ttft_ms": 10_000})).summary
    assert (summary["meets_slo"], summary["queue_grows"]) == (meets, gap < 0.1)
    assert summary["slo_attainment"] > 0.99


def test_a_failed_row_of_a_log_is_no_miss(tmp_path):
    summary = dryserve.simulate(trace(tmp_path, [(0, 10, 1), (1, 10, 0)], slo={"ttft_ms": 50})).summary
    assert (summary["rejected"], summary["slo_attainment"], summary["meets_slo"]) == (1, 1, True)


@pytest.mark.parametrize(
    "serve",
    [
        "vllm serve Qwen/Qwen3-8B --enable-lora --max-loras 1",
        "sglang serve --model-path Qwen/Qwen3-8B --enable-lora --max-loras-per-batch 1 --max-lora-rank 8 "
        "--lora-target-modules all",
    ],
)
def test_waiting_for_an_adapters_slot_is_not_blamed_on_the_cache(serve):
    workload = {"requests": 60, "input_tokens": 100, "output_tokens": 50, "rate": 10, "adapters": 8}
    diagnosis = dryserve.simulate({"gpu": "h100-sxm", "serve": serve, "workload": workload}).summary["diagnosis"]
    assert (diagnosis["bottleneck"], "adapters" in diagnosis["explanation"]) == ("queueing", True)
    assert diagnosis["shares"]["kv-capacity"] < 0.1
