"""Signals unwind a command, and results are written where and as the user expects."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dryserve.errors import InputError
from dryserve.files import write_files
from dryserve.runtime import Stopped, hot_section, stoppable

# Signals itself from inside the command, at the place that the first argument names.
PROGRAM = """
import os, signal, sys
from dryserve.cli.main import main
from dryserve import simulation
place, number, inherited, *words = sys.argv[1:]
signal.signal(int(number), getattr(signal, inherited))
owner, name = {"writing": (os, "chmod"), "simulating": (simulation, "deploy")}[place]
real = getattr(owner, name)
setattr(owner, name, lambda *given, **keys: (signal.raise_signal(int(number)), real(*given, **keys))[1])
sys.exit(main(words))
"""
WORKLOAD = "workload={requests: 4, input_tokens: 100, output_tokens: 5, rate: 50}"
RUN = ["run", "--gpu", "h100", "--set", WORKLOAD, "--out", ".", "--", "vllm", "serve", "Qwen/Qwen3-8B"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def signalled(place, number, inherited="SIG_DFL"):
    Path("summary.json").write_text("earlier")
    command = [sys.executable, "-c", PROGRAM, place, str(int(number)), inherited, *RUN]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("place", "number"), [("writing", signal.SIGTERM), ("writing", signal.SIGHUP), ("simulating", signal.SIGTERM)]
)
def test_a_signal_leaves_the_earlier_result_and_no_draft(place, number):
    done = signalled(place, number)
    assert (done.returncode, done.stderr) == (128 + number, "")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"summary.json": "earlier"}


def test_an_ignored_signal_stays_ignored():
    assert signalled("writing", signal.SIGHUP, "SIG_IGN").returncode == 0
    assert Path("summary.json").read_text() != "earlier"


def test_a_hot_section_stops_at_its_next_call_and_a_second_signal_lets_it_clean_up():
    reached = []

    def work():
        with stoppable(), hot_section():
            try:
                signal.raise_signal(signal.SIGTERM)
                reached.append("the next call")
                (lambda: reached.append("too far"))()
            finally:
                signal.raise_signal(signal.SIGTERM)
                (lambda: reached.append("cleaned up"))()

    with pytest.raises(Stopped):
        work()
    assert reached == ["the next call", "cleaned up"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_link_and_permissions_outlive_the_file():
    Path("kept").write_text("earlier")
    os.chmod("kept", 0o600)
    os.symlink("kept", "link")
    write_files({"link": ["new"]})
    assert (os.readlink("link"), Path("kept").read_text(), os.stat("kept").st_mode & 0o777) == ("kept", "new", 0o600)
    assert sorted(os.listdir()) == ["kept", "link"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_is_not_replaced():
    Path("kept").write_text("earlier")
    os.chmod("kept", 0o400)
    with pytest.raises(InputError, match="read-only"):
        write_files({"kept": ["new"]})


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_files({"pipe": ["new"]})
        assert reader.read() == "new"
    assert Path("pipe").is_fifo()


def test_standard_output_that_goes_to_a_file_is_added_to():
    os.symlink("/dev/fd/1", "stdout")
    code = "from dryserve.files import write_files; write_files({'stdout': ['file ']}); print('summary')"
    with open("log", "w") as log:
        print("earlier", file=log, flush=True)
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert Path("log").read_text() == "earlier\nfile summary\n"
