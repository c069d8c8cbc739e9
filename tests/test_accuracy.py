import json
import runpy
from pathlib import Path
from statistics import median

import pytest

import dryserve

ROOT = Path(__file__).resolve().parents[1]


def test_median_errors_on_published_measurements(shared, monkeypatch):
    """Every third of the cases with few requests, to be quick. These were fitted; docs/accuracy.md leaves some out."""
    monkeypatch.chdir(shared / "accuracy")
    cases = [json.loads(line) for line in Path("cases.jsonl").read_text().splitlines()]
    cases = [case for case in cases if case["scenario"]["workload"]["requests"] <= 640][::3]
    summaries = [dryserve.simulate(case["scenario"]).summary for case in cases]
    for metric, limit in (("mean_tpot_ms", 0.04), ("mean_ttft_ms", 0.14)):
        pairs = [(summary, case["measured"]) for summary, case in zip(summaries, cases, strict=True)]
        assert median(abs(ours[metric] / real[metric] - 1) for ours, real in pairs if metric in real) <= limit


@pytest.mark.parametrize("name", ["rtxpro6000_llama-3.1-8b", "rtxpro6000_qwen3-30b-a3b-instruct-2507"])
def test_a_recorded_run_replays_within_a_tenth(shared, name):
    script = runpy.run_path(str(ROOT / "scripts/replay_runs.py"))
    folder = shared / "accuracy/runs" / name
    summary, measured = script["replay"](folder), script["measured"](folder)
    assert {metric: summary[metric] for metric in measured} == pytest.approx(measured, rel=0.1)


def test_no_constant_lies_far_from_its_prior():
    def leaves(table, path=()):
        for name, value in table.items():
            yield from leaves(value, (*path, name)) if isinstance(value, dict) else [((*path, name), value)]

    priors, fitted = (
        dict(leaves(json.loads((ROOT / name).read_text())))
        for name in ("scripts/fit_priors.json", "src/dryserve/cost/constants.json")
    )
    assert fitted.keys() == priors.keys()
    far = [path for path, prior in priors.items() if fitted[path] != prior and not 0.2 < fitted[path] / prior < 5]
    assert far == []
