"""The server as a process: its options, its clock, its clients' habits and its end."""

import asyncio
import csv
import gc
import itertools
import json
import signal
import socket
import subprocess
import sys
import time
import tracemalloc

import pytest
from served import COMMANDS, MODEL, eventually, served

from dryserve.cli.main import main
from dryserve.errors import InputError
from dryserve.scenario.load import load_scenario
from dryserve.server.app import build_app
from dryserve.server.listening import listen
from dryserve.server.service import Service
from dryserve.server.text import Text
from dryserve.simulation import run

COMPLETE = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SLOW = ("--set", "step_time.base_us=50000")
ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@ENGINES
def test_clients_that_leave_or_outlast_the_server_are_cancelled(tmp_path, engine):
    with served(tmp_path, engine, *SLOW, "--out", tmp_path) as server:
        for stream in (False, True):
            connection = server.open(COMPLETE, ENDLESS | {"stream": stream})
            eventually(lambda: server.running() == 1)
            connection.close()
            eventually(lambda: server.running() == 0)
        server.ok(COMPLETE, {"prompt": "a", "max_tokens": 2})
        waiting, streaming = (server.open(COMPLETE, ENDLESS | {"stream": stream}) for stream in (False, True))
        eventually(lambda: server.running() == 2)
        flushed = server.ask("/reset_prefix_cache" if engine == "vllm" else "/flush_cache", method="POST")
        assert flushed == (200, {"success": False}) if engine == "vllm" else flushed[0] == 400
        server.process.send_signal(signal.SIGINT if engine == "vllm" else signal.SIGTERM)
        assert waiting.getresponse().status == 503
        assert b"shutting down" in streaming.getresponse().read()
        server.process.wait(60)
    with (tmp_path / "requests.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["cancelled"] * 2 + ["completed"] + ["cancelled"] * 2
    assert (tmp_path / "report.html").exists()


@ENGINES
def test_figures_are_a_runs_at_any_time_scale(tmp_path, engine):
    workload = {"requests": 1, "input_tokens": 500, "output_tokens": 200}
    scenario = {"gpu": "h100-sxm", "serve": COMMANDS[engine], "workload": workload, "step_time": {"base_us": 1e6}}
    expected = run(load_scenario(scenario)).summary
    with served(tmp_path, engine, "--set", "step_time.base_us=1e6", "--time-scale", 500, "--out", tmp_path) as server:
        started = time.monotonic()
        server.ok(COMPLETE, {"prompt": list(range(500)), "max_tokens": 200, "ignore_eos": True})
        assert 200 / 500 <= time.monotonic() - started < 100
        for name, figure in {"time_to_first_token": "ttft", "inter_token_latency": "itl"}.items():
            total, count = (server.metric(f"{engine}:{name}_seconds_{part}") for part in ("sum", "count"))
            assert 1000 * total / count == pytest.approx(expected[f"mean_{figure}_ms"], rel=1e-4)
        assert [server.metric(f"{engine}:{side}_tokens_total") for side in ("prompt", "generation")] == [500, 200]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[key] for key in ("mean_ttft_ms", "mean_tpot_ms")] == pytest.approx(
        [expected["mean_ttft_ms"], expected["mean_tpot_ms"]]
    )


def test_a_client_that_stops_reading_holds_up_nobody(tmp_path):
    """`/generate` repeats its text in each chunk, so this would come to hundreds of megabytes."""
    with served(tmp_path, "sglang", "--set", "step_time.base_us=1000") as server:
        sampling = {"max_new_tokens": 2000, "n": 16}
        stalled = server.open("/generate", {"text": "a", "sampling_params": sampling, "stream": True})
        assert server.ok(COMPLETE, ENDLESS | {"max_tokens": 2100})["usage"]["completion_tokens"] == 2100
        eventually(lambda: server.running() == 0)
        late = stalled.getresponse().read()
        assert late.count(b'"length":2000') == 16
        assert len(late) < 50e6
        assert all(json.loads(event[6:])["text"] for event in late.split(b"\n\n")[:-2])


