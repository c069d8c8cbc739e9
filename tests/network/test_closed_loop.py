"""Serving on a flow or packet fabric."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from real import cases_sglang, cases_vllm
from real.cases import cases, write

import dryserve
from dryserve.cli.main import main

LLAMA = "vllm serve meta-llama/Llama-3.1-8B-Instruct"
MIXTURE = "vllm serve Qwen/Qwen3-30B-A3B -dp 8 --enable-expert-parallel --all2all-backend deepep_low_latency"
ONE_GPU = {"gpus": 1, "nics": 1}
LATENCIES = ("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_tpot_ms")
INTO_HOST_0 = [{"source": source, "target": 0, "gbps": 160} for source in (8, 9)]


def simulate(network, serve=LLAMA + " -tp 4", workload=None, **keys):
    workload = {"requests": 12, "input_tokens": 128, "output_tokens": 6, "rate": 50} | (workload or {})
    scenario = {"gpu": "b100", "node": ONE_GPU, "serve": serve, "workload": workload, "network": network}
    return dryserve.simulate(scenario | keys)


def summary(*arguments, **keys):
    return simulate(*arguments, **keys).summary


@pytest.mark.parametrize("commands", [cases_vllm.commands(), cases_sglang.commands()], ids=["vllm", "sglang"])
def test_steps_that_exchange_nothing_end_as_without_a_fabric(commands, tmp_path):
    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(cases(commands).filter(lambda case: "tiers" not in case[0]))
    def compare(case):
        scenario = write(case, tmp_path) | {"node": ONE_GPU}
        if not any(word.startswith(("--tp", "--tensor")) for word in scenario["serve"]):
            scenario["serve"] = [*scenario["serve"], "--tensor-parallel-size", "2"]
        assert dryserve.simulate(scenario | {"network": {"model": "flow"}}).requests() == (
            dryserve.simulate(scenario).requests()
        )

    compare()


@pytest.mark.parametrize("serve", [LLAMA + " -tp 8", LLAMA + " -tp 2 -pp 2", LLAMA + " -tp 2 -dp 2", MIXTURE])
def test_the_three_models_agree_on_an_idle_star(serve):
    analytic = summary({}, serve)
    assert analytic["network"] is None
    for model in ("flow", "packet"):
        simulated = summary({"model": model}, serve)
        assert simulated["network"]["simulated_exchanges"] > 0
        for name in ("mean_ttft_ms", "mean_tpot_ms"):
            assert simulated[name] == pytest.approx(analytic[name], rel=0.1)


@pytest.mark.parametrize("model", ["flow", "packet"])
@pytest.mark.parametrize(
    "worse",
    [
        {"link_gbps": 50},
        {"link_us": 10},
        {"slow_links": [{"host": 1, "gbps": 25}]},
        {"hosts_per_leaf": 2, "oversubscription": 16},
        {"background": INTO_HOST_0},
    ],
    ids=lambda keys: next(reversed(keys)),
)
def test_a_worse_fabric_makes_requests_slower(model, worse):
    assert summary({"model": model} | worse)["mean_ttft_ms"] > 1.03 * summary({"model": model})["mean_ttft_ms"]


def test_congestion_changes_batching_and_so_the_traffic():
    free, slow = (summary({"slow_links": [{"host": 1, "gbps": gbps}]})["network"] for gbps in (400, 4))
    assert slow["simulated_exchanges"] + slow["reused_exchanges"] < 0.5 * free["reused_exchanges"]
    assert slow["links"][0]["name"].startswith("host 1 ")
    assert 0.5 < slow["links"][0]["utilization"] <= 1


def test_replicas_meet_only_on_the_links_that_they_share():
    def ttft(replicas, rails):
        # With two rails each leaf has a rank of both replicas, and with one a replica has a leaf to itself.
        network = {"hosts_per_leaf": 2, "spines": 1, "uplink_gbps": 50, "rails": rails}
        workload = {"requests": replicas, "input_tokens": 2000, "rate": None, "concurrency": replicas}
        return summary(network, LLAMA + " -tp 2", workload, replicas=replicas)["mean_ttft_ms"]

    assert ttft(2, 1) == ttft(1, 1)
    assert ttft(2, 2) > 1.4 * ttft(1, 2)


def test_a_kv_transfer_takes_its_bytes_over_the_link():
    keys = {"prefill": {"replicas": 1}, "step_time": {"base_us": 1000}}
    workload = {"requests": 1, "input_tokens": 1000}
    fast, slow = (summary({"model": "flow", "link_gbps": gbps}, LLAMA, workload, **keys) for gbps in (200, 100))
    size = 1000 * 32 * 2 * 8 * 128 * 2
    assert slow["mean_ttft_ms"] - fast["mean_ttft_ms"] == pytest.approx(size * 8 / 200e6, rel=0.01)
    assert {link["name"]: link["gb"] for link in slow["network"]["links"]} == pytest.approx(
        {"host 0 up": size / 1e9, "host 1 down": size / 1e9}, rel=0.01
    )


def test_a_transfer_inside_a_node_stays_off_the_fabric():
    result = summary({"model": "flow"}, LLAMA, prefill={"replicas": 1}, node={})
    assert result["network"]["links"] == []
    assert result["mean_ttft_ms"] == pytest.approx(
        summary({}, LLAMA, prefill={"replicas": 1}, node={})["mean_ttft_ms"], rel=0.02
    )
    assert any("Nothing crosses" in note for note in result["notes"])


SHARED_UPLINKS = {"hosts_per_leaf": 4, "spines": 2, "oversubscription": 4, "rails": 2}
BUSY = {
    "alone": ({"model": "packet"}, {}),
    "background": ({"transport": "pfc", "background": INTO_HOST_0}, {}),
    "dcqcn": ({"transport": "dcqcn"} | SHARED_UPLINKS, {"replicas": 2}),
    "neighbours": (SHARED_UPLINKS, {"replicas": 2}),
    "experts": ({"model": "packet"} | SHARED_UPLINKS, {"serve": MIXTURE}),
    "transfers": (SHARED_UPLINKS, {"serve": MIXTURE, "prefill": {"replicas": 1}}),
    "stages": (SHARED_UPLINKS, {"serve": LLAMA + " -tp 2 -pp 2"}),
}


@pytest.mark.parametrize("case", BUSY)
def test_reuse_agrees_with_simulating_everything(case, monkeypatch):
    monkeypatch.setattr("dryserve.network.shared.fabric._WARM_EXCHANGES", 1000)  # or so small a run would reuse little
    network, keys = BUSY[case]
    reused, whole = (summary(network | {"reuse": reuse}, **keys) for reuse in (True, False))
    assert whole["network"]["reused_exchanges"] == 0 < reused["network"]["reused_exchanges"]
    for name in LATENCIES:
        assert reused[name] == pytest.approx(whole[name], rel=0.05), name


def test_nothing_is_reused_beside_background_flows_under_dcqcn(monkeypatch):
    monkeypatch.setattr("dryserve.network.shared.fabric._WARM_EXCHANGES", 1000)
    network = {"transport": "dcqcn", "background": INTO_HOST_0}
    assert simulate(network).requests() == simulate(network | {"reuse": False}).requests()
    elsewhere = [{"source": 8, "target": 9, "gbps": 10}]
    assert summary(network | {"background": elsewhere})["network"]["reused_exchanges"] > 0


def test_nothing_is_reused_once_packets_are_lost():
    network = summary({"pfc": False, "buffer_bytes": 1 << 18, "retransmit_us": 500}, MIXTURE)["network"]
    assert network["drops"] > 0 == network["reused_exchanges"]


@pytest.mark.parametrize("case", ["dcqcn", "transfers"])
def test_a_run_repeats_exactly(case):
    network, keys = BUSY[case]
    assert summary(network, **keys) == summary(network, **keys)


def test_months_without_a_request_cost_the_fabric_nothing():
    result = summary({"transport": "dcqcn"}, workload={"requests": 4, "rate": 1e-7})
    assert (result["completed"], result["duration"] > 106 * 86400) == (4, True)


def test_a_replica_that_fails_in_a_step_comes_back_on_the_same_links():
    result = summary({"model": "flow"}, events=[{"at_s": 0.05, "fail": 0, "for_s": 0.001}], retry_s=0.01)
    assert (result["completed"], result["network"]["hosts"]) == (12, 4)
    assert result["retries"] > 0


@pytest.mark.parametrize("prefill", [None, {"replicas": 1}])
def test_an_exported_run_replays_in_the_time_that_it_took(prefill, tmp_path, capsys):
    workload = {"requests": 3, "input_tokens": 64, "output_tokens": 3, "rate": 100}
    scenario = {"gpu": "b100", "node": ONE_GPU, "serve": LLAMA + " -tp 2", "workload": workload, "prefill": prefill}
    path, trace, fabric = (tmp_path / name for name in ("scenario.yaml", "run.goal", "fabric.yaml"))
    path.write_text(json.dumps(scenario))
    fabric.write_text("model: flow")
    assert main(["run", str(path), "--goal", str(trace)]) == 2
    assert "network.model=flow" in capsys.readouterr().err
    assert main(["run", str(path), "--goal", str(trace), "--set", "network.model=flow", "--json"]) == 0
    served = json.loads(capsys.readouterr().out)
    assert main(["net", str(trace), "--fabric", str(fabric), "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert replayed["duration_us"] == pytest.approx(served["duration"] * 1e6, rel=0.05)
    sent = sum(link["gb"] for link in served["network"]["links"] if link["name"].endswith("up"))
    assert replayed["bytes"] == pytest.approx(sent * 1e9, rel=0.02)


@pytest.mark.parametrize("serve", [LLAMA + " -tp 4", MIXTURE], ids=["collectives", "experts"])
def test_a_step_that_waits_for_its_launches_hides_some_congestion(serve):
    def tpot(**keys):
        workload = {"requests": 2, "input_tokens": 8, "concurrency": 1, "rate": None}
        return summary({"model": "flow", **keys}, serve + " --enforce-eager", workload)["mean_tpot_ms"]

    idle = tpot()
    assert tpot(slow_links=[{"host": 0, "gbps": 20}]) == pytest.approx(idle, rel=0.001)
    assert tpot(slow_links=[{"host": 0, "gbps": 0.1}]) > 2 * idle
