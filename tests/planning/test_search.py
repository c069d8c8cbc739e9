import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryserve
from dryserve import InputError
from dryserve.cli.main import main
from dryserve.planning import trials
from dryserve.report.search import format_sweep
from dryserve.report.text import figure

MODEL = "Qwen/Qwen3-8B"
VLLM, SGLANG = f"vllm serve {MODEL}", f"python -m sglang.launch_server --model-path {MODEL}"
BASE = {
    "gpu": "h100-sxm",
    "serve": VLLM,
    "workload": {"requests": 60, "rate": 30, "input_tokens": 2000, "output_tokens": 40},
    "slo": {"ttft_ms": 250, "tpot_ms": 20},
}
# One request at a time, 100 ms each, and one every 40 ms: three replicas keep up.
QUEUE = {
    "gpu": "h100-sxm",
    "serve": f"{VLLM} --max-num-seqs 1",
    "step_time": {"base_us": 100_000},
    "workload": {"requests": 100, "rate": 25, "burstiness": "inf", "input_tokens": 8, "output_tokens": 1},
    "slo": {"ttft_ms": 250},
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def sweep(scenario, **keys):
    return dryserve.sweep(scenario | keys, jobs=1)


def plan(scenario, **keys):
    return dryserve.plan(scenario | keys, jobs=1)


def test_each_point_is_the_run_of_its_settings_and_of_its_launch_command():
    found = sweep(BASE, search={"serve": [VLLM, SGLANG], "serve.tensor-parallel-size": [1, 2], "replicas": [1, 2]})
    assert [one["gpus"] for one in found["candidates"]] == [1, 2, 2, 4] * 2
    for one in found["candidates"]:
        assert dryserve.simulate(BASE, one["settings"]).summary == one["summary"]
        again = BASE | {"serve": one["serve"], "replicas": one["settings"]["replicas"]}
        assert dryserve.simulate(again).summary == one["summary"]
    assert found["best"]["cost_per_hour"] == min(
        one["cost_per_hour"] for one in found["candidates"] if one["meets_slo"]
    )


def test_both_pools_are_searched_and_priced():
    search = {"prefill": {"replicas": [1, 2], "gpu": ["l40s"]}, "router": ["least-loaded"]}
    found = sweep(BASE, search=search, prices={"H100": 2, "l40s": 0.5})
    assert [(one["gpus"], one["cost_per_hour"]) for one in found["candidates"]] == [(2, 2.5), (3, 3)]
    assert [one["summary"]["gpus"] for one in found["candidates"]] == [2, 3]
    assert found["candidates"][0]["prefill_serve"] == VLLM


def test_a_point_that_cannot_run_is_rejected_with_its_reason():
    found = sweep(
        BASE, search={"serve": [VLLM, SGLANG], "serve.max-num-seqs": [8], "serve.tensor-parallel-size": [3, 4]}
    )
    assert [one["status"] for one in found["candidates"]] == ["cannot-run", "simulated", "cannot-run", "cannot-run"]
    assert "does not divide" in found["candidates"][0]["reason"]
    assert "SGLang has no flag" in found["candidates"][3]["reason"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"search": {"replica": [1]}}, "unknown key replica"),
        ({"search": {"replicas": 3}}, "must be a list"),
        ({"search": {"replicas": []}}, "must be a list"),
        ({"search": [1]}, "a list for each key"),
        ({"search": {"replicas": {"min": 1, "max": 10**30}}}, "the limit"),
        ({"search": {"replicas": {"min": 1, "max": 200}, "kv_tokens": {"min": 1, "max": 200}}}, "40,000 points"),
        ({"search": {"workload.rate": [1, 2]}}, "dryserve sweep"),
        ({"prices": {"h1000": 1}}, "no GPU h1000"),
        ({"slo": None}, "no SLO"),
        ({"workload": {"trace": "absent.csv"}}, "absent.csv"),
    ],
)
def test_a_bad_search_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        plan(BASE, **keys)