@pytest.mark.parametrize(
    ("engine", "flags"), [("vllm", "--max-num-queued-reqs 1"), ("sglang", "--max-queued-requests 1")]
)
def test_a_full_queue_is_a_503(tmp_path, engine, flags):
    one_at_a_time = "--max-num-seqs 1" if engine == "vllm" else "--max-running-requests 1"
    with served(tmp_path, engine, *SLOW, flags=f"{flags} {one_at_a_time}") as server:
        assert server.ask(COMPLETE, ENDLESS | {"n": 3})[0] == 503
        eventually(lambda: server.running() == 0)


def test_priority_orders_the_queue(tmp_path):
    with served(tmp_path, "vllm", *SLOW, flags="--max-num-seqs 1 --scheduling-policy priority") as server:
        first = server.open(COMPLETE, ENDLESS)
        eventually(lambda: server.running() == 1)
        patient = server.open(COMPLETE, ENDLESS | {"priority": 5})
        eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
        urgent = server.open(COMPLETE, {"prompt": "a", "max_tokens": 1, "priority": 1})
        eventually(lambda: server.metric("vllm:num_requests_waiting") == 2)
        first.close()
        assert urgent.getresponse().status == 200
        patient.close()


def test_the_command_and_workload_shape_the_replies(tmp_path):
    flags = "--served-model-name small tiny --enable-force-include-usage"
    workload = "workload={requests: 1, input_tokens: 1, output_tokens: 5}"
    with served(tmp_path, "vllm", "--time-scale", 10, "--set", workload, flags=flags) as server:
        assert [card["id"] for card in server.ok("/v1/models")["data"]] == ["small", "tiny"]
        assert server.ask(COMPLETE, {"prompt": "a", "model": MODEL})[0] == 404
        for more, tokens, reason in [
            ({}, 5, "stop"),
            ({"ignore_eos": True}, 16, "length"),
            ({"min_tokens": 16}, 16, "length"),
        ]:
            *_, end, usage = server.ok(COMPLETE, {"prompt": "a", "model": "tiny", "stream": True} | more)
            assert (usage["usage"]["completion_tokens"], end["choices"][0]["finish_reason"]) == (tokens, reason)
        assert server.metric("vllm:request_success_total", finished_reason="stop", model_name="small") == 1


