import json
import random

import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

import dryserve
from dryserve.cli.main import main

BUCKETS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000]
# Prompt and answer histograms, then the counters of hits and of what they are a share of.
NAMES = {
    "vllm": ("request_prompt_tokens", "request_generation_tokens", "prefix_cache_hits", "prefix_cache_queries"),
    "sglang": ("prompt_tokens_histogram", "generation_tokens_histogram", "cached_tokens", "prompt_tokens"),
}
SERVE = {"vllm": "vllm serve Qwen/Qwen3-8B", "sglang": "python -m sglang.launch_server --model-path Qwen/Qwen3-8B"}


def live_scrapes(engine, hit_rate):
    """Between the two, a pair of engines serves 3,000 requests unlike those before."""
    registry, draw = CollectorRegistry(), random.Random(0)
    names = [f"{engine}:{name}" for name in NAMES[engine]]
    prompts, answers = (Histogram(name, "", ["engine"], registry=registry, buckets=BUCKETS) for name in names[:2])
    hits, queries = (Counter(name, "", ["engine"], registry=registry) for name in names[2:])
    for count, median in ((200, 50), (3000, 1000)):
        for at in range(count):
            prompt = round(median * draw.lognormvariate(0, 0.7))
            prompts.labels(at % 2).observe(prompt)
            answers.labels(at % 2).observe(draw.randint(20, 180))
            hits.labels(at % 2).inc(prompt * hit_rate)
            queries.labels(at % 2).inc(prompt)
        yield generate_latest(registry).decode()


def counters(requests, start=None, at=None, labels=("",), prefix="sglang:"):
    rates = {"num_requests": 1, "prompt_tokens": 100, "generation_tokens": 10, "cached_tokens": 25}
    stamp = f" {(1_700_000_000 + at) * 1000}" if at is not None else ""
    lines = [
        f"{prefix}{name}_total{{{one}}} {requests * each}{stamp}" for name, each in rates.items() for one in labels
    ]
    return "\n".join([*lines, "" if start is None else f"process_start_time_seconds {1_700_000_000 + start}"])


@pytest.fixture
def trace(tmp_path, capsys):
    def call(before, after, *words):
        paths = [tmp_path / "before", tmp_path / "after"]
        for path, text in zip(paths, (before, after), strict=True):
            path.write_bytes(text.encode())
        status = main(["trace", *map(str, (*paths, *words)), "--json"])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return call


@pytest.mark.parametrize(("engine", "hit_rate"), [("vllm", 0.4), ("sglang", 0.9)])
def test_the_written_workload_gives_back_the_scrapes(trace, tmp_path, engine, hit_rate):
    out = tmp_path / "workload.yaml"
    seen = trace(*live_scrapes(engine, hit_rate), "--seconds", 600, "--out", out)
    assert seen["mean_input_tokens"] == pytest.approx(1278, rel=0.03)
    narrowed = any("narrowed" in note for note in seen["notes"])
    assert narrowed == (hit_rate == 0.9)
    assert narrowed or seen["workload"]["input_tokens"]["sigma"] == pytest.approx(0.7, abs=0.05)
    summary = dryserve.simulate(out, {"gpu": "h100-sxm", "serve": SERVE[engine]}).summary
    assert summary["request_throughput"] == pytest.approx(5, rel=0.01)
    for side in ("input", "output"):
        mean = summary[f"total_{side}_tokens"] / summary["completed"]
        assert mean == pytest.approx(seen[f"mean_{side}_tokens"], rel=0.02)
    assert summary["cache_hit_rate"] == pytest.approx(hit_rate, abs=0.015)


def dated(text, minute):
    return f"HTTP/1.1 200 OK\r\ndate: Mon, 04 Jan 2027 10:{minute:02}:00 GMT\r\n\r\n{text}"


def ranks(*labels):
    return counters(10, at=0, labels=labels), counters(130, at=60, labels=labels)


@pytest.mark.parametrize(
    ("before", "after", "words", "rate"),
    [
        (counters(10, at=0), counters(130, at=60), [], 2),
        (counters(10, at=0), counters(130, at=60), ["--seconds", 30], 4),
        (counters(10, at=0, prefix="sglang_"), counters(130, at=60, prefix="sglang_"), [], 2),
        (dated(counters(10), 0), dated(counters(130), 1), [], 2),
        (dated(counters(130), 1), dated(counters(10), 0), [], 2),
        (counters(130, start=0), counters(10, start=0), ["--seconds", 60], 2),
        (counters(10, start=0, at=50), counters(120, start=100, at=160), [], 2),
        (counters(120, start=100, at=160), counters(900, start=0, at=50), [], 2),
        (*ranks('tp_rank="0"', 'tp_rank="1"'), [], 2),
        (*ranks('dp_rank="0",tp_rank="0"', 'dp_rank="1",tp_rank="1"'), [], 4),
        (*ranks('engine_type="prefill"', 'engine_type="decode"'), [], 2),
    ],
)
def test_times_restarts_and_ranks(trace, before, after, words, rate):
    workload = trace(before, after, *words)["workload"]
    lengths = {"input_tokens": 100, "output_tokens": 10, "shared_prefix": {"tokens": 25}}
    assert workload == {"requests": 10_000, "rate": rate} | lengths


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (counters(10), counters(130), "--seconds"),
        (counters(130), counters(10), "swapped"),
        (counters(10, start=0), counters(130, start=99), "restarted"),
        (counters(10, at=0), counters(10, at=60), "No request finished"),
        (counters(10), counters(20) + counters(30), "after:5: this series came before"),
        (counters(10), 'sglang:num_requests_total{a="b"} NaN', "after:1:"),
        (counters(10), 'sglang:num_requests_total{a="b', "after:1:"),
        (counters(10), counters(20, prefix="vllm:"), "no series in common"),
        (counters(10), "a,b\n1,2\n", "no request counters"),
    ],
)
def test_refusals(trace, before, after, message):
    assert message in trace(before, after)


def test_out_replaces_only_its_own_file(trace, tmp_path):
    out, scrapes = tmp_path / "new" / "workload.yaml", ranks("")
    assert trace(*scrapes, "--out", out) == trace(*scrapes, "--out", out)
    out.write_text(edited := out.read_text() + "gpu: h100-sxm\n")
    assert "holds something else" in trace(*scrapes, "--out", out)
    assert out.read_text() == edited
