"""`scheduler: real` and `dryserve verify`, as users run them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dryserve import InputError
from dryserve.engines.real.launcher import Launcher
from dryserve.report.verdict import format_verdict
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run
from dryserve.verification import verify

COMMANDS = {"vllm": "vllm serve Qwen/Qwen3-30B-A3B", "sglang": "sglang serve --model-path Qwen/Qwen3-30B-A3B"}
engines = pytest.mark.parametrize("engine", COMMANDS)


def scenario(engine, flags="", requests=12):
    workload = {"requests": requests, "rate": 50, "input_tokens": {"min": 50, "max": 300}, "output_tokens": 20}
    return {"gpu": "h200-sxm", "serve": f"{COMMANDS[engine]} {flags}", "workload": workload}


def working_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [link.parent.name] if os.readlink(link).startswith(str(folder)) else []
        except OSError:
            continue
    return found


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "-tp 4 --enable-expert-parallel"),
        ("vllm", "-tp 2 -pp 2"),
        ("vllm", "-dp 2 --enable-expert-parallel"),
        ("sglang", "--tp-size 4 --ep-size 4"),
        ("sglang", "--tp-size 2 --pp-size 2"),
        ("sglang", "--tp-size 2 --dp-size 2 --enable-dp-attention"),
    ],
)
def test_parallel_commands_run_with_no_gpu_and_no_weights(engine, flags, launcher):
    verdict = verify(load_scenario(scenario(engine, flags)), launcher(engine))
    assert (verdict.requests, verdict.difference) == (12, None), format_verdict(verdict)


@engines
def test_real_runs_repeat_to_the_byte(engine, launcher):
    loaded = load_scenario(scenario(engine), {"scheduler": "real", "replicas": 2})
    first, second = (run(loaded, launcher=launcher(engine)) for _ in range(2))
    assert json.dumps([first.summary, first.requests()]) == json.dumps([second.summary, second.requests()])


def test_a_difference_is_shown_side_by_side(launcher, monkeypatch):
    monkeypatch.setattr("dryserve.deployment.real.SCHEDULING", {"vllm": ()})  # so the real one lacks the flag
    verdict = verify(load_scenario(scenario("vllm", "--max-num-batched-tokens 32")), launcher("vllm"))
    lines = format_verdict(verdict).splitlines()
    assert "first differ at step 0 of replica 0" in lines[0]
    assert lines[-1].split()[:7] == ["*", "request", "0", "32", "new", "of", "32"]


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="finds processes through /proc")
@pytest.mark.parametrize(
    ("engine", "end"), [("vllm", None), ("sglang", signal.SIGINT), ("vllm", signal.SIGTERM), ("vllm", signal.SIGKILL)]
)
def test_nothing_outlives_a_run(engine, end, engine_python, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "scenario.yaml").write_text(json.dumps(scenario(engine, requests=20_000 if end else 12)))
    shared_memory = set(os.listdir("/dev/shm"))
    command = ["verify", tmp_path / "scenario.yaml", "--json", "--environment", engine_python(engine)]
    with subprocess.Popen(
        [sys.executable, "-m", "dryserve", *command],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        if end:
            eventually(lambda: len(working_in(scratch)) >= 2)
            time.sleep(1)
            process.send_signal(end)
        else:
            assert json.load(process.stdout)["identical"]
    assert process.returncode == {None: 0, signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGKILL: -9}[end]
    assert end == signal.SIGKILL or not os.listdir(scratch)  # only then is it left to the engine's process
    eventually(lambda: not working_in(scratch) and not os.listdir(scratch))
    assert set(os.listdir("/dev/shm")) <= shared_memory


def test_replicas_that_join_count_towards_the_limit_on_processes():
    with pytest.raises(InputError, match="at most 64"):
        run(load_scenario(scenario("vllm"), {"scheduler": "real", "events": [{"at_s": 1, "join": 64}]}))


@pytest.mark.parametrize(("engine", "message"), [("vllm", "platform plugin"), ("sglang", "hooks do not fit")])
def test_a_plugin_that_did_not_apply_is_a_clear_error(engine, message, engine_python, monkeypatch):
    monkeypatch.setattr("dryserve.engines.real.launcher._ENTRY_POINTS", "")
    with Launcher(engine, engine_python(engine)) as started, pytest.raises(InputError, match=message):
        run(load_scenario(scenario(engine), {"scheduler": "real"}), launcher=started)


@pytest.mark.parametrize(
    ("engine", "overrides"),
    [
        ("vllm", {"engine_version": "0.10.2", "gpu": "b200"}),
        ("sglang", {"engine_version": "0.5.1", "serve.chunked-prefill-size": -1}),
        ("vllm", {"serve.model": "Qwen/Qwen3-Next-80B-A3B-Instruct", "serve.tensor-parallel-size": 2}),
        ("sglang", {"serve.model-path": "Qwen/Qwen3-Next-80B-A3B-Instruct", "serve.tp-size": 2}),
    ],
)
def test_both_follow_the_defaults_of_an_old_release_or_a_hybrid_model(engine, overrides, launcher):
    verdict = verify(load_scenario(scenario(engine), overrides), launcher(engine))
    assert verdict.difference is None, format_verdict(verdict)
