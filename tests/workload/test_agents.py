import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workload.support import calls, hits, in_common, load, simulated, write

from dryserve.errors import InputError
from dryserve.scenario.load import load_scenario

ONE = {"programs": 1, "message_tokens": 32, "answer_tokens": 16}
BASE = {"gpu": "h100-sxm", "serve": "vllm serve Qwen/Qwen3-8B"}


def test_turns_and_tools_grow_one_context():
    keys = {"system_tokens": 100, "turns": 2, "think_s": 7, "tool_calls": 1, "tool_s": 2, "tool_result_tokens": 50}
    found = calls(load(agents=ONE | keys)[0])
    assert [(call.input_tokens, call.delay_ns / 1e9) for call in found] == [(132, 0), (198, 2), (246, 7), (312, 2)]
    assert hits(found) == [0, 148, 214, 262]


def test_subagents_fork_and_join():
    keys = {"tool_calls": 1, "subagent_share": 1, "subagents": 3, "subagent_tool_calls": 0}
    first, *subagents, join = calls(load(agents=ONE | keys | {"subagent_system_tokens": 20})[0])
    assert first.followers == subagents
    assert (join.waits_for, join.input_tokens) == (3, 48 + 3 * 16)
    assert (in_common(*subagents[:2]), in_common(first, subagents[0])) == (20, 0)


def test_compaction_keeps_only_the_system_prompt():
    found = calls(load(agents=ONE | {"system_tokens": 10, "turns": 4, "context_tokens": 170, "summary_tokens": 9})[0])
    assert [call.input_tokens for call in found] == [42, 90, 138, 154, 51]
    assert (found[3].output_tokens, hits(found)[-1]) == (9, 10)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 99), st.integers(104, 9000))
def test_every_call_fits_and_is_reached(seed, context):
    keys = {"programs": 3, "turns": 3, "tool_calls": 4, "subagent_share": 0.3, "system_tokens": 100}
    for first in load(agents=keys | {"context_tokens": context, "answer_tokens": {"min": 1, "max": 900}}, seed=seed):
        found = calls(first)
        assert len(found) == first.program.calls
        assert max(call.input_tokens + call.output_tokens for call in found) <= context
        assert len({(call.text, call.input_tokens) for call in found}) == len(found)


def test_the_daily_rhythm_keeps_the_mean_rate():
    firsts = load(agents={"duration_s": 86400, "rate": 0.02, "daily_swing": 1, "peak_hour": 6})
    hours = [first.arrival_ns / 3600e9 for first in firsts]
    assert (len(hours), hours) == (1728, sorted(hours))
    assert hours[-1] < 24
    assert sum(hour < 12 for hour in hours) / 1728 == pytest.approx(0.818, abs=0.03)  # 1/2 + 1/pi


def test_programs_share_one_of_the_system_prompts():
    assert hits(load(agents=ONE | {"programs": 40, "system_prompts": 3, "system_tokens": 64})).count(0) == 3


def test_a_slow_server_delays_what_follows_and_the_last_answer_is_hit():
    workload = {"agents": ONE | {"turns": 2, "think_s": 1, "answer_tokens": 33}}
    fast, slow = simulated(workload, 1000), simulated(workload, 11_000)
    assert slow["mean_task_ms"] - fast["mean_task_ms"] == pytest.approx(2 * 33 * 10, abs=25)
    assert fast["cache_hit_rate"] == pytest.approx(64 / (32 + 97))


@pytest.mark.parametrize("name", ["chat", "rag", "Coding_Agent"])
def test_presets_run_by_name_and_take_overrides(name):
    summary = simulated(name, overrides={"workload.agents.programs": 2})
    assert (summary["completed_tasks"], summary["rejected"]) == (2, 0)
    short, long = (load_scenario(BASE | {"workload": written}).workload for written in (name, {"agents": name}))
    assert short == long


def test_classes_have_their_own_streams_and_slos():
    web = {"agents": ONE | {"programs": 5, "answer_tokens": {"min": 2, "max": 90}}, "slo": {"ttft_ms": 1e-3}}
    alone = simulated({"classes": {"Web-Chat": web}})["classes"]["Web-Chat"]
    mixed = simulated({"classes": {"b": web | {"slo": {"ttft_ms": 1e6}}, "Web-Chat": web}})["classes"]
    assert alone["total_output_tokens"] == mixed["Web-Chat"]["total_output_tokens"] != mixed["b"]["total_output_tokens"]
    assert [one["slo_attainment"] for one in mixed.values()] == [1, 0]


def test_a_class_column_takes_priorities_and_slos(tmp_path):
    trace = write(tmp_path, "t_s,in,out,tier\n0,9,1,free\n1,9,1,Paid\n2,9,1,\n3,9,1,Paid\n")
    keys = {"columns": {"arrival": "t_s", "input": "in", "output": "out", "class": "tier"}}
    keys["classes"] = {"Paid": {"priority": -2, "slo": {"ttft_ms": 1e6}}}
    assert [(one.group, one.priority) for one in load(trace, **keys)] == [(1, 0), (0, -2), (2, 0), (0, -2)]
    classes = simulated(keys | {"trace": trace})["classes"]
    assert {name: one["completed"] for name, one in classes.items()} == {"Paid": 2, "free": 1, "unclassified": 1}
    with pytest.raises(InputError, match="no row is of the class pad"):
        load(trace, **keys | {"classes": {"pad": {"priority": 1}}})


def test_a_class_trace_is_beside_its_scenario(tmp_path):
    text = "gpu: h100-sxm\nserve: vllm serve Qwen/Qwen3-8B\nworkload:\n  classes:\n    A: {trace: a.csv}\n    B: rag\n"
    classes = load_scenario(write(tmp_path, text, "s.yaml")).workload.classes
    assert (classes["A"].trace, classes["B"].agents.preset) == (str(tmp_path / "a.csv"), "rag")


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("chatt", "must be chat or rag"),
        ({"agents": {"turns": 2}}, "programs or duration_s"),
        ({"agents": {"duration_s": 9}}, "needs a finite rate"),
        ({"classes": {"a": {"agents": "chat", "slo": {"attainment": 2}}}}, r"classes\.a\.slo\.attainment must be"),
        ({"classes": {"a": {"agents": "chat", "slo": {"ttft": 2}}}}, "unknown key"),
        ({"classes": {"a": {"priority": 1}}}, "needs a trace"),
        ({"classes": {"a": "chat"}, "rate": 1}, "move it into a class"),
    ],
)
def test_bad_keys_are_named(workload, message):
    with pytest.raises(InputError, match=message):
        load_scenario(BASE | {"workload": workload})
