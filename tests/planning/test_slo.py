"""Why a candidate misses its SLO, how safely it meets it, and the peak at which to check it."""

import pytest

import dryserve
from dryserve.planning.estimate import estimate
from dryserve.report.estimate import format_estimate
from dryserve.report.search import format_capacity
from dryserve.scenario.load import load_scenario

# One request at a time, 100 ms each.
SERIAL = {"gpu": "h100", "serve": "vllm serve Qwen/Qwen3-8B --max-num-seqs 1", "step_time": {"base_us": 100_000}}


def only_candidate(scenario):
    return dryserve.sweep(scenario | {"search": {"replicas": [1]}}, jobs=1)["candidates"][0]


def log(tmp_path, rows):
    path = tmp_path / "log.csv"
    path.write_text("\n".join(["time,in,out,team", *(",".join(map(str, row)) for row in rows)]))
    return {"trace": str(path), "time_unit": "s", "columns": {"arrival": "time", "input": "in", "output": "out"}}


def day():
    """A request every 100 s for 30 hours, and in the tenth 360 more."""
    quiet = [(100 * at, 10, 2, "a") for at in range(1080)]
    return quiet + [(36_001 + 10 * at, 10, 2, "a") for at in range(360)]


def test_the_reason_names_the_class_that_misses(tmp_path):
    """One of `calm` in 20 waits, which its SLO allows; every one of `strict` is late."""
    rows = [(at, 1, 1, "calm") for at in (0, *range(19))] + [(at + 0.5, 1, 1, "strict") for at in range(20)]
    workload = log(tmp_path, rows)
    workload["columns"]["class"] = "team"
    workload["classes"] = {"strict": {"slo": {"ttft_ms": 50}}}
    reason = only_candidate(SERIAL | {"workload": workload, "slo": {"ttft_ms": 150}})["reason"]
    assert reason == "Only 0.0% of the requests of class strict meet the SLO: median TTFT is 100 ms against 50."


def test_a_narrow_miss_is_not_rounded_up_to_the_target(tmp_path):
    rows = [(at, 1, 1 + (at % 10 == 0), "a") for at in range(2001)]
    reason = only_candidate(SERIAL | {"workload": log(tmp_path, rows), "slo": {"e2e_ms": 150}})["reason"]
    assert reason.startswith("Only 89.9% of the requests meet")


def test_the_benchmark_the_estimate_and_the_capacity_give_the_busiest_hours_rate(tmp_path):
    scenario = SERIAL | {"workload": log(tmp_path, day()), "slo": {"ttft_ms": 150}}
    found = only_candidate(scenario)
    assert "--request-rate 0.11 " in found["benchmark"] and "busiest hour" in found["benchmark_note"]
    assert "Busiest hour  0.11 requests/s, " in format_estimate(estimate(load_scenario(scenario)))
    capacity = dryserve.capacity(scenario | {"slo": {"ttft_ms": 50}, "workload": log(tmp_path, day()[:50])})
    assert capacity["first_miss"]["peak_hour_rate"] == pytest.approx(1 / 3600)
    assert "in the busiest hour" in format_capacity(capacity)


def test_the_worst_hour_decides_the_risk_and_is_told_from_the_whole_run(tmp_path):
    """The long prompts are a twentieth of all, but most of one hour's."""
    rows = [(50 * at, 10, 2, "a") for at in range(3000)] + [(36_001 + 20 * at, 8000, 2, "a") for at in range(150)]
    scenario = {"gpu": "h100", "serve": "vllm serve Qwen/Qwen3-8B", "workload": log(tmp_path, rows)}
    slowest = dryserve.simulate(scenario).summary["p99_ttft_ms"]
    safe, tight, missed = (only_candidate(scenario | {"slo": {"ttft_ms": by * slowest}}) for by in (5, 1.05, 0.9))
    assert [(one["meets_slo"], one["at_risk"]) for one in (safe, tight)] == [(True, False), (True, True)]
    assert "in the worst hour meet the SLO. Over the whole run, p99 TTFT is" in missed["reason"]