def test_plan_finds_the_fewest_replicas_with_few_runs():
    found = plan(QUEUE, search={"replicas": {"min": 1, "max": 40}})
    assert found["best"]["settings"] == {"replicas": 3}
    assert found["candidates"][1]["status"] == "stopped-early"
    assert sum(one["summary"] is not None for one in found["candidates"]) <= 8
    assert all(one["reason"] for one in found["candidates"] if one is not found["best"])
    assert all(found["candidates"][number]["summary"]["completed"] == 100 for number in found["finalists"])


@settings(derandomize=True, max_examples=6, deadline=None)
@given(st.integers(5, 60), st.integers(100, 600), st.integers(8, 40))
def test_plan_is_as_cheap_as_the_sweep(rate, ttft, tpot):
    scenario = BASE | {"workload": BASE["workload"] | {"rate": rate}, "slo": {"ttft_ms": ttft, "tpot_ms": tpot}}
    search = {"gpu": ["l40s", "h100-sxm"], "serve.tensor-parallel-size": [1, 2], "replicas": [1, 2, 3, 4]}
    planned, swept = plan(scenario, search=search), sweep(scenario, search=search)
    assert (planned["best"] or {}).get("cost_per_hour") == (swept["best"] or {}).get("cost_per_hour")
    for ours, whole in zip(planned["candidates"], swept["candidates"], strict=True):
        assert ours["meets_slo"] in (None, whole["meets_slo"])
        assert ours["summary"] in (None, whole["summary"])


def test_without_a_search_plan_chooses_one_and_gives_a_front():
    found = plan(BASE)
    assert found["best"]["meets_slo"] and {"replicas", "serve.tensor-parallel-size"} < found["best"]["settings"].keys()
    front = [found["candidates"][number] for number in found["pareto"]]
    costs, latencies = [one["cost_per_hour"] for one in front], [one["summary"]["mean_e2e_latency_ms"] for one in front]
    assert len(front) > 1 and costs == sorted(set(costs)) and latencies == sorted(latencies, reverse=True)


def test_refusing_requests_is_no_way_to_pass():
    found = plan(
        BASE, slo={"ttft_ms": 250, "attainment": 0.1}, search={"serve.max-num-queued-reqs": [1], "replicas": [1]}
    )
    assert found["best"] is None and "refuses" in found["closest"]["reason"]


def test_where_nothing_meets_the_slo_the_closest_is_named():
    found = plan(BASE, slo={"tpot_ms": 1}, search={"gpu": ["l40s", "h100-sxm"], "replicas": [1, 2]})
    assert found["best"] is None
    assert found["closest"]["settings"] == {"gpu": "h100-sxm", "replicas": 2}
    assert "TPOT" in found["closest"]["reason"]
    assert "TPOT is at least" in found["candidates"][0]["reason"]


def test_on_owned_gpus_goodput_is_the_goal():
    search = {"replicas": [1, 2, 3, 4], "serve.tensor-parallel-size": [1, 2]}
    found = plan(QUEUE, owned_gpus=2, search=search)
    assert found["goal"] == "goodput" and found["best"]["settings"] == {"replicas": 2, "serve.tensor-parallel-size": 1}
    assert "you own 2" in found["candidates"][-1]["reason"]


def test_finalists_that_cannot_be_told_apart_are_said_to_be():
    found = plan(BASE, replicas=4, search={"serve.max-num-seqs": [200, 201]})
    assert found["finalists"] == [0]
    found = plan(BASE, replicas=4, search={"serve.max-num-batched-tokens": [1024, 1100]})
    assert [one["indistinguishable_from"] for one in found["candidates"]] == [[1], [0]]


@pytest.mark.parametrize("none", [0, None])
def test_one_search_has_points_with_and_without_a_prefill_pool(none):
    scenario = BASE | {"workload": BASE["workload"] | {"shared_prefix": {"tokens": 500}}}
    search = {"prefill.replicas": [none, 2], "serve.kv-offloading-size": [None, 8], "prefill.gpu": ["h200"]}
    found = sweep(scenario, search=search)
    assert [one["gpus"] for one in found["candidates"]] == [1, 1, 3, 3]
    for one in found["candidates"]:
        assert dryserve.simulate(scenario, one["settings"]).summary == one["summary"]
    _, alone, _, pooled = found["candidates"]
    assert "offloading" in alone["serve"] and alone["settings"]["prefill"] is None
    assert found["search"] == search
    assert "offloading" in pooled["prefill_serve"] and "offloading" not in pooled["serve"]


