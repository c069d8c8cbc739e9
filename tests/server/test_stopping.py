"""Signals to the commands that serve, at awkward moments."""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

from recording_rig import Process, events, lines, scripted
from served import COMMANDS, Served, eventually, served


def test_a_closed_terminal_and_a_stalled_upload_lose_no_results(tmp_path):
    with served(tmp_path, "vllm", "--out", tmp_path) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as stalled:
            stalled.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{")
            server.ok("/v1/completions", {"prompt": "a", "max_tokens": 1})
            server.process.send_signal(signal.SIGHUP)
            assert server.process.wait(60) == 0
        assert "ERROR" not in server.log.read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["completed"] == 1
    assert not list(tmp_path.glob("*.part"))


def test_a_clock_that_has_run_out_stops_the_server_with_its_results(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = "from dryserve.server import pacer; pacer.MOST_YEARS = 0.01; import dryserve.__main__"
    options = ["--gpu", "h100-sxm", "--port", "0", "--time-scale", "1e6", "--out", tmp_path, "--", COMMANDS["vllm"]]
    with subprocess.Popen([sys.executable, "-c", program, "serve", *options], stderr=subprocess.PIPE) as process:
        port = int(next(line for line in process.stderr if line.startswith(b"Serving")).rpartition(b":")[2])
        Served(process, port, None, "vllm").ask("/v1/completions", {"prompt": "a", "max_tokens": 1})
        assert b"Lower --time-scale" in process.stderr.read()
    assert process.returncode == 2 and (tmp_path / "summary.json").exists()


def test_a_second_ctrl_c_ends_the_wait_and_keeps_the_request(tmp_path):
    path = tmp_path / "trace.jsonl"
    with scripted() as server, Process("record", "--upstream", server.url, "--out", path) as proxy:
        server.script = lambda one: one.stream([events({"choices": [{"text": "a"}]})], ends=False)
        with closing(proxy.open("/v1/completions", {"prompt": "a", "stream": True})) as connection:
            connection.getresponse().read1()
            began = time.monotonic()
            eventually(lambda: proxy.child.send_signal(signal.SIGINT) or lines(path))
            assert time.monotonic() < began + 29  # the first alone waits for 30 s
    assert [(line["status"], line["output_tokens"]) for line in lines(path)] == [(499, 1)]
    assert proxy.log.splitlines()[1:] == [f"Recorded 1 requests in {path}."]
