"""Bodies that are nearly right, sent straight to the application: each gets an answer or a refusal, never a 500."""

import asyncio
import json
import random
from unittest.mock import Mock

import pytest
from mutation import MODEL, REQUESTS, mutated

from dryserve.scenario.load import load_scenario
from dryserve.server.app import build_app
from dryserve.server.service import MAX_ANSWERS, Service
from dryserve.server.text import Text

COMMANDS = {
    "vllm": f"vllm serve {MODEL} --max-model-len 2048 --enable-lora --lora-modules a=/a",
    "sglang": f"sglang serve --model-path {MODEL} --context-length 2048 --enable-lora --lora-paths a=/a",
}


async def post(app, path, raw):
    """The status. An error that would be a 500 is raised."""
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": raw})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": [(b"content-type", b"application/json")]}
    try:
        await asyncio.wait_for(app(scope, incoming.get, send), 60)
    except Exception as error:
        error.add_note(f"{path} {raw[:2000]}")
        raise
    return sent[0]["status"]


def statuses(engine, requests, text=None):
    service = Service(load_scenario({"gpu": "h100-sxm", "serve": COMMANDS[engine]}), text or Text(), time_scale=1e5)
    app = build_app(service, None, True)

    async def each():
        return [await post(app, path, raw) for path, raw in requests]

    found = asyncio.run(each())
    assert (service.pacer.error, service.pacer.open) == (None, set())
    return found


def bodies(engine):
    return [(path, body) for path, body in REQUESTS if path != "/generate" or engine == "sglang"]


@pytest.mark.parametrize("engine", COMMANDS)
def test_no_odd_value_is_a_server_error(engine):
    assert set(statuses(engine, [(path, json.dumps(body).encode()) for path, body in bodies(engine)])) == {200}
    draws = random.Random(0)
    chosen = draws.choices(bodies(engine), k=1500)
    requests = [(path, json.dumps(mutated(draws, body)).encode()) for path, body in chosen]
    assert {200, 400} <= set(statuses(engine, requests)) <= {200, 400, 404}


@pytest.mark.parametrize("engine", COMMANDS)
def test_no_depth_of_nesting_is_a_server_error(engine):
    """Those near the interpreter's limit are decoded, and then too deep for whatever walks them next."""
    templates = [
        '{"messages":[{"role":"user","content":"a","name":%s}],"max_tokens":1}',
        '{"messages":[{"role":"user","content":[{"type":%s}]}],"max_tokens":1}',
        '{"messages":[{"role":"user"}],"tools":[{"a":%s}],"tool_choice":"required","max_tokens":1}',
        '{"messages":[{"role":"user"}],"response_format":{"type":"structural_tag","a":%s},"max_tokens":1}',
    ]
    depths = [*range(900, 1000), 100_000]
    raws = [(template % ("[" * depth + "]" * depth)).encode() for template in templates for depth in depths]
    assert set(statuses(engine, [("/v1/chat/completions", raw) for raw in raws])) <= {200, 400}


@pytest.mark.parametrize(("path", "key"), [("/v1/completions", "prompt"), ("/generate", "text")])
def test_a_batch_past_the_limit_is_refused_before_the_rest_is_tokenized(path, key):
    text = Mock(wraps=Text(), piece=Text().piece, filler=Text().filler)
    assert statuses("sglang", [(path, json.dumps({key: ["a"] * 100_000}).encode())], text) == [400]
    assert text.encode.call_count == MAX_ANSWERS + 1


@pytest.mark.parametrize("key", ["rid", "cache_salt", "extra_key", "routing_key"])
def test_a_name_that_each_prompt_would_copy_is_short(key):
    raws = [json.dumps({"text": ["a", "b"], key: "x" * size}).encode() for size in (4096, 4097)]
    assert statuses("sglang", [("/generate", raw) for raw in raws]) == [200, 400]


def test_answers_that_run_to_the_context_length_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("dryserve.server.service.MAX_TOKENS", 5000)
    body = {"messages": [{"role": "user", "content": "a"}], "n": 3}
    raws = [json.dumps(body | {"ignore_eos": endless}).encode() for endless in (False, True)]
    assert statuses("vllm", [("/v1/chat/completions", raw) for raw in raws]) == [200, 400]


def test_logprobs_past_the_limit_are_refused():
    body = {"input_ids": [1] * 2000, "sampling_params": {"n": 128, "max_new_tokens": 1}, "top_logprobs_num": 20}
    raws = [json.dumps(body | {"return_logprob": True, "logprob_start_len": at}).encode() for at in (1990, 0)]
    assert statuses("sglang", [("/generate", raw) for raw in raws]) == [200, 400]