def test_the_results_show_the_percentile_of_the_slo_and_p99():
    found = sweep(BASE, slo={"ttft_ms": 5000, "attainment": 0.95}, search={"replicas": [4, 5]})
    text, summary = format_sweep(found), found["best"]["summary"]
    assert f"p95 TTFT {figure(summary['p95_ttft_ms'])} ms" in text and "p90" not in text
    assert text.split()[:6] == ["p50", "p95", "p99"] * 2 and figure(summary["p99_ttft_ms"]) in text


@pytest.mark.parametrize(
    ("serve", "body", "adapters"),
    [
        (f"{VLLM} --enable-lora --lora-modules a=/a b=/b", "--extra-body", "--lora-modules"),
        (f"{SGLANG} --lora-paths a=/a b=/b", "--extra-request-body", "--lora-name"),
    ],
)
def test_the_benchmark_sends_samples_and_adapters(serve, body, adapters):
    workload = BASE["workload"] | {"n": 3, "adapters": 2, "schemas": 1}
    (one,) = sweep(BASE, serve=serve, workload=workload, search={"replicas": [1]})["candidates"]
    assert f"""{body} '{{"n": 3}}' {adapters} a b""" in one["benchmark"]
    assert "--random-output-len 40 " in one["benchmark"] and "no structured output" in one["benchmark_note"]


def test_the_benchmark_says_that_it_sends_no_images():
    workload = BASE["workload"] | {"images": 1}
    found = sweep(BASE, serve="vllm serve Qwen/Qwen3.5-27B", gpu="h200", workload=workload, search={"replicas": [1]})
    assert "vision encoder does not run" in found["candidates"][0]["benchmark_note"]


def test_cache_settings_are_not_ranked_without_prefixes_and_paths_follow_the_file(tmp_path):
    (tmp_path / "log.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,100,5\n2024-01-01 00:00:01,100,5\n"
    )
    search = {"serve.enable-prefix-caching": [False, True]}
    (tmp_path / "s.yaml").write_text(json.dumps(BASE | {"workload": {"trace": "log.csv"}, "search": search}))
    found = dryserve.plan(tmp_path / "s.yaml", jobs=1)
    assert found["best"]["settings"] == {"serve.enable-prefix-caching": True}
    assert found["candidates"][0]["reason"].startswith("Not ranked") and "nothing of prefixes" in found["notes"][-1]
    assert dryserve.sweep(tmp_path / "s.yaml", {"search.workload.trace": [str(tmp_path / "log.csv")]}, jobs=1)["best"]
    (tmp_path / "s.yaml").write_text(json.dumps(BASE | {"workload": None, "search": {"workload.trace": ["log.csv"]}}))
    assert dryserve.sweep(tmp_path / "s.yaml", jobs=1)["best"]["summary"]["completed"] == 2


def test_commands_are_quoted_and_hold_no_secret():
    command = f"HF_TOKEN=hunter2 {VLLM} --api-key hunter2 --served-model-name '$(touch x)*'"
    found = sweep(BASE, replicas=4, search={"serve": [command, command + " --nonsense"], "serve.hf-token": ["hunter2"]})
    best = found["best"]
    assert "hunter2" not in json.dumps(found)
    assert '--api-key "$API_KEY"' in best["serve"]
    assert all("'$(touch x)*'" in best[key] for key in ("serve", "benchmark"))
    again = dryserve.simulate(BASE | {"serve": best["serve"], "replicas": 4}).summary
    assert again["mean_ttft_ms"] == best["summary"]["mean_ttft_ms"]


def test_the_benchmark_has_the_shared_prefix():
    workload = BASE["workload"] | {"shared_prefix": {"groups": 4, "tokens": 1500}}
    vllm, sglang = sweep(BASE, workload=workload, search={"serve": [VLLM, SGLANG]})["candidates"]
    assert "-num-prefixes 4 --prefix-repetition-prefix-len 1500 --prefix-repetition-suffix-len 500" in vllm["benchmark"]
    assert "--gsp-prompts-per-group 15 --gsp-system-prompt-len 1500 --gsp-question-len 500" in sglang["benchmark"]
    assert shlex.split(vllm["benchmark"])[-3:] == ["--goodput", "ttft:250", "tpot:20"]


