"""`dryserve serve` with the engines' own HTTP servers. Starting one takes seconds, so each test does much."""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from dryserve import InputError
from dryserve.cli.main import main
from dryserve.scenario.load import load_scenario
from dryserve.server.stock_text import write_tokenizer
from dryserve.server.text_model import Files, ModelTokenizer

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
COMMANDS = {"vllm": f"vllm serve {MODEL}", "sglang": f"python -m sglang.launch_server --model-path {MODEL}"}
KEY = "open-sesame"
QUESTION = [{"role": "user", "content": "Tell me about the sea, ünïcode and all. " * 10}]
ENGINES = pytest.mark.parametrize("engine", COMMANDS)


def write_scenario(folder, engine, flags="", **keys):
    path = folder / "scenario.yaml"
    serve = f"{COMMANDS[engine]} --served-model-name tiny {flags}"
    path.write_text(json.dumps({"gpu": "h100-sxm", "serve": serve, "scheduler": "real"} | keys))
    return str(path)


@contextmanager
def started(folder, *words, key=KEY):
    (folder / "scratch").mkdir()
    hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    variables = os.environ | hub | {"TMPDIR": str(folder / "scratch"), "DRYSERVE_API_KEY": key}
    command = [sys.executable, "-m", "dryserve", "serve", "--port", "0", *words]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_serving(process):
    said = ""
    for line in process.stderr:
        said += line
        if found := re.match(r"Serving tiny at (\S+)", line):
            return found[1], said
    raise AssertionError(said)


