"""Samples, adapters, images, grammars and speculation, over HTTP and through a recording."""

import base64
import io
import json
import select
import socket

import pytest
from PIL import Image
from recording_rig import Process, lines
from served import Served, eventually

from dryserve.cli.main import main
from dryserve.deployment.deploy import deploy
from dryserve.scenario.load import load_scenario
from dryserve.server.text import Text
from dryserve.simulation import run

MODEL = "Qwen/Qwen3-VL-8B-Instruct"
COMMANDS = {
    "vllm": f"vllm serve {MODEL} --max-model-len 8192 --enable-lora --lora-modules sql=/a poems=/b --max-loras 2",
    "sglang": f"sglang serve --model-path {MODEL} --context-length 8192 --lora-paths sql=/a poems=/b",
}
DRAFTING = {
    "vllm": """vllm serve Qwen/Qwen3-8B --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
    "sglang": "sglang serve --model-path Qwen/Qwen3-8B --speculative-algorithm EAGLE3"
    " --speculative-draft-model-path a/b"
    " --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
}
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
COMPILE_MS = 4000


def scenario_file(folder, command, **keys):
    path = folder / "scenario.json"
    path.write_text(json.dumps({"gpu": "h100-sxm", "serve": command} | keys))
    return path


def client(process, engine):
    return Served(process.child, process.port, None, engine)


@pytest.fixture(scope="module", params=COMMANDS)
def server(request, tmp_path_factory):
    keys = {"structured_output": {"compile_ms": COMPILE_MS}}
    scenario = scenario_file(tmp_path_factory.mktemp("features"), COMMANDS[request.param], **keys)
    with Process("serve", scenario, "--time-scale", 50) as process:
        yield client(process, request.param)
    assert "Traceback" not in process.log


@pytest.fixture(scope="module", params=DRAFTING)
def drafting(request, tmp_path_factory):
    keys = {"speculation": {"acceptance": [1, 1, 0]}}
    scenario = scenario_file(tmp_path_factory.mktemp("drafting"), DRAFTING[request.param], **keys)
    with Process("serve", scenario) as process:
        yield client(process, request.param)


def picture(colour, size=(640, 480), kind="PNG"):
    data = io.BytesIO()
    Image.new("RGB", size, colour).save(data, kind)
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def showing(*urls, question="What is this?", system="Describe things. " * 20):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls] + [{"type": "text", "text": question}]
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": parts}], "max_tokens": 4}


def adapter(engine, name):
    return {"model": name if engine == "vllm" else f"{MODEL}:{name}"}


def usage(server, path, body):
    counts = server.ok(path, body)["usage"]
    return counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"]


def image_tokens(engine, width, height):
    return deploy(load_scenario({"gpu": "h100-sxm", "serve": COMMANDS[engine]})).image_tokens(width, height)


def test_any_of_n_answers_can_be_sent_back(server):
    prompt = list(range(1000, 1096))
    reply = server.ok(COMPLETE, {"prompt": prompt, "n": 3, "max_tokens": 33})
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (96, 99)
    assert len({choice["text"] for choice in reply["choices"]}) == 3
    for choice in reply["choices"]:
        answer = server.ok("/tokenize", {"prompt": choice["text"]})["tokens"]
        assert usage(server, COMPLETE, {"prompt": [*prompt, *answer, 7], "max_tokens": 1})[1] == 128


def test_adapters_are_listed_and_keep_their_caches_apart(server):
    cards = server.ok("/v1/models")["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [(MODEL, None), ("sql", MODEL), ("poems", MODEL)]
    body = {"prompt": list(range(2000, 2065)), "max_tokens": 1}
    names = [{}, adapter(server.engine, "sql"), adapter(server.engine, "poems"), adapter(server.engine, "sql")]
    assert [usage(server, COMPLETE, body | name)[1] for name in names] == [0, 0, 0, 64]
    assert (
        server.ask(COMPLETE, body | adapter(server.engine, "other"))[0] == {"vllm": 404, "sglang": 400}[server.engine]
    )
    if server.engine == "sglang":
        assert usage(server, COMPLETE, body | {"lora_path": "poems"})[1] == 64
        replies = server.ok("/generate", {"input_ids": [body["prompt"]] * 2, "lora_path": ["sql", None]})
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [64, 64]
    else:
        connection = server.open(COMPLETE, {"model": "sql", "prompt": "a", "max_tokens": 8000, "stream": True})
        response = connection.getresponse()
        response.readline()
        assert server.metric("vllm:lora_requests_info", max_lora="2", running_lora_adapters="sql")
        response.close()
        connection.close()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_an_image_has_the_tokens_of_its_size_and_hits_when_it_comes_again(server, kind):
    red, blue = picture("red", kind=kind), picture("blue", kind=kind)
    text, _ = usage(server, CHAT, showing())
    tokens = image_tokens(server.engine, 640, 480)
    (first, missed), (_, hit), (_, other) = (
        usage(server, CHAT, body) for body in (showing(red), showing(red, question="Why?" * 9), showing(blue))
    )
    assert first - text - tokens in (0, 1, 2)  # the text is cut in two
    assert max(missed, other) < text < tokens + text - 32 < hit


def test_an_image_that_is_named_is_never_fetched(server, tmp_path):
    path = tmp_path / "small.png"
    Image.new("RGB", (64, 64)).save(path)
    text, _ = usage(server, CHAT, showing())
    with socket.create_server(("127.0.0.1", 0)) as own:
        for name in (f"http://127.0.0.1:{own.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            assert usage(server, CHAT, showing(name))[0] - text - image_tokens(server.engine, 1024, 768) in (0, 1, 2)
        assert not select.select([own], [], [], 0)[0]


@pytest.mark.parametrize("server", ["sglang"], indirect=True)
def test_generate_takes_images(server):
    red, tokens = picture("red"), image_tokens("sglang", 640, 480)
    alone = server.ok("/generate", {"text": "abcd<image>efgh<image>", "image_data": [red, red.partition(",")[2]]})
    assert alone["meta_info"]["prompt_tokens"] == 2 + 2 * tokens
    batch = server.ok("/generate", {"input_ids": [[5], [6]], "image_data": [red, None]})
    assert [reply["meta_info"]["prompt_tokens"] for reply in batch] == [1 + tokens, 1]


@pytest.mark.parametrize(
    "body",
    [
        showing("data:image/png;base64,AAAA"),
        showing("data:image/png;base64,é"),
        showing(None),
        showing(*["a.png"] * 40),
        showing() | {"response_format": {"type": "json_schema"}},
        showing() | {"response_format": {"type": ["text"]}},
        showing() | {"tool_choice": "required"},
    ],
)
def test_a_bad_image_or_grammar_is_a_400(server, body):
    assert server.ask(CHAT, body)[0] == 400


def test_a_new_grammar_is_compiled_once(server):
    def waited(keys):
        name = f"{server.engine}:time_to_first_token_seconds_sum"
        before = server.metric(name)
        server.ok(CHAT, showing() | keys)
        return server.metric(name) - before > COMPILE_MS / 2000

    schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}}
    tools = {"tools": [{"type": "function", "function": {"name": "look"}}]}
    own, foreign = {"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}
    if server.engine == "sglang":
        own, foreign = foreign, own
    asked = [{}, foreign, tools, schema, schema, own, tools | {"tool_choice": "required"}]
    assert list(map(waited, asked)) == [False, False, False, True, False, True, True]


def test_speculation_is_reported_where_the_benchmark_clients_read_it(drafting):
    chunks = drafting.ok(COMPLETE, {"prompt": "a", "max_tokens": 13, "stream": True})
    sizes = [len(chunk["choices"][0]["text"].split()) for chunk in chunks]
    assert sum(sizes) == 13 and len(sizes) <= 5
    if drafting.engine == "vllm":
        names = ("drafts", "draft_tokens", "accepted_tokens")
        assert [drafting.metric(f"vllm:spec_decode_num_{name}_total") for name in names] == [4, 12, 8]
        name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
        assert [drafting.metric(name, position=place) for place in "012"] == [4, 4, 0]
        return
    assert drafting.ok("/server_info")["internal_states"][0]["avg_spec_accept_length"] == 3
    meta = drafting.ok("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 13}})["meta_info"]
    assert (meta["spec_verify_ct"], meta["spec_accept_length"]) == (4, 13 / 4)
    reply = drafting.ok(CHAT, showing() | {"return_meta_info": True})
    assert reply["choices"][0]["meta_info"]["spec_verify_ct"] == 1


def test_a_client_that_leaves_ends_all_its_samples(drafting):
    connection = drafting.open(COMPLETE, {"prompt": "a", "n": 3, "max_tokens": 8000, "stream": True})
    response = connection.getresponse()
    assert drafting.running() == 3
    response.close()
    connection.close()
    aborted = {"vllm": ("vllm:request_success_total", {"finished_reason": "abort"})}
    name, labels = aborted.get(drafting.engine, ("sglang:num_aborted_requests_total", {}))
    eventually(lambda: drafting.metric(name, **labels) == 3)


def test_a_model_without_images_or_adapters_refuses_them(drafting):
    status, reply = drafting.ask(CHAT, showing(picture("red")))
    assert status == 400
    assert {"vllm": "not a multimodal model", "sglang": "only supports text"}[drafting.engine] in json.dumps(reply)
    assert drafting.ask(CHAT, showing() | adapter(drafting.engine, "sql"))[0] in (400, 404)


@pytest.mark.parametrize("engine", COMMANDS)
def test_a_recording_replays_the_features_and_keeps_none_of_their_content(engine, tmp_path):
    scenario, trace = scenario_file(tmp_path, COMMANDS[engine]), tmp_path / "trace.jsonl"
    red, blue = picture("red"), picture("blue", (900, 700))
    schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": "okapi"}}}}
    sql = adapter(engine, "sql") if engine == "vllm" else {"lora_path": "sql"}
    bodies = [
        showing(red) | schema,
        showing(red, question="Why? " * 30) | {"n": 3},
        showing(blue, red) | schema,
        showing(red) | sql,
        showing(red, question="How?") | sql,
        showing(red) | adapter(engine, "poems"),
        showing("https://zebra.invalid/a.png"),
    ]
    with (
        Process("serve", scenario, "--out", tmp_path / "served") as server,
        Process("record", "--upstream", server.url, "--out", trace) as proxy,
    ):
        for body in bodies:
            client(proxy, engine).ok(CHAT, body)
    assert not any(secret in trace.read_text() for secret in ("okapi", "zebra", red[-40:-10]))
    first, second, third, *_, named = lines(trace)
    assert first["schema"] == third["schema"] and "schema" not in second
    assert [(one["width"], one["height"]) for one in third["pictures"]] == [(900, 700), (640, 480)]
    assert first["pictures"][0]["hash"] == third["pictures"][1]["hash"] != third["pictures"][0]["hash"]
    assert "width" not in named["pictures"][0]
    served = json.loads((tmp_path / "served" / "summary.json").read_text())
    replayed = run(load_scenario(str(scenario), {"workload.trace": str(trace), "workload.speedup": 0.01})).summary
    for key in ("completed", "total_input_tokens", "total_output_tokens", "images_encoded", "grammars_compiled"):
        assert replayed[key] == served[key] > 0, key
    assert replayed["cache_hit_rate"] == pytest.approx(served["cache_hit_rate"], abs=0.02)


@pytest.mark.parametrize("command", ["{} --api-key pasted", "VLLM_API_KEY=pasted {}"])
@pytest.mark.parametrize("scheduler", ["fast", "real"])
def test_a_launch_commands_key_does_not_open_a_server_to_the_network(scheduler, command, monkeypatch, capsys):
    """The listener is on loopback, and only said not to be."""
    monkeypatch.delenv("DRYSERVE_API_KEY", raising=False)
    monkeypatch.setattr("dryserve.server.fast.load_text", lambda scenario: Text())
    for start in ("stock.Launcher", "fast._PacedServer"):
        monkeypatch.setattr(f"dryserve.server.{start}", lambda *_: pytest.fail("The server started."))
    monkeypatch.setattr("dryserve.server.serving.is_loopback", lambda listener: False)
    options = ["--gpu", "h100-sxm", "--port", "0", "--set", f"scheduler={scheduler}"]
    assert main(["serve", *options, "--", command.format("vllm serve Qwen/Qwen3-8B")]) == 2
    message = capsys.readouterr().err
    assert "DRYSERVE_API_KEY" in message and "pasted" not in message
