import json

import msgspec
import pytest
from workload.support import calls, drain, hits, in_common, load, mooncake, opened, simulated, write, write_jsonl

from dryserve.errors import InputError
from dryserve.workload.programs import Programs
from dryserve.workload.scripts import Call, Script
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import ProgramSurvey


def waits(found):
    return [call.delay_ns / 1e9 for call in found]


def weka_call(t, tokens, first_id=1, **more):
    ids = list(range(first_id, first_id + tokens // 64))
    return {"t": t, "in": tokens, "out": 100, "hash_ids": ids, "api_time": 1.0} | more


def weka(folder, requests, name="a.json", system=30):
    session = {"id": "s", "block_size": 64, "tool_tokens": 100, "system_tokens": system, "requests": requests}
    return write(folder, json.dumps(session, indent=1), name)


def test_weka_files_share_only_what_they_declare(tmp_path):
    for name, system in (("a", 30), ("b", 30), ("c", 40)):
        weka(tmp_path, [weka_call(0, 1000), weka_call(5, 2000)], name, system)
    a, b, c = (calls(first)[1] for first in load(tmp_path))
    assert (in_common(a, b), in_common(a, c)) == (130, 100)
    assert len(load(tmp_path, limit=2)) == 2


def test_a_weka_context_holds_the_last_answer_and_can_shrink(tmp_path):
    trace = weka(tmp_path, [weka_call(0, 10_000), weka_call(5, 50_000), weka_call(9, 8000)])
    assert hits(calls(load(trace)[0])) == [0, 10_100, 8000]
    assert simulated({"trace": trace})["total_input_tokens"] == 68_000


def test_weka_subagents_are_not_counted_twice(tmp_path):
    def subagent(end, first_id):
        inner = [weka_call(0, 640, first_id), weka_call(end - 3, 900, first_id, think_time=end - 4)]
        return {"type": "subagent", "t": end, "duration_ms": (end - 2) * 1000, "requests": inner}

    trace = weka(tmp_path, [weka_call(0, 640), subagent(10, 100), subagent(20, 200), weka_call(23, 900, think_time=22)])
    found = calls(load(trace)[0])
    assert (waits(found), found[-1].waits_for) == ([0, 1, 1, 6, 16, 3], 3)
    assert hits(found) == [0, 0, 0, 740, 740, 740]
    assert waits(calls(load(trace, speedup=2)[0]))[-1] == 1.5
    assert simulated({"trace": trace}, 10_000)["mean_task_ms"] == pytest.approx(24_000, abs=200)


def test_aiperf_turns_list_only_new_tokens(tmp_path):
    def later(name, tokens):
        return {"session_id": name, "input_length": tokens, "output_length": 1, "delay": 1500.5}

    firsts = [mooncake(0, 10_000, [0, *range(at, at + 19)]) | {"session_id": at} for at in (1, 100)]
    trace = write_jsonl(tmp_path, [*firsts, later(1, 50_000), later(100, 5), later(1, 8000)])
    a, b = load(trace, rate=2, burstiness="inf")
    assert [call.input_tokens for call in calls(a)] == [10_000, 60_001, 68_002]
    assert (hits(calls(a)), waits(calls(b))) == ([0, 10_001, 60_002], [0, 1.5005])
    assert (in_common(a, b), b.arrival_ns) == (512, 500_000_000)
    assert simulated({"trace": trace, "concurrency": 1})["duration"] > 4.5 > simulated({"trace": trace})["duration"]


def test_bailian_turns_wait_for_their_parent(tmp_path):
    rows = [(2, 1, 4.0, 64, [1, 2, 8, 9]), (1, -1, 1.0, 40, [1, 2, 3]), (3, 1, 6.0, 64, [1, 2, 5, 6])]
    rows.append((4, 77, 2.0, 20, [1, 7]))
    records = [{"chat_id": a, "parent_chat_id": b} | mooncake(t, size, ids, 10) for a, b, t, size, ids in rows]
    first, other = load(write_jsonl(tmp_path, records))
    assert [call.arrival_ns / 1e9 for call in calls(first)] == [0, 3, 5]
    assert hits([*calls(first), other]) == [0, 50, 32, 16]
    assert len(load(tmp_path, chain_turns=False)) == 4
    records[1]["parent_chat_id"] = 2
    with pytest.raises(InputError, match="own ancestor"):
        opened(write_jsonl(tmp_path, records))


def test_sharegpt_has_a_call_for_each_answer(tmp_path):
    turns = [("system", 8), ("human", 40), ("gpt", 20), ("human", 4), ("gpt", 8), ("human", 4)]
    trace = write(tmp_path, json.dumps([{"conversations": [{"from": a, "value": "x" * b} for a, b in turns]}]))
    found = calls(load(trace, rate=1)[0])
    assert ([(call.input_tokens, call.output_tokens) for call in found], hits(found)) == ([(12, 5), (18, 2)], [0, 17])


@pytest.mark.parametrize(("answer", "hit"), [(None, 5), ([4, 5], 5), ([8, 8], 3)])
def test_llmservingsim_waits_after_a_call(tmp_path, answer, hit):
    turns = [{"input_toks": 3, "output_toks": 2, "tool_duration_ns": 7e9}, {"input_toks": 6, "output_toks": 1}]
    if answer:
        turns[0] |= {"input_tok_ids": [1, 2, 3], "output_tok_ids": answer}
        turns[1] |= {"input_tok_ids": [1, 2, 3, 4, 5, 6]}
    single = {"input_toks": 3, "output_toks": 2, "arrival_time_ns": 5}
    alone, first = load(write_jsonl(tmp_path, [{"arrival_time_ns": 9, "sub_requests": turns}, single]))
    assert (alone.arrival_ns, first.arrival_ns, waits(calls(first)), hits(calls(first))) == (0, 4, [0, 7], [0, hit])


def spans(otlp):
    talks = [(0, 2, ["q" * 40], "a" * 40), (1, 3, ["r" * 40], "b" * 40), (7, 8, ["q" * 40, "a" * 40, "b" * 40], "c")]
    found = []
    for start, end, texts, answer in talks:
        messages = json.dumps([{"role": "user", "content": text} for text in texts])
        keys = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": messages, "gen_ai.output.text": answer}
        if otlp:
            pairs = [{"key": key, "value": {"stringValue": value}} for key, value in keys.items()]
            pairs.append({"key": "gen_ai.usage.input_tokens", "value": {"intValue": str(10 * len(texts))}})
            times = {"startTimeUnixNano": str(start * 10**9), "endTimeUnixNano": str(end * 10**9)}
            found.append({"traceId": "t", "attributes": pairs} | times)
        else:
            times = {"start_time": f"2026-01-01T00:00:0{start}", "end_time": f"2026-01-01T00:00:0{end}+00:00"}
            found.append({"trace_id": "t", "parent_span_id": None, "attributes": keys} | times)
    found.append({"attributes": {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 50}})
    return {"resourceSpans": [{"scopeSpans": [{"spans": found}]}]} if otlp else {"spans": found}


@pytest.mark.parametrize("otlp", [False, True])
def test_spans_join_by_their_text(tmp_path, otlp):
    trace = write(tmp_path, json.dumps(spans(otlp), indent=1))
    a, b = load(trace)
    (join,) = a.followers
    assert (b.followers, b.arrival_ns, join.delay_ns, hits([a, b, join])) == ([join], 10**9, 4 * 10**9, [0, 0, 20])
    for keys in ({}, {"concurrency": 1}):
        summary = simulated({"trace": trace} | keys)
        assert (summary["completed"], summary["completed_tasks"]) == (3, 1)


def test_a_log_chains_its_turns_when_asked(tmp_path):
    trace = write(tmp_path, "t_s,took_ms,in,out,who\n0,2000,10,5,a\n1,500,9,1,\n5,1000,20,5,a\n")
    columns = {"arrival": "t_s", "duration": "took_ms", "input": "in", "output": "out", "session": "who"}
    first, other = load(trace, columns=columns, chain_turns=True)
    assert (waits(calls(first)), hits(calls(first)), other.arrival_ns) == ([0, 3], [0, 15], 10**9)
    del columns["session"]
    with pytest.raises(InputError, match=r"needs columns\.session"):
        opened(trace, columns=columns, chain_turns=True)


def test_a_large_trace_is_read_as_it_is_taken():
    read = []

    def scripts():
        for at in range(9000):
            read.append(at)
            yield Script(str(at), [Call(5, 5, at ^ 1)])

    programs = Programs(msgspec.convert({"trace": "t"}, WorkloadSpec), 0, ProgramSurvey("t", scripts, 0), 0, Support())
    firsts = programs.take()
    assert len(read) < 9000 + 3000
    assert [first.arrival_ns for first in firsts + drain(programs)] == list(range(9000))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"block_size": 64, "requests": []}, "holds no calls"),
        ({"block_size": 64, "requests": [{"t": 0, "in": "many", "out": 1}]}, r"line 1.*requests\[0\]\.in"),
        ({"block_size": 64, "requests": [weka_call(0, 640) | {"in": 6400}]}, "do not fit"),
        ({"sub_requests": [{"input_toks": 1}]}, "output_toks"),
        ({"spans": [{"attributes": {"gen_ai.usage.input_tokens": 5}}]}, "start_time is missing"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        opened(write_jsonl(tmp_path, [record]))


def test_a_duration_that_may_have_a_thousands_point_is_refused(tmp_path):
    columns = {"arrival": "t_s", "duration": "took_ms", "input": "in", "output": "out", "session": "who"}
    with pytest.raises(InputError, match="may mark thousands"):
        opened(write(tmp_path, "t_s;took_ms;in;out;who\n0;2.000;10;5;a\n"), columns=columns, chain_turns=True)
