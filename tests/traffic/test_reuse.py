import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dryserve
from dryserve.traffic.describe import describe
from dryserve.traffic.reuse import Curve, Reuse
from dryserve.workload.open import open_traffic
from dryserve.workload.request import Run
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.texts import branch


@st.composite
def requests(draw):
    texts, calls = [Run()], []
    for _ in range(draw(st.integers(1, 20))):
        text = draw(st.sampled_from(texts))
        if draw(st.booleans()):
            texts.append(text := branch(text, draw(st.integers(0, 12))))
        calls.append((text, draw(st.integers(1, 14)), draw(st.integers(1, 4))))
    return calls


def naive_hits(calls, size):
    cache, hits = [], 0
    for text, prompt, answer in calls:
        tokens = [(text.at(at), at) for at in range(prompt + answer)]
        hits += next((at for at in range(prompt) if tokens[at] not in cache), prompt)
        cache = list(dict.fromkeys(tokens + cache))[:size]
    return hits


@given(requests())
def test_curve_equals_a_naive_lru(calls):
    reuse = Reuse()
    for call in calls:
        reuse.add(*call)
    curve = Curve(reuse)
    for size in (0, 1, 2, 5, 9, 14, 23, 40):
        assert curve.hits(size) == naive_hits(calls, size)
    assert curve.unlimited == curve.hits(curve.enough) == naive_hits(calls, 1000)
    size = curve.size_for(90)
    assert curve.hits(size) >= 0.9 * curve.unlimited
    assert size == 0 or curve.hits(size - 1) < 0.9 * curve.unlimited


@pytest.mark.parametrize(
    ("serve", "tolerance"),
    [
        ("vllm serve Qwen/Qwen3-8B --max-model-len 2048", 0.02),
        ("python -m sglang.launch_server --model-path Qwen/Qwen3-8B --context-length 2048", 0.04),
    ],
)
def test_curve_predicts_a_lightly_loaded_server(tmp_path, serve, tolerance):
    draw, lengths, rows = random.Random(0), {}, ["at_s,in,out,chat"]
    for at in range(500):
        chat = draw.randrange(at // 10, at // 10 + 20)
        prompt = lengths.get(chat, 200) + draw.randrange(10, 50)
        lengths[chat] = prompt + 20
        rows.append(f"{at},{prompt},20,{chat}")
    (tmp_path / "log.csv").write_text("\n".join(rows))
    columns = {"arrival": "at_s", "input": "in", "output": "out", "session": "chat"}
    workload = {"trace": str(tmp_path / "log.csv"), "columns": columns}
    curve = describe(open_traffic(WorkloadSpec(**workload), 0))["cache"]["curve"]
    rates = {point["tokens"]: point["hit_rate"] for point in curve}
    assert rates[4096] + 0.3 < rates[16384]
    for size in (4096, 8192, 16384):
        summary = dryserve.simulate(
            {"gpu": "h100-sxm", "serve": serve, "kv_tokens": size, "workload": workload}
        ).summary
        assert summary["cache_hit_rate"] == pytest.approx(rates[size], abs=tolerance)


def test_mooncake(shared):
    spec = WorkloadSpec(trace=str(shared / "traces" / "mooncake_conversation.jsonl"))
    assert describe(open_traffic(spec, 0))["cache"]["unlimited_hit_rate"] == 54_098_411 / 144_793_823
