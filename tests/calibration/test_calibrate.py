import json
import signal
from pathlib import Path
from statistics import median

import pytest

from dryserve import simulate
from dryserve.cli.main import main
from dryserve.cost.scales import Scales
from dryserve.deployment.deploy import deploy
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

METRICS = ("mean_ttft_ms", "mean_tpot_ms", "output_throughput")
TRUTH = Scales(memory=1.15, compute=1.25, decode_attention=1.3, kernel=1.2, intake=1.5)


def scenario(concurrency):
    lengths = {"input_tokens": {"min": 800, "max": 1000}, "output_tokens": {"min": 80, "max": 100}}
    workload = {"requests": 10 * concurrency, "concurrency": concurrency, **lengths}
    return {"gpu": "h100-sxm", "serve": "vllm serve Qwen/Qwen3-8B --api-key hunter2", "workload": workload}


def case(concurrency, scales=TRUTH):
    loaded = load_scenario(scenario(concurrency))
    summary = run(loaded, deployment=deploy(loaded, scales)).summary
    return {"scenario": scenario(concurrency), "measured": {key: summary[key] for key in METRICS}}


def calibrated(file, *words):
    assert main(["calibrate", file, "--out", "profile.json", *words]) == 0
    return json.loads(Path("profile.json").read_text())


def test_two_runs_predict_the_other_loads(write, capsys):
    profile = calibrated(write("runs.jsonl", case(4), case(32)))
    others = [case(concurrency) for concurrency in (2, 8, 12, 16, 24)]

    def errors(key, **keys):
        return [abs(simulate(other["scenario"] | keys).summary[key] / other["measured"][key] - 1) for other in others]

    assert min(errors("mean_tpot_ms")) > 0.1 and max(errors("mean_tpot_ms", profile="profile.json")) < 0.025
    # A single TTFT jumps by several percent with the steps into which prompts happen to fall.
    assert median(errors("mean_ttft_ms")) > 0.12 and median(errors("mean_ttft_ms", profile="profile.json")) < 0.06
    assert profile["factors"]["collectives"] == 1  # one GPU says nothing of them
    assert "hunter2" not in json.dumps(profile)
    output = capsys.readouterr().out
    assert "Median error before" in output and "Median error after" in output


def test_the_profile_records_what_a_run_with_it_gives(write):
    profile = calibrated(write("runs.jsonl", case(4)))
    summary = simulate(scenario(4) | {"profile": "profile.json"}).summary
    assert profile["runs"][0]["after"] == pytest.approx({key: summary[key] for key in METRICS}, rel=1e-4)


def test_runs_that_already_match_move_nothing(write):
    assert set(calibrated(write("runs.jsonl", case(4, Scales())))["factors"].values()) == {1}


def test_a_scenario_may_name_the_profile_that_is_being_made(write):
    write("scenario.json", {"profile": "profile.json"})
    first = calibrated(write("runs.jsonl", case(4)), "--scenario", "scenario.json")
    assert calibrated("runs.jsonl", "--scenario", "scenario.json") == first


def test_a_stalled_run_is_named_and_does_not_bend_tpot(write, capsys):
    stalled = case(8)
    stalled["measured"]["mean_ttft_ms"] *= 30
    calibrated(write("runs.jsonl", case(4), stalled, case(16)))
    assert "runs.jsonl:2: mean_ttft_ms is still" in capsys.readouterr().out
    fitted = simulate(scenario(12) | {"profile": "profile.json"}).summary
    assert fitted["mean_tpot_ms"] == pytest.approx(case(12)["measured"]["mean_tpot_ms"], rel=0.04)


def test_runs_on_two_gpus_are_refused(write, refusal):
    other = case(2)
    other["scenario"]["gpu"] = "b200"
    assert "a profile for each GPU" in refusal("calibrate", write("runs.jsonl", case(2), other), "--out", "p.json")
    assert not Path("p.json").exists()


def test_out_never_replaces_another_kind_of_file(write, refusal):
    before = Path(write("runs.jsonl", case(2))).read_bytes()
    assert "is not a profile" in refusal("calibrate", "runs.jsonl", "--out", "runs.jsonl")
    assert Path("runs.jsonl").read_bytes() == before


def test_a_folder_is_refused_as_out_before_the_fit(write, refusal, monkeypatch):
    monkeypatch.setattr("dryserve.calibration.fit.calibrate", lambda *_: pytest.fail("The fit began."))
    assert "it is a folder" in refusal("calibrate", write("runs.jsonl", case(2)), "--out", "new/")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_earlier_profile_and_leaves_no_trace(write, tmp_path, monkeypatch, number):
    earlier = calibrated(write("runs.jsonl", case(4, Scales())))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("dryserve.calibration.fit.predict", lambda *_: signal.raise_signal(number))
    assert main(["calibrate", "runs.jsonl", "--out", "profile.json"]) == 128 + number
    assert sorted(path.name for path in tmp_path.iterdir()) == ["profile.json", "runs.jsonl"]
    assert json.loads(Path("profile.json").read_text()) == earlier


def test_step_time_cannot_be_calibrated(write, refusal):
    words = "calibrate", write("runs.jsonl", case(2)), "--out", "p.json", "--set", "step_time.base_us=5"
    assert "Remove step_time" in refusal(*words)


def test_compare_gives_the_signed_error(write, capsys):
    measured = case(4, Scales())
    measured["measured"]["mean_tpot_ms"] /= 1.25
    assert main(["compare", write("runs.jsonl", measured), "--json"]) == 0
    (only,) = json.loads(capsys.readouterr().out)["runs"]
    assert only["error"] == pytest.approx({"mean_ttft_ms": 0, "mean_tpot_ms": 0.25, "output_throughput": 0})
    assert main(["compare", "runs.jsonl"]) == 0
    assert "+25.0%" in capsys.readouterr().out


def test_two_published_runs_are_matched(shared, write):
    cases = [json.loads(line) for line in (shared / "accuracy/cases.jsonl").read_text().splitlines()[1:5:3]]
    Path("models").symlink_to(shared / "accuracy/models")
    for fitted in calibrated(write("runs.jsonl", *cases))["runs"]:
        assert fitted["after"]["mean_tpot_ms"] == pytest.approx(fitted["measured"]["mean_tpot_ms"], rel=0.03)