def test_generate_can_stream_only_what_is_new(tmp_path):
    with served(tmp_path, "sglang", flags="--incremental-streaming-output --stream-interval 4") as server:
        chunks = server.ok("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 20}, "stream": True})
        assert sum(len(chunk["text"].split()) for chunk in chunks) == 20
        assert len(chunks) <= 6


@ENGINES
def test_the_key_guards_all_but_probes(tmp_path, engine, monkeypatch):
    monkeypatch.setenv("DRYSERVE_API_KEY", "sesame" if engine == "vllm" else "overridden")
    options = () if engine == "vllm" else ("--api-key", "sesame")
    with served(tmp_path, engine, *options, "--out", tmp_path / "out", flags="--api-key pasted") as server:
        for path in (COMPLETE, "/tokenize", "/generate", "/flush_cache", "/reset_prefix_cache", "/server_info"):
            for header in ("", "sesame", "Bearer sesam", "Bearer ***", "Bearer overridden", "Bearer é"):
                assert server.ask(path, {"prompt": "a"}, authorization=header) == (401, {"error": "Unauthorized"})
        assert [server.ask(path)[0] for path in ("/health", "/metrics")] == [200, 200]
        assert server.ok("/v1/models", authorization="bearer sesame", origin="https://dashboard.example")["data"]
    assert "sesame" not in server.log.read_text()
    assert "No request came" in server.log.read_text()


def test_bad_options_get_one_message(capsys, monkeypatch):
    monkeypatch.setattr("dryserve.server.fast.load_text", lambda scenario: Text())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {"--port": str(taken.getsockname()[1]), "--time-scale": "nan", "--api-key": ""}
        for option, value in cases.items():
            assert main(["serve", "--gpu", "h100-sxm", option, value, "--", COMMANDS["vllm"]]) == 2
            assert option in capsys.readouterr().err


def test_an_empty_host_is_not_every_network(monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It listens."))
    with pytest.raises(InputError, match="--host is empty"):
        listen("", 0)


def test_a_run_imports_no_server():
    words = ["run", "--gpu", "h100-sxm", "--set", "workload={requests: 1, input_tokens: 1, output_tokens: 1}"]
    check = "assert not {'dryserve.server', 'starlette', 'uvicorn'} & sys.modules.keys()"
    script = f"import sys; from dryserve.cli.main import main; assert main(sys.argv[1:]) == 0; {check}"
    subprocess.run([sys.executable, "-c", script, *words, "--", COMMANDS["vllm"]], check=True, capture_output=True)


def in_process(text=None, time_scale=1000):
    scenario = {"gpu": "h100-sxm", "serve": f"{COMMANDS['vllm']} --max-num-seqs 1024", "kv_tokens": 40_000}
    service = Service(load_scenario(scenario), text or Text(), time_scale)
    return service, build_app(service, None, local_pages=True)


async def post(app, body, heard=lambda message: None):
    inbox, sent = asyncio.Queue(), []
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        heard(message)
        sent.append(message.get("body", b""))

    headers = [(b"content-type", b"application/json")]
    await app({"type": "http", "method": "POST", "path": COMPLETE, "headers": headers}, inbox.get, send)
    return b"".join(sent)


def test_a_thousand_streams_run_at_once():
    service, app = in_process()
    counts = []

    async def together():
        body = {"prompt": [1, 2], "max_tokens": 8, "stream": True}
        return await asyncio.gather(
            *(post(app, body, lambda _: counts.append(len(service.pacer.open))) for _ in range(1000))
        )

    assert all(reply.count(b'"length"') == 1 and reply.endswith(b"[DONE]\n\n") for reply in asyncio.run(together()))
    assert (max(counts), len(service.pacer.open)) == (1000, 0)


def test_streams_go_on_while_a_long_prompt_is_tokenized():
    heard = []

    class Slow(Text):
        def encode(self, text, add_special_tokens=True):
            eventually(lambda: heard and heard[-1].get("more_body") is False)
            return [1]

    async def both():
        _, app = in_process(Slow())
        stream = post(app, {"prompt": [1], "stream": True}, heard.append)
        return await asyncio.gather(post(app, {"prompt": "a" * 100_000}), stream)

    assert json.loads(asyncio.run(both())[0])["usage"]["completion_tokens"] == 16


def test_memory_stops_growing_once_the_cache_is_full():
    capped = tracemalloc.Filter(False, "*meter.py")  # the log of the first steps has a limit of its own

    async def sizes():
        _, app = in_process()
        found = []
        for batch in range(40):
            prompts = ([batch, index, *range(500)] for index in range(25))
            await asyncio.gather(*(post(app, {"prompt": ids, "max_tokens": 2, "stream": True}) for ids in prompts))
            if batch in (19, 39):
                gc.collect()
                found.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([capped]).traces))
        return found

    tracemalloc.start()
    try:
        halfway, end = asyncio.run(sizes())
    finally:
        tracemalloc.stop()
    assert end - halfway < 500 * 40  # a request's row of results alone takes 120 bytes


def test_a_connection_that_breaks_ends_only_its_own_request():
    service, app = in_process(time_scale=10)
    count = itertools.count()

    def breaks(message):
        if next(count) == 3:
            raise ConnectionResetError

    async def both():
        body = {"prompt": [1], "max_tokens": 200, "stream": True}
        return await asyncio.gather(post(app, body, breaks), post(app, body), return_exceptions=True)

    assert asyncio.run(both())[1].endswith(b"[DONE]\n\n")
    assert (service.pacer.error, service.pacer.open) == (None, set())


def test_a_failure_of_the_simulation_ends_its_clients():
    service, app = in_process()
    service.live.advance = lambda now: 1 / 0
    assert json.loads(asyncio.run(post(app, {"prompt": [1]})))["error"]["code"] == 503
    assert isinstance(service.pacer.error, ZeroDivisionError)
