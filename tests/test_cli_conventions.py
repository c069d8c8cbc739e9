"""What holds for every command."""

import builtins
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dryserve.cli.main import COMMANDS, main

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
FLOWS = str(EXAMPLES / "network/incast.cm")
SCENARIO = {
    "gpu": "h100-sxm",
    "serve": "vllm serve Qwen/Qwen3-8B",
    "workload": {"requests": 4, "input_tokens": 100, "output_tokens": 5, "rate": 50},
    "slo": {"ttft_ms": 500},
    "search": {"replicas": [1]},
}
DRYSERVE = [sys.executable, "-m", "dryserve"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("s.yaml").write_text(json.dumps(SCENARIO))


def test_help_imports_no_simulator():
    code = """
import contextlib, sys
from dryserve.cli.main import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
print(*sys.modules, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert all(f"usage: dryserve {name}" in done.stdout for name in COMMANDS)
    assert not set(done.stderr.split()) & {"dryserve.simulation", "dryserve.scenario.load", "numpy", "rich", "yaml"}


@pytest.mark.parametrize("words", [["net", FLOWS], ["train", "job"], ["trace", "t"], ["schema"], ["engines"]])
def test_a_launch_command_is_never_ignored(words, capsys):
    assert main([*words, "--", "vllm", "serve", "m", "--api-key", "hunter2"]) == 2
    message = capsys.readouterr().err
    assert "takes no launch command" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "words",
    [["run", "s.yaml"], ["trace", "s.yaml"], ["net", FLOWS, "--set", "hosts_per_leaf=8", "--set", "uplink-gbps=10"]],
)
def test_seed_is_short_for_set(words, capsys):
    def printed(*more):
        assert main([*words, "--json", *more]) == 0
        return capsys.readouterr().out

    assert printed("--seed", "7") == printed("--set", "seed=7") != printed()


def test_set_changes_a_fabric_under_either_name(capsys):
    Path("fabric.yaml").write_text("network: {link_gbps: 400}")
    times = []
    for setting in ("link_gbps=400", "link_gbps=100", "network.link_gbps=100"):
        assert main(["net", FLOWS, "--fabric", "fabric.yaml", "--json", "--set", setting]) == 0
        times.append(json.loads(capsys.readouterr().out)["max_fct_us"])
    assert times[1] == times[2] == pytest.approx(4 * times[0], rel=0.02)


def test_a_search_runs_the_real_engine_in_the_named_environment():
    words = ["sweep", "s.yaml", "--set", "scheduler=real", "--environment", "nowhere", "--jobs", "1"]
    done = subprocess.run([*DRYSERVE, *words], capture_output=True, text=True)
    assert "nowhere is neither a Python environment" in " ".join((done.stdout + done.stderr).split())


def test_names_in_any_script_print_under_an_ascii_locale():
    text = json.dumps(SCENARIO | {"gpu": {"base": "h100", "name": "größe"}}, ensure_ascii=False)
    Path("s.yaml").write_text(text, encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    as_text, as_json = (
        subprocess.run([*DRYSERVE, "run", "s.yaml", *more], capture_output=True, env=ascii_only, check=True).stdout
        for more in ([], ["--json"])
    )
    assert rb"gr\xf6\xdfe" in as_text
    assert json.loads(as_json)["gpu"] == "größe"


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"], ["schema"]])
def test_a_closed_pipe_ends_quietly(words):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*DRYSERVE, *words], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""
    assert done.returncode in (0, 141)  # argparse passes over a failed write of its help


def written():
    return {str(path): path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.fixture
def ctrl_c():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize(
    "words",
    [
        ["run", "s.yaml", "--out", "out", "--perfetto", "out/steps.json"],
        ["sweep", "s.yaml", "--jobs", "1", "--out", "out"],
        ["plan", "s.yaml", "--jobs", "1", "--out", "out"],
        ["graph", "s.yaml", "--decode", "2", "--out", "out/step.json"],
        ["calibrate", "runs.jsonl", "--out", "out/profile.json"],
        ["trace", "1.prom", "2.prom", "--seconds", "60", "--out", "out/workload.yaml"],
    ],
    ids=lambda words: words[0],
)
def test_ctrl_c_while_writing_keeps_the_earlier_result(words, ctrl_c, monkeypatch):
    keys = {key: SCENARIO[key] for key in ("gpu", "serve", "workload")}
    Path("runs.jsonl").write_text(json.dumps({"scenario": keys, "measured": {"mean_tpot_ms": 8}}))
    for at in (1, 2):
        totals = {"num_requests": 100 * at, "prompt_tokens": 9000 * at, "generation_tokens": 900 * at}
        Path(f"{at}.prom").write_text("".join(f"sglang:{name}_total {total}\n" for name, total in totals.items()))
    os.mkdir("out")
    assert main(words) == 0
    earlier, opened, real_open = written(), [], open

    def open_then_interrupt(path, mode="r", **keys):
        file = real_open(path, mode, **keys)
        if "w" in mode and str(path).startswith("out"):
            opened.append(path)
            if len(opened) == len(earlier):
                file.close()
                ctrl_c()
        return file

    monkeypatch.setattr(builtins, "open", open_then_interrupt)
    assert main([*words, *(["--seconds", "30"] if words[0] == "trace" else ["--set", "serve.tp=2"])]) == 130
    assert written() == earlier != {}


def test_ctrl_c_between_two_files_leaves_no_old_one_beside_a_new_one(ctrl_c, monkeypatch):
    assert main(["run", "s.yaml", "--out", "out"]) == 0
    earlier, replace = written(), os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), ctrl_c()))
    assert main(["run", "s.yaml", "--out", "out", "--seed", "1"]) == 130
    assert written().keys() == earlier.keys()
    assert all(text != earlier[name] for name, text in written().items())


@pytest.mark.parametrize("outputs", [["--out", "."], ["--perfetto", "s.yaml"]])
def test_results_never_replace_what_a_run_reads(outputs, capsys):
    Path("requests.csv").write_text("arrival_s,input_tokens,output_tokens\n0,100,5\n")
    before = {path: path.read_text() for path in Path().iterdir()}
    assert main(["run", "s.yaml", "--set", "workload={trace: requests.csv}", *outputs]) == 2
    assert "as the command reads it" in capsys.readouterr().err
    assert {path: path.read_text() for path in Path().iterdir()} == before


def test_help_before_a_command_gives_its_options(capsys):
    with pytest.raises(SystemExit):
        main(["help", "run"])
    assert "--perfetto" in capsys.readouterr().out


def test_a_run_of_vllm_imports_neither_sglangs_rules_nor_archivers():
    code = "import sys; from dryserve.cli.main import main; main(['run', 's.yaml']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "dryserve.deployment.vllm" in loaded
    assert not set(loaded) & {"dryserve.deployment.sglang", "shutil"}
