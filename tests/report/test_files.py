import json
import os
import re
from array import array
from itertools import pairwise

import pytest
from librt.vecs import vec
from mypy_extensions import i64

import dryserve
from dryserve.cli.main import main
from dryserve.metrics.meter import Timeline
from dryserve.metrics.results import WIDTH
from dryserve.report import perfetto
from dryserve.report.files import write_result
from dryserve.report.page import render
from dryserve.report.run_page import run_page

RUN = ["run", "--gpu", "h100-sxm", "--set", "workload={requests: 9, rate: 50, input_tokens: 99, output_tokens: 20}"]
LAUNCH = ["--", "vllm", "serve", "Qwen/Qwen3-8B"]


def sections(result):
    return {section.title.split(":")[0]: section for section in run_page(result).sections}


def test_a_million_requests_stay_under_ten_megabytes(simulate):
    result = simulate({"workload.requests": 1000, "workload.rate": 100}, replicas=4)
    result.results.table = vec[i64](array("q", result.results.table) * 1000)
    result.results.size = len(result.results.table) // WIDTH
    assert result.results.size == 1_000_000
    assert len("".join(render(run_page(result))).encode()) < 7e6


@pytest.mark.parametrize(
    ("overrides", "absent"),
    [
        ({"serve.max-model-len": 64}, "Latency"),
        ({"workload.requests": 1, "workload.output_tokens": 1}, "Classes"),
        ({"prefill.replicas": 1, "workload.input_tokens": 8}, "Cold and warm requests"),
    ],
)
def test_a_section_with_nothing_to_show_is_left_out(simulate, tmp_path, overrides, absent):
    result = simulate(overrides)
    assert absent not in sections(result)
    write_result(result, str(tmp_path), str(tmp_path / "trace.json"))
    for figure in re.findall('<script type="application/json">(.*?)</script>', (tmp_path / "report.html").read_text()):
        assert "NaN" not in figure


def test_a_run_without_meters_has_the_charts_of_its_requests(simulate):
    result = simulate()
    result.results.timeline = Timeline()  # as under the real schedulers
    found = sections(result)
    assert "CPU and GPU" not in found
    assert found["Replicas"].table.rows[0][1::3] == ["50", "-", "-"]
    assert dryserve.series_frame(result)["busy"].is_null().all()


def test_cold_and_warm_requests_are_those_of_the_csv(simulate):
    result = simulate(workload={"agents": {"preset": "chat", "duration_s": 20}, "rate": 1})
    warm = [row["ttft_ms"] for row in result.requests() if row["cached_tokens"] >= row["input_tokens"] / 2]
    cold, found = sections(result)["Cold and warm requests"].table.rows
    assert (int(cold[1]), int(found[1])) == (result.summary["completed"] - len(warm), len(warm))
    assert float(found[-1]) == pytest.approx(sum(warm) / len(warm), rel=0.01)


def test_no_file_is_replaced_unless_all_can_be(simulate, tmp_path):
    (tmp_path / "requests.csv").write_text("earlier")
    (tmp_path / "report.html").mkdir()
    with pytest.raises(dryserve.InputError, match=r"report\.html: cannot write"):
        write_result(simulate(), str(tmp_path))
    assert (tmp_path / "requests.csv").read_text() == "earlier"
    assert sorted(os.listdir(tmp_path)) == ["report.html", "requests.csv"]


@pytest.mark.parametrize(
    ("slo", "keys", "verdict"),
    [
        ({"ttft_ms": 1}, {}, "No candidate meets the SLO. Closest: replicas=4."),
        ({"ttft_ms": 400}, {"serve": "vllm serve Qwen/Qwen3-32B", "gpu": "l4"}, "No candidate can run.<"),
        (None, {}, "as there is no SLO"),
    ],
)
def test_a_search_that_meets_no_slo_says_so(search, tmp_path, slo, keys, verdict):
    search(slo, **keys)
    assert verdict in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("flags", [[], ["-pp", "2"]])
def test_the_perfetto_trace_has_every_token_and_slices_that_nest(tmp_path, flags):
    assert main([*RUN, "--perfetto", str(tmp_path / "trace.json"), *LAUNCH, *flags]) == 0
    slices = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    steps = [event["args"] for event in slices if event["name"] in ("prefill", "mixed", "decode")]
    assert sum(step["prefill_tokens"] for step in steps) == 9 * 99
    assert sum(step["steps"] * step["decodes"] for step in steps) == 9 * 19
    assert {f"request {number}" for number in range(9)} <= {event["name"] for event in slices}
    outer = sorted((one["tid"], one["ts"], one["dur"]) for one in slices if one["name"] != "to first token")
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairwise(outer))
    assert all(type(one["ts"]) is type(one["dur"]) is int for one in slices)


def test_the_perfetto_trace_keeps_the_first_requests(simulate, monkeypatch):
    monkeypatch.setattr(perfetto, "MOST_REQUESTS", 3)
    assert re.findall(r"request (\d+)", perfetto.perfetto_trace(simulate().results)) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("name", "message"), [("absent/trace.json", "does not exist"), ("summary.json", "another option writes")]
)
def test_a_bad_place_for_the_trace_is_refused(tmp_path, capsys, name, message):
    assert main([*RUN, "--out", str(tmp_path), "--perfetto", str(tmp_path / name), *LAUNCH]) == 2
    assert message in capsys.readouterr().err


def test_the_page_shows_features_and_the_steps_of_both_pools(simulate):
    result = simulate({"workload.schemas": 1}, replicas=4, prefill={"replicas": 4})
    sections = {section.title: section for section in run_page(result).sections}
    lanes = sections["CPU and GPU"].charts[0].figure["layout"]["yaxis"]["categoryarray"]
    assert {"replica 0 GPU", "prefill 0 GPU"} <= set(lanes) and len(lanes) == 8
    assert any(text.startswith("Grammars") for text in sections["Setup and notes"].paragraphs)
