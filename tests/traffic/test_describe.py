import json

import pytest

import dryserve
from dryserve.cli.main import main
from dryserve.report.traffic import format_description
from dryserve.traffic.describe import describe
from dryserve.workload.open import open_traffic
from dryserve.workload.request import Program, Request, Run, Traffic, TrafficClass, Workload
from dryserve.workload.spec import WorkloadSpec

SECOND = 10**9
interpreted = pytest.mark.skipif(hasattr(Workload, "__mypyc_attrs__"), reason="subclasses a compiled class")


class Listed(Workload):
    def __init__(self, requests, concurrency=0):
        super().__init__(concurrency, False, True)
        self.requests = requests

    def take(self):
        taken, self.requests = self.requests, []
        return taken


def diamond(start_s):
    """One call forks into two, 1 s and 5 s later, and a fourth joins them 2 s after that."""
    text, program = Run(), Program(4)
    calls = [Request(0, start_s * SECOND, one, 100, 10, 10) for one in (text, Run(), Run(), Run(text, 50))]
    for call, delay_s in zip(calls, (0, 1, 5, 2), strict=True):
        call.program, call.delay_ns = program, delay_s * SECOND
    for earlier, later in ((0, 1), (0, 2), (1, 3), (2, 3)):
        calls[earlier].then(calls[later])
    return calls[0]


def trace(capsys, *words):
    assert main(["trace", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@interpreted
def test_programs_and_classes():
    single = Request(0, 3 * SECOND, Run(), 200, 1, 1)
    single.group = 1
    classes = [TrafficClass("agents"), TrafficClass("chat\x1b"), TrafficClass("idle")]
    found = describe(Traffic([Listed([diamond(0), diamond(2)]), Listed([single])], classes))
    assert found["rate"]["requests_per_interval"] == [1, 1, 1, 2, 0, 1, 0, 2, 0, 1]
    programs = found["programs"]
    assert (programs["count"], programs["forks"], programs["calls"]["mean"]) == (2, 2, 4)
    assert (programs["wait_s"]["median"], programs["duration_s"]["max"]) == (2, 7)
    assert [one["requests"] for one in found["classes"].values()] == [8, 1, 0]
    assert found["cache"]["unlimited_hit_rate"] == 0.1
    text = format_description(found)
    assert "took no time" in text
    assert "\x1b" not in text


@interpreted
def test_a_closed_loop_has_no_times():
    found = describe(Traffic([Listed([diamond(0), diamond(0), diamond(0)], concurrency=2)], []))
    assert (found["requests"], found["span_s"], found["rate"]) == (12, None, None)


@pytest.mark.parametrize("shape", [0.5, 1, 4])
def test_burstiness_is_the_workload_key(shape):
    spec = WorkloadSpec(requests=5000, input_tokens=1, output_tokens=1, rate=10, burstiness=shape)
    rate = describe(open_traffic(spec, 0))["rate"]
    assert rate["burstiness"] == pytest.approx(shape, rel=0.1)
    assert rate["mean_per_s"] == pytest.approx(10, rel=0.01)


def test_own_log(tmp_path, capsys):
    log = tmp_path / "log.csv"
    log.write_text("at_s,a,b\n0,10,1\n100,20,2\n130,30,3\n159,40,4\n4000,50,5\n")
    settings = ["--set=columns.arrival=at_s", "--set=workload.columns.input=a", "--set=columns.output=b"]
    found = trace(capsys, log, *settings)
    assert found["rate"]["peak_minute"] == {"start_s": 100, "requests": 3, "per_s": 0.05}
    assert found["rate"]["peak_hour"]["requests"] == 4
    assert found["input_tokens"] == {"mean": 30, "min": 10, "median": 30, "p90": 50, "p99": 50, "max": 50}
    assert main(["trace", str(log), *settings]) == 0
    assert "says nothing of prefixes" in capsys.readouterr().out


def test_a_trace_with_no_times_needs_no_rate(tmp_path, capsys):
    (tmp_path / "lengths.csv").write_text("num_prefill_tokens,num_decode_tokens\n5,6\n7,8\n")
    found = trace(capsys, tmp_path)
    assert (found["requests"], found["span_s"]) == (2, None)


def test_a_scenario_needs_no_deployment(tmp_path, capsys):
    path = tmp_path / "scenario"
    path.write_text("workload: {requests: 9, input_tokens: 100, output_tokens: 1, shared_prefix: {tokens: 40}}")
    found = trace(capsys, path, "--set", "requests=4")
    assert (found["span_s"], found["cache"]["unlimited_hit_rate"]) == (0, 0.3)


@pytest.mark.parametrize("loop", [{}, {"concurrency": 2}])
def test_agents_are_described_as_they_run(tmp_path, capsys, loop):
    workload = {"agents": {"preset": "coding-agent", "programs": 6, "subagent_share": 0.1}} | loop
    path = tmp_path / "scenario.yaml"
    path.write_text(
        json.dumps({"gpu": "h100-sxm", "serve": "vllm serve meta-llama/Llama-3.1-8B-Instruct", "workload": workload})
    )
    found, summary = trace(capsys, path), dryserve.simulate(path, {"kv_tokens": 10**7}).summary
    assert (found["requests"], found["programs"]["count"]) == (summary["completed"], summary["completed_tasks"])
    assert found["programs"]["forks"]
    assert found["cache"]["unlimited_hit_rate"] == pytest.approx(summary["cache_hit_rate"], abs=0.005)