def post(url, body, key=KEY, **headers):
    headers |= {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = Request(url, json.dumps({"model": "tiny"} | body).encode(), headers)
    return build_opener(ProxyHandler({})).open(request, timeout=60)


def status(url, body, key=KEY, **headers):
    try:
        with post(url, body, key, **headers) as response:
            return response.status
    except HTTPError as error:
        with error:
            return error.code


def stream(url, body):
    """The text and the usage."""
    with post(url, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    text = "".join(one.get("text") or one.get("delta", {}).get("content") or "" for one in choices)
    return text, chunks[-1]["usage"]


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "cwd").startswith(str(folder)):
                found.append(process)
    return found


def assert_nothing_is_left(folder):
    deadline = time.monotonic() + 10
    while processes_in(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not processes_in(folder)
    assert not list(folder.iterdir())


@ENGINES
def test_the_stock_server_answers_at_the_cost_models_pace(engine, engine_python, tmp_path):
    flags = "--enable-auto-tool-choice --tool-call-parser llama3_json" if engine == "vllm" else ""
    workload = {"requests": 1, "input_tokens": 1, "output_tokens": 24}
    scenario = write_scenario(tmp_path, engine, flags, step_time={"base_us": 200_000}, workload=workload)
    options = ["--environment", engine_python(engine), "--time-scale", "10", "--out", str(tmp_path / "out")]
    with started(tmp_path, scenario, *options) as process:
        url, said = wait_until_serving(process)
        chat, completions = f"{url}/v1/chat/completions", f"{url}/v1/completions"
        assert "estimates" in said
        assert status(chat, {"messages": QUESTION}, key="wrong") == 401
        assert status(chat, {"messages": QUESTION, "logprobs": True}) == 400
        assert status(chat, {"messages": QUESTION, "response_format": {"type": "json_object"}}) == 400

        answer, first = stream(chat, {"messages": QUESTION})
        assert first["completion_tokens"] == 24
        assert re.fullmatch(r"( [a-z]{3}){23}", answer)  # the last token is EOS
        turns = [*QUESTION, {"role": "assistant", "content": answer}, {"role": "user", "content": "And then?"}]
        _, second = stream(chat, {"messages": turns, "max_tokens": 2})
        assert second["prompt_tokens_details"]["cached_tokens"] > first["prompt_tokens"]

        began = time.monotonic()
        text, usage = stream(completions, {"prompt": [100_000] * 8, "max_tokens": 50, "ignore_eos": True})
        assert 50 * 0.02 <= time.monotonic() - began < 50 * 0.02 * 5
        assert (len(text.split()), usage["prompt_tokens"]) == (50, 8)

        tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
        assert status(chat, {"messages": QUESTION, "tools": tools, "max_tokens": 2}) == 200

        running = processes_in(tmp_path / "scratch")
        assert len(running) >= 3
        assert not any(KEY.encode() in (one / name).read_bytes() for one in running for name in ("cmdline", "environ"))
        assert KEY not in next(tmp_path.glob("scratch/*/log")).read_text()

        with post(completions, {"prompt": "a", "max_tokens": 9000, "ignore_eos": True, "stream": True}) as unfinished:
            unfinished.readline()
            process.send_signal(signal.SIGTERM if engine == "vllm" else signal.SIGINT)
            assert process.wait(60) == 0, process.stderr.read()
    assert_nothing_is_left(tmp_path / "scratch")

    rows = list(csv.DictReader((tmp_path / "out" / "requests.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["completed"] * 4 + ["cancelled"]
    assert [int(row["output_tokens"]) for row in rows[:3]] == [24, 2, 50]
    assert int(rows[1]["cached_tokens"]) == second["prompt_tokens_details"]["cached_tokens"]
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert 150 < summary["median_itl_ms"] < 600  # in simulated time


@ENGINES
def test_without_a_key_only_local_pages_may_call_and_a_kill_leaves_nothing(engine, engine_python, tmp_path):
    scenario = write_scenario(tmp_path, engine)
    with started(tmp_path, scenario, "--environment", engine_python(engine), key="") as process:
        completions = wait_until_serving(process)[0] + "/v1/completions"
        body = {"prompt": "a", "max_tokens": 1}
        assert status(completions, body, Origin="http://localhost:3000") == 200
        assert status(completions, body, Origin="https://pages.example") == 403
        process.kill()
    deadline = time.monotonic() + 10
    while list((tmp_path / "scratch").iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert_nothing_is_left(tmp_path / "scratch")


def test_a_server_that_fails_to_start_gives_one_message(engine_python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--environment", engine_python("vllm"), "--port", str(port)]
    with started(tmp_path, write_scenario(tmp_path, "vllm"), *options) as process, socket.socket() as rival:
        assert process.stderr.readline().startswith("Starting")
        with pytest.raises(OSError, match="in use"):  # the port is kept while the engine is still being imported
            rival.bind(("127.0.0.1", port))
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", port))
        rival.listen()  # which shuts the engine out
        said = process.stderr.read()
        assert process.wait(60) == 2
    assert re.search(r"The real vllm server stopped: .*Address already in use.*\n$", said)
    assert "Traceback" not in said
    assert_nothing_is_left(tmp_path / "scratch")


@pytest.mark.parametrize(
    ("flags", "keys", "named"),
    [
        ("", {"replicas": 2}, "several replicas"),
        ("", {"prefill": {"replicas": 1}}, "a prefill pool"),
        ("", {"events": [{"at_s": 1, "join": 1}]}, "events"),
        ("", {"network": {"model": "flow"}}, "fabric"),
        ("--data-parallel-size 2", {}, "data parallelism"),
        ("--pipeline-parallel-size 2", {}, "pipeline parallelism"),
        ("--kv-offloading-size 8", {}, "cache tiers"),
        ("--enable-lora", {}, "LoRA adapters"),
        ("""--speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'""", {}, "speculative decoding"),
    ],
)
def test_what_one_stock_server_cannot_do_is_refused(flags, keys, named, tmp_path, capsys):
    assert main(["serve", write_scenario(tmp_path, "vllm", flags, **keys), "--port", "0"]) == 2
    message = capsys.readouterr().err
    assert named in message
    assert "scheduler=fast" in message


def test_a_port_that_is_taken_is_noticed_before_the_engine_starts(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", write_scenario(tmp_path, "vllm"), "--port", str(taken.getsockname()[1])]) == 2
    assert "Cannot listen" in capsys.readouterr().err


def test_a_models_tokenizer_reaches_the_engine_without_its_code(tmp_path):
    own, given = tmp_path / "own", tmp_path / "given"
    own.mkdir()
    given.mkdir()
    command = load_scenario(write_scenario(tmp_path, "vllm", f"--tokenizer {own}"), {}).serve
    assert "estimates" in write_tokenizer(command, own).notice  # which leaves a tokenizer there
    config = {"eos_token": "<|end|>", "chat_template": "{{ messages }}", "auto_map": {"AutoTokenizer": "code.Own"}}
    (own / "tokenizer_config.json").write_text(json.dumps(config))

    vocabulary = write_tokenizer(command, given)
    assert vocabulary.notice is None
    assert vocabulary.filler == list(ModelTokenizer(Files(str(given), None)).piece)
    written = json.loads((given / "tokenizer_config.json").read_text())
    assert written == {"eos_token": "<|end|>", "chat_template": "{{ messages }}"} | {
        "tokenizer_class": "PreTrainedTokenizerFast"
    }


def test_a_chat_template_that_cannot_be_read_is_refused(tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xff")
    flags = f"--tokenizer {tmp_path} --chat-template {tmp_path / 'chat.jinja'}"
    with pytest.raises(InputError, match="--chat-template"):
        write_tokenizer(load_scenario(write_scenario(tmp_path, "vllm", flags), {}).serve, tmp_path)


@ENGINES
def test_a_model_with_sliding_windows_is_served(engine, engine_python, tmp_path):
    engine_python(engine)
    serve = COMMANDS[engine].replace(MODEL, "openai/gpt-oss-20b") + " --served-model-name tiny"
    with started(tmp_path, write_scenario(tmp_path, engine, serve=serve)) as process:
        url, _ = wait_until_serving(process)
        with post(f"{url}/v1/completions", {"prompt": "abc " * 300, "max_tokens": 4}) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 4
        process.terminate()
        assert process.wait(60) == 0
