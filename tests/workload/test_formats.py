import json
import subprocess
import sys
from pathlib import Path

import pytest
from workload.support import drain, hits, in_common, load, mooncake, opened, rows, write, write_jsonl

from dryserve.errors import InputError

ROOT = Path(__file__).parents[2]


def test_mooncake(tmp_path):
    path = write_jsonl(tmp_path, [mooncake(10, 1100, [1, 2, 3], 7), mooncake(95.152, 1000, [1, 4], 8)])
    workload = opened(path)
    requests = drain(workload)
    assert rows(requests) == [(0, 1100, 7), (85_152_000, 1000, 8)]
    assert in_common(*requests) == 512
    assert (workload.knows_prefixes, workload.ignore_eos, workload.notes) == (True, False, [])


@pytest.mark.parametrize("size", [1, 48, 64, 512, 4096])
@pytest.mark.parametrize("short_block", [0, 1])
def test_block_size_is_inferred(tmp_path, size, short_block):
    records = [mooncake(n, n * size + size // 2, [0] + [n] * (n - 1 + short_block * (size > 1))) for n in (60, 71, 99)]
    assert hits(load(write_jsonl(tmp_path, records))) == [0, size, size]


def test_block_size_is_checked_and_asked_for_where_unclear(tmp_path):
    with pytest.raises(InputError, match=r"fit blocks of .* Set workload\.block_size"):
        opened(write_jsonl(tmp_path, [mooncake(0, 1000, [1])]))
    path = write_jsonl(tmp_path, [mooncake(0, 25, [1, 2, 3, 4, 5]), mooncake(1, 25, [1, 2, 3, 4, 6])])
    assert hits(load(path, block_size=6)) == [0, 24]
    with pytest.raises(InputError, match="line 1: 5 ids for 25 tokens do not fit blocks of 64"):
        opened(path, block_size=64)
    records = [mooncake(0, 5000, [1] * 10), mooncake(0, 5100, [1] * 10), mooncake(0, 9000, [1] * 3)]
    with pytest.raises(InputError, match="line 3: 3 ids"):
        opened(write_jsonl(tmp_path, records))


def test_mooncake_names_with_16_token_blocks_need_a_unit(tmp_path):
    path = write_jsonl(tmp_path, [mooncake(0, 64, [1, 2, 3, 4]), mooncake(1.5, 64, [1, 2, 3, 5])])
    with pytest.raises(InputError, match=r"ambiguous.*time_unit"):
        opened(path)
    assert load(path, time_unit="s")[1].arrival_ns == 1_500_000_000


def test_naming_a_formats_own_columns_keeps_its_unit_and_ids(tmp_path):
    path = write_jsonl(tmp_path, [mooncake(0, 1100, [1, 2, 3]), mooncake(5, 1000, [1, 4])])
    requests = load(path, columns={"input": "input_length", "output": "output_length"})
    assert (requests[1].arrival_ns, hits(requests)) == (5_000_000, [0, 512])


def test_bailian_is_in_seconds_and_its_ids_are_chained(tmp_path):
    records = [mooncake(1.0, 48, [1, 2, 3]), mooncake(3.5, 48, [9, 2, 3]), mooncake(4.0, 48, [1, 2, 9])]
    requests = load(write_jsonl(tmp_path, [{"chat_id": n, "parent_chat_id": -1} | r for n, r in enumerate(records)]))
    assert hits(requests) == [0, 0, 32]
    assert requests[1].arrival_ns == 2_500_000_000


@pytest.mark.parametrize(
    ("times", "gap_ns"),
    [
        (("2023-11-16 18:17:03.9799601", "2023-11-16 18:17:04.0319609"), 52_000_800),
        (("2024-05-10 00:00:00+00:00", "2024-11-10 01:00:00.000001+01:00"), 184 * 86_400 * 10**9 + 1000),
        (("2024-05-10T00:00:00.1Z", "2024-05-10T00:00:00.123456789Z"), 23_456_789),
        (("2024/5/10 9:00:00", "10 May 2024 1:00:00 PM"), 4 * 3600 * 10**9),
    ],
)
def test_azure_dates_are_exact(tmp_path, times, gap_ns):
    path = write(tmp_path, f"TIMESTAMP,ContextTokens,GeneratedTokens\r\n{times[0]},5,6\r\n{times[1]},7,8")
    assert rows(load(path)) == [(0, 5, 6), (gap_ns, 7, 8)]
    assert not opened(path).knows_prefixes


def test_vidur_with_and_without_times(tmp_path):
    path = write(tmp_path, "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,5,6\n4.314579,7,8\n")
    assert rows(load(path)) == [(0, 5, 6), (4_314_579_000, 7, 8)]
    path = write(tmp_path, "num_prefill_tokens,num_decode_tokens\n5,6\n7,8\n")
    with pytest.raises(InputError, match=r"no arrival times.*rate.*concurrency"):
        opened(path)
    assert rows(load(path, rate=4, burstiness="inf")) == [(0, 5, 6), (250_000_000, 7, 8)]
    assert opened(path, concurrency=3).concurrency == 3


def test_burstgpt_keeps_failed_requests_and_follows_sessions(tmp_path):
    path = write(
        tmp_path,
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "19440110.0,s1,3,GPT-4,100,20,120,Conversation log\n"
        "19440111.0,,1,ChatGPT,150,0,150,API log\n"
        "19440115.0,s1,3,GPT-4,150,20,170,Conversation log\n",
    )
    assert rows(load(path)) == [(0, 100, 20), (10**9, 150, 0), (5 * 10**9, 150, 20)]
    assert hits(load(path, where={"Model": "GPT-4"})) == [0, 120]
    assert not opened(path, where={"Model": "ChatGPT"}).knows_prefixes


def test_autobench_token_ids(tmp_path):
    records = [
        {"prompt": [7, 8, 9], "output_len": 4, "timestamp": 0},
        {"prompt": [7, 8, 1, 2], "max_tokens": 5, "timestamp": 75},
        {"prompt": [7], "output_len": 0, "timestamp": 80},
    ]
    requests = load(write_jsonl(tmp_path, records))
    assert rows(requests) == [(0, 3, 4), (75_000_000, 4, 5), (80_000_000, 1, 256)]
    assert hits(requests) == [0, 2, 1]


def test_autobench_text(tmp_path):
    records = [
        {"prompt": "s" * 128 + "a" * 72, "output_len": 4},
        {"messages": [{"role": "user", "content": "s" * 128 + "b" * 9}], "output_len": 4},
        *[{"prompt": "c" * 40, "prompt_len": 100, "output_len": 4}] * 2,
    ]
    requests = load(write_jsonl(tmp_path, records), rate=1)
    assert [request.input_tokens for request in requests] == [50, 35, 100, 100]
    assert hits(requests) == [0, 32, 0, 100]


def test_a_log_that_holds_prompts_is_not_taken_for_autobench(tmp_path):
    with pytest.raises(InputError, match=r"workload\.columns"):
        opened(write_jsonl(tmp_path, [{"timestamp": 1, "prompt": "Hello", "tokens_in": 9, "tokens_out": 5}]))


def test_sharegpt_gives_each_first_exchange(tmp_path):
    talks = [["a" * 40, "b" * 20, "c", "d"], ["alone"], ["e" * 9, "é" * 6], ["f", "g"]]
    text = json.dumps([{"conversations": [{"from": "human", "value": v} for v in talk]} for talk in talks], indent=1)
    workload = opened(write(tmp_path, text), concurrency=2, limit=2, chain_turns=False)
    assert rows(drain(workload)) == [(0, 10, 5), (0, 3, 3)]
    assert "estimates" in workload.notes[0]
    assert workload.notes[1].startswith("1 conversations")


def test_llmservingsim(tmp_path):
    records = [{"input_toks": 3, "output_toks": 9, "arrival_time_ns": n, "input_tok_ids": [1, 2, n]} for n in (5, 12)]
    requests = load(write_jsonl(tmp_path, records))
    assert (rows(requests), hits(requests)) == ([(0, 3, 9), (7, 3, 9)], [0, 2])


def test_the_examples_are_what_their_script_writes(tmp_path):
    folder = ROOT / "examples" / "traces"
    subprocess.run([sys.executable, folder / "generate.py", tmp_path], check=True)
    for name in ("chat.jsonl", "gateway.csv"):
        assert (tmp_path / name).read_text() == (folder / name).read_text()
    columns = {"end": "finished_at", "duration": "latency_ms", "input": "tokens_in", "output": "tokens_out"}
    gateway = load(folder / "gateway.csv", columns=columns | {"session": "conversation_id"}, where={"status": 200})
    for requests in (gateway, load(folder / "chat.jsonl")):
        assert sum(hits(requests)) > 0.5 * sum(request.input_tokens for request in requests)


def test_the_mooncake_conversation_trace_reuses_its_known_share(shared):
    requests = load(shared / "traces" / "mooncake_conversation.jsonl")
    assert sum(request.input_tokens for request in requests) == 144_793_823
    assert sum(hits(requests)) == 54_098_411


@pytest.mark.parametrize("kind", ["code", "conv"])
def test_azure_and_vidur_agree_on_the_same_requests(shared, kind):
    assert rows(load(shared / "traces" / f"azure2023_{kind}.csv")) == rows(
        load(shared / "traces" / f"vidur_splitwise_{kind}.csv")
    )