def test_the_number_of_workers_changes_nothing(monkeypatch):
    scenario = BASE | {"search": {"gpu": ["l40s", "h100-sxm", "h200"], "replicas": [1, 2, 3, 4]}}
    monkeypatch.setattr("dryserve.planning.processes._PATIENCE_S", 0)
    assert dryserve.plan(scenario, jobs=2) == dryserve.plan(scenario, jobs=1)


def test_capacity_is_the_rate_of_service():
    found = dryserve.capacity(QUEUE, {"replicas": 2})
    assert 19.5 < found["best"]["rate"] < found["first_miss"]["rate"] < 21.5
    assert dryserve.simulate(QUEUE | {"replicas": 2}, found["best"]["settings"]).summary == found["best"]["summary"]


def test_capacity_of_a_closed_loop_counts_clients():
    workload = {"requests": 50, "concurrency": 1, "input_tokens": 8, "output_tokens": 1}
    found = dryserve.capacity(QUEUE | {"workload": workload, "slo": {"ttft_ms": 350}})
    assert [found[key]["settings"]["workload.concurrency"] for key in ("best", "first_miss")] == [3, 4]


@pytest.mark.parametrize("command", ["sweep", "plan", "capacity"])
def test_the_commands_print_text_and_json(command, tmp_path, capsys):
    example = str(Path(__file__).parents[2] / "examples/plan.yaml")
    words = [command, example, "--jobs=1", "--set=workload.requests=20", "--set=search={replicas: [1, 2]}"]
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["best"]["meets_slo"]
    out = [] if command == "capacity" else ["--out", str(tmp_path / "out")]
    assert main(words + out) == 0
    assert "within the SLO" in capsys.readouterr().out
    assert not out or {path.name for path in (tmp_path / "out").iterdir()} == {"search.json", "report.html"}


def test_the_answer_does_not_replace_its_scenario(tmp_path, capsys):
    path = tmp_path / "search.json"
    path.write_text(text := json.dumps(BASE))
    assert main(["plan", str(path), "--out", str(tmp_path)]) == 2
    assert "search.json" in capsys.readouterr().err and path.read_text() == text


def test_the_front_follows_the_best_even_if_a_tie_turns_out_best():
    """The estimates cannot tell the two routers apart, so the worse is tried first."""
    workload = BASE["workload"] | {"rate": 15, "shared_prefix": {"groups": 12, "tokens": 1900}}
    search = {"replicas": [2, 3], "router": ["round-robin", "sticky"]}
    found = plan(BASE, workload=workload, slo={"ttft_ms": 1000}, search=search)
    assert [found["candidates"][at]["settings"]["router"] for at in found["pareto"]] == ["sticky"] * 2


@pytest.mark.parametrize(("more", "first"), [({}, 0), ({"shared_prefix": {"groups": 2, "tokens": 1900}}, 1)])
def test_a_router_that_follows_caches_is_tried_first_if_prefixes_repeat(monkeypatch, more, first):
    routers, run = [], trials.run
    monkeypatch.setattr(trials, "run", lambda scenario, watch: routers.append(scenario.router) or run(scenario))
    search = {"router": ["round-robin", "cache-aware"], "replicas": [4]}
    plan(BASE, workload=BASE["workload"] | more, search=search)
    assert routers[0] == search["router"][first]


@pytest.mark.parametrize(("attainment", "status"), [(0.9, "ruled-out"), (0.75, "stopped-early")])
def test_only_a_clear_miss_rules_out_fewer_replicas(tmp_path, attainment, status):
    """Three requests in ten are too long for the SLO on any number of replicas. The estimate starts at eight."""
    rows = [f"{at / 4},8,{1 + 9 * (at % 10 < 3)}" for at in range(80)]
    (tmp_path / "log.csv").write_text("\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *rows]))
    slo = {"ttft_ms": 10**6, "e2e_ms": 999, "attainment": attainment}
    found = plan(QUEUE, workload={"trace": str(tmp_path / "log.csv")}, slo=slo, search={"replicas": [1, 8]})
    assert found["candidates"][1]["summary"]["slo_attainment"] == 0.7
    assert found["candidates"][0]["status"] == status
