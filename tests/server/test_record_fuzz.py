"""Requests and replies that are nearly right, given to the recorder without a network."""

import asyncio
import gzip
import json
from contextlib import closing
from random import Random

import pytest
from mutation import REQUESTS, mutated
from recording_rig import events, lines

from dryserve.cli.main import main
from dryserve.server.record.file import RecordingFile
from dryserve.server.record.prompts import api_of, asking_for_usage, read_fields
from dryserve.server.record.recorder import Exchange, Recorder
from dryserve.server.record.replies import Reply

USAGE = {"prompt_tokens": 11, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
CALLS = [{"function": {"name": "f", "arguments": "{}"}}]
CHOICES = [
    {"index": 0, "text": "a", "token_ids": [1]},
    {"index": 1, "delta": {"content": "é", "reasoning": "b", "tool_calls": CALLS}},
]
META = {"prompt_tokens": 11, "completion_tokens": 1, "cached_tokens": 4, "finish_reason": {"type": "length"}}
OPENAI = [{"choices": CHOICES}, {"choices": [one | {"finish_reason": "stop"} for one in CHOICES], "usage": USAGE}]
GENERATED = [{"index": index, "text": "a", "output_ids": [1], "meta_info": META} for index in range(2)]


def pieces(draws, data):
    cuts = sorted(draws.choices(range(len(data) + 1), k=3))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def damaged(draws, data):
    at = draws.randrange(len(data))
    return data[:at] + draws.choice([b"", b"\n\n", b"\r\n\r\n", b"\xff", b"data:", b"[" * 5000]) + data[at + 1 :]


def exchange(draws):
    path, body = draws.choice([one for one in REQUESTS if api_of("POST", one[0])])
    api, raw = api_of("POST", path), json.dumps(mutated(draws, body) if draws.random() < 0.5 else body).encode()
    if fields := read_fields(raw):
        assert json.loads(asking_for_usage(fields) or raw).keys() >= fields.keys()
    chunks = GENERATED if api == "generate" else OPENAI
    chunks = [mutated(draws, chunk) if draws.random() < 0.3 else chunk for chunk in chunks]
    streamed, packed = draws.random() < 0.7, draws.random() < 0.2
    data = events(*chunks) if streamed else json.dumps(chunks if api == "generate" else chunks[-1]).encode()
    data = gzip.compress(data, mtime=0) if packed else data
    data = damaged(draws, data) if draws.random() < 0.2 else data
    reply = Reply(api, streamed, "gzip" if packed else "identity", hides_usage=draws.random() < 0.5)
    passed = b"".join(reply.feed(piece, 2.0 + at) for at, piece in enumerate(pieces(draws, data))) + reply.rest()
    assert passed == data or (reply.rewrites and (packed or b'"usage"' in data))
    return Exchange(api, fields, len(raw), 1.0, 9.0, draws.choice([200, 200, 499]), reply)


@pytest.mark.parametrize("seed", range(2))
def test_replies_pass_unchanged_and_whatever_is_written_can_be_replayed(tmp_path, capsys, seed):
    draws, path = Random(seed), tmp_path / "trace.jsonl"

    async def record(file):
        recorder = Recorder(file)
        for _ in range(1000):
            recorder.add(exchange(draws))
        recorder.stop()
        await recorder.work()

    with closing(RecordingFile(str(path))) as file:
        asyncio.run(record(file))
    assert 0 < file.lost < file.written / 4
    serve = "vllm serve Qwen/Qwen2.5-VL-7B-Instruct --enable-lora"
    assert main(["compare", str(path), "--gpu", "h100-sxm", "--", serve]) == 0, capsys.readouterr().err


def test_a_line_torn_after_an_inner_object_is_replaced(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text('{"dryserve_record":1}\n{"dryserve_record":1,"pictures":[{"part":1}')
    with closing(RecordingFile(str(path))) as file:
        file.add({"id": 7})
    assert lines(path) == [{"dryserve_record": 1}, {"id": 7}]
