import json
import runpy
from pathlib import Path

import pytest

script = runpy.run_path(str(Path(__file__).resolve().parents[2] / "scripts/replay_runs.py"))


def test_cache_hits_equal_the_real_servers_counters(shared):
    folder = shared / "accuracy/runs/a6000_llama-3.1-8b_cache"
    counters = json.loads((folder / "setup.json").read_text())["measured"]
    summary = script["replay"](folder)
    assert summary["total_input_tokens"] == counters["prefix_cache_queries"] == 82_645
    assert script["cache_hits"](summary) == counters["prefix_cache_hits"] == 21_264


@pytest.mark.parametrize("name", ["rtxpro6000_llama-3.1-8b", "rtxpro6000_qwen3-30b-a3b-instruct-2507"])
def test_a_timed_run_replays_every_request(shared, name):
    summary = script["replay"](shared / "accuracy/runs" / name)
    assert (summary["completed"], summary["rejected"]) == (300, 0)


def test_the_measured_means_are_the_publishers(shared):
    measured = script["measured"](shared / "accuracy/runs/rtxpro6000_llama-3.1-8b")
    assert measured["mean_ttft_ms"] == pytest.approx(7097.2, abs=0.05)
    assert measured["mean_tpot_ms"] == pytest.approx(32.5, abs=0.05)
