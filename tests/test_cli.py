import csv
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dryserve
from dryserve.cli.main import main

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
LAUNCH = ["--", "vllm", "serve", "Qwen/Qwen3-8B"]


def synthetic(requests):
    keys = [f"requests={requests}", "input_tokens=100", "output_tokens=5", "rate=10"]
    return ["run", "--gpu", "h100-sxm", *(word for key in keys for word in ("--set", f"workload.{key}"))]


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_prints_what_python_returns(example, capsys):
    shorter = {"workload.agents.duration_s": 1800} if "week" in example.stem else {}
    expected = dryserve.simulate(example, shorter).summary
    capsys.readouterr()  # the first run of a network model says that it compiles it
    assert main(["run", str(example), "--json", *(f"--set={key}={value}" for key, value in shorter.items())]) == 0
    output = capsys.readouterr()
    summary = json.loads(output.out)
    assert summary == expected
    assert summary["completed"] > 0 == summary["rejected"]
    assert output.err == ""


def test_the_terminal_summary_names_what_is_not_modelled_and_no_key(capsys):
    trace = str(EXAMPLES / "traces/chat.jsonl")
    flags = ["-tp", "2", "--cpu-offload-gb=1", "--api-key", "hunter2"]
    assert main(["run", "--gpu", "h100-sxm", "--trace", trace, *LAUNCH, *flags]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("1 x 2 h100-sxm", "bf16", "16.4 GB", "TTFT", "Not modelled  --cpu-offload-gb"))
    assert "hunter2" not in text


def test_out_writes_a_row_a_request_to_the_nanosecond(tmp_path, capsys):
    assert main([*synthetic(3), "--set", "step_time.base_us=1000.001", "--json", "--out", str(tmp_path), *LAUNCH]) == 0
    assert sorted(os.listdir(tmp_path)) == ["report.html", "requests.csv", "summary.json"]
    assert (tmp_path / "summary.json").read_text() == capsys.readouterr().out
    rows = list(csv.reader((tmp_path / "requests.csv").read_text().splitlines()))
    assert ",".join(rows[0]).startswith("request,status,replica,arrival_s,input_tokens,output_tokens,cached_tokens,")
    assert ",".join(rows[1]) == "0,completed,0,0.000000000,100,5,0,0,0.000000,1.000001,5.000005"
    assert len(rows) == 4


def test_a_run_in_which_nothing_completes_says_why(tmp_path, capsys):
    assert main([*synthetic(2), "--out", str(tmp_path), *LAUNCH, "--max-model-len", "64"]) == 0
    assert "2 longer than the context length" in capsys.readouterr().out
    assert (tmp_path / "requests.csv").read_text().splitlines()[1] == "0,too-long,0,0.000000000,100,0,0,0,,,0.000000"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rnu"], "Did you mean run?"),
        (["run"], "Give a scenario file"),
        (["run", "missing.yaml"], "missing.yaml"),
        (["run", "--gpu", "h100-sxm", *LAUNCH], "no workload"),
        (["run", "vllm", "serve", "m", "--api-key", "hunter2"], "goes after `--`"),
        ([*synthetic(1), "--set", "replica=2", *LAUNCH], "replicas"),
        ([*synthetic(1), "--out", __file__, *LAUNCH], "cannot make this folder"),
    ],
)
def test_bad_input_gets_one_message(words, message, capsys):
    assert main(words) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert message in output.err
    assert output.err.count("\n") == 1
    assert "hunter2" not in output.err


@pytest.mark.parametrize("example", ["benchmark", "chat"])
def test_a_usual_run_imports_no_heavy_library(example):
    code = "import sys; from dryserve.cli.main import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, "run", EXAMPLES / f"{example}.yaml"], capture_output=True)
    modules = set(done.stderr.decode().split())
    assert "dryserve.simulation" in modules
    assert not modules & {"numpy", "polars", "scipy", "numba", "huggingface_hub", "rich", "torch", "jinja2"}


def test_a_long_run_shows_progress_and_ctrl_c_keeps_the_earlier_result(tmp_path):
    (tmp_path / "summary.json").write_text("earlier")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "dryserve", *synthetic(3_000_000), "--out", tmp_path, *LAUNCH]
    with subprocess.Popen(
        command,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as process:
        os.close(theirs)
        shown = b""
        while b"Simulating" not in shown:
            shown += os.read(ours, 4096)
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    os.close(ours)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"summary.json": "earlier"}
