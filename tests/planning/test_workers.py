import json
import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest
from errands import errand, read

from dryserve import InputError
from dryserve.cli.workers import open_workers
from dryserve.planning import journal, processes
from dryserve.planning.workers import Workers

TESTS = str(Path(__file__).parents[1])


@pytest.fixture
def eager(monkeypatch):
    """Every task of a map with several goes to a worker."""
    monkeypatch.setattr(processes, "_PATIENCE_S", 0)


def results(workers, tasks, function=errand):
    return [result for _, result in sorted(workers.map(function, tasks))]


def pids(log):
    return [int(pid) for pid in log.read_text().split()] if log.exists() else []


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_small_work_stays_in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "_PATIENCE_S", 60)
    with Workers(jobs=4) as workers:
        assert {result["pid"] for result in results(workers, [{"n": n} for n in range(1, 9)])} == {os.getpid()}


def test_workers_give_what_this_process_does_and_serve_many_maps(eager):
    tasks = [{"n": n} for n in (3, 7, 3, 11)]
    shares = []
    with Workers(jobs=1) as alone, Workers(jobs=2, progress=shares.append) as two:
        here, there, again = results(alone, tasks), results(two, tasks), results(two, tasks)
        assert results(two, []) == []
    used = {result.pop("pid") for result in there + again}
    assert {result.pop("pid") for result in here} == {os.getpid()}
    assert here == there == again
    assert here[1] == {"pair": [7, 1 / 7], "far": float("inf")}
    assert len(used) <= 2 and not any(map(is_running, used))
    assert shares == [1 / 3, 2 / 3, 1, 4 / 6, 5 / 6, 1]


def test_progress_counts_the_tasks_that_will_follow():
    shares = []
    with Workers(jobs=1, progress=shares.append) as workers:
        list(workers.map(abs, [1, 2], later=2))
        list(workers.map(abs, [3, 4]))
    assert shares == [1 / 4, 2 / 4, 3 / 4, 1]


def test_a_dead_workers_task_runs_again(eager, tmp_path):
    fatal = {"log": str(tmp_path / "log"), "parent": os.getpid(), "deaths": 2, "n": 4}
    with Workers(jobs=2) as workers:
        assert results(workers, [fatal, {}])[0]["pair"] == [4, 0.25]
        assert len(set(pids(tmp_path / "log"))) == 3
        with pytest.raises(InputError, match="3 workers in turn died"):
            results(workers, [fatal | {"deaths": 99}, {}])


def test_errors_come_back_from_workers(eager):
    with Workers(jobs=2) as workers:
        with pytest.raises(InputError, match=r"^no such trace$"):
            results(workers, [{"refuse": "no such trace"}, {"sleep": 600}])
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            results(workers, [{"n": 0}, {}])
    with pytest.raises(InputError, match="--jobs is 0"):
        Workers(jobs=0)


def test_the_journal_survives_a_torn_line_but_not_a_new_release(tmp_path, monkeypatch):
    path, ran = tmp_path / "journal.jsonl", []

    def double(n):
        ran.append(n)
        return 2 * n

    def search():
        with Workers(journal=path) as workers:
            assert results(workers, [1, 2, 3], double) == [2, 4, 6]

    search()
    path.write_bytes(path.read_bytes()[:-9])
    search()
    search()
    assert ran == [1, 2, 3, 3]
    monkeypatch.setattr(journal, "release", lambda: "99")
    search()
    assert ran[4:] == [1, 2, 3]
    monkeypatch.setattr(journal, "_installation", lambda: "other models")
    search()
    assert ran[7:] == [1, 2, 3]


def test_a_changed_file_is_read_again(tmp_path):
    trace = tmp_path / "my trace"
    for text in ("old", "newer"):
        trace.write_text(text)
        with Workers(journal=tmp_path / "journal.jsonl") as workers:
            assert results(workers, [str(trace)], read) == [text]


@pytest.mark.parametrize("text", ["{}", "vllm serve {}/model -tp 2", "sglang serve --model-path={}/model"])
def test_files_in_folders_and_commands_are_part_of_the_key(tmp_path, text):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("1")
    before = journal.stamps_of(text.format(tmp_path))
    os.utime(tmp_path / "model/config.json", (1, 1))
    assert journal.stamps_of(text.format(tmp_path)) != before


def test_a_value_that_looks_like_a_folder_is_not_walked(tmp_path, monkeypatch):
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path)
    before = journal.stamps_of(".")
    (tmp_path / "deep/file").touch()
    assert journal.stamps_of(".") == before


def test_the_command_lines_journal_lasts_until_the_search_has_finished(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda _: str(tmp_path))
    arguments, ran = Namespace(ray=None, jobs=1), []

    def note(n):
        ran.append(n)
        if len(ran) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), open_workers(arguments, "../any text") as workers:
        list(workers.map(note, range(4)))
    assert "resumes" in capsys.readouterr().err
    assert len(list(tmp_path.glob("searches/*.jsonl"))) == 1
    with open_workers(arguments, "../any text") as workers:
        assert len(list(workers.map(note, range(4)))) == 4
    assert ran == [0, 1, 2, 2, 3]
    assert not list(tmp_path.glob("searches/*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_unguarded_script_runs_once_and_no_worker_outlives_it(tmp_path, stop):
    log, script = tmp_path / "log", tmp_path / "script.py"
    script.write_text(f"""
import signal, sys
sys.path.append({TESTS!r})
from errands import errand
from dryserve.planning.workers import Workers
signal.signal(signal.SIGINT, signal.default_int_handler)
print("started", flush=True)
with Workers(jobs=3) as workers:
    list(workers.map(errand, [{{"log": {str(log)!r}, "sleep": 100 + n}} for n in range(9)]))
""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as search:
        try:
            wait_for(lambda: len(pids(log)) == 3)
        finally:
            search.send_signal(stop)
        assert search.communicate(timeout=60)[0].count(b"started") == 1
    assert len(pids(log)) == 3
    wait_for(lambda: not any(map(is_running, pids(log))))


def test_a_search_that_is_killed_keeps_its_finished_points_and_leaves_no_worker(tmp_path):
    workload = {"rate": 5, "input_tokens": 8, "output_tokens": 8}
    search = {"workload.requests": [1, 10**7, 10**7 + 1]}
    path = tmp_path / "scenario.yaml"
    path.write_text(
        json.dumps({"gpu": "h100", "serve": "vllm serve Qwen/Qwen3-8B", "workload": workload, "search": search})
    )
    command = [sys.executable, "-m", "dryserve", "sweep", path, "--jobs=2"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}

    def kept():
        return [line for file in tmp_path.rglob("*.jsonl") for line in file.read_text().splitlines()]

    def children():
        return subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True).stdout.split()

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            wait_for(lambda: kept() and children())
            workers = children()
        finally:
            process.terminate()
        assert "resumes" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert len(kept()) == 1 and not any(map(is_running, workers))


def test_ray_is_named_where_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"dryserve\[ray\]"):
        Workers(ray_address="auto")
