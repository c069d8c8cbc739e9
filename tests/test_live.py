"""The simulation behind the HTTP server."""

import gc
import json
import tracemalloc
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dryserve
from dryserve.live import Ask, Live
from dryserve.metrics.results import STATUSES
from dryserve.scenario.load import load_scenario
from dryserve.units import MS, NEVER, SECOND
from dryserve.workload.tokens import TokenTree

VLLM = "vllm serve Qwen/Qwen3-8B --max-model-len 1000"
SGLANG = "sglang serve --model-path Qwen/Qwen3-8B --context-length 1000"
FILLER = range(5000, 6000)
engines = pytest.mark.parametrize("serve", [VLLM, SGLANG])
SPREAD = {"node": {"gpus": 1, "nics": 1}, "network": {"model": "flow"}, "prefill": {"replicas": 1}}


def start(serve=VLLM, keep=True, **keys):
    return Live(load_scenario({"gpu": "h100-sxm", "serve": serve} | keys), FILLER, keep)


def submit(live, now, prompt, max_tokens, **more):
    return live.submit(now, Ask(prompt=list(prompt), max_tokens=max_tokens, **more))


def drain(live):
    """The time and the tokens so far at each piece of news."""
    news = []
    while (now := live.next_event()) < NEVER:
        news += [(now, call.sent) for call in live.advance(now)]
    return news


@engines
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("keys", [{}, {"replicas": 2, "router": "cache-aware"}])
def test_a_request_keeps_its_time_while_it_is_tokenized(serve, samples, keys):
    def times(late):
        live = start(serve, **keys)
        calls = [submit(live, 0, range(10), 50)]
        live.advance(100 * MS + late)
        calls.append(submit(live, 100 * MS, range(900), 5, samples=samples))
        drain(live)
        return [(call.outcome.arrived_at, call.outcome.first_token_at, call.ended_at) for call in calls]

    assert times(10 * MS) == times(0)
    arrived_at, first_token_at, _ = times(SECOND)[1]
    assert SECOND < arrived_at < 1100 * MS < first_token_at


def test_tokens_go_out_as_each_step_ends():
    live = start(VLLM + " --no-async-scheduling", step_time={"base_us": 1000})
    call = submit(live, 7 * SECOND, range(10), 3)
    assert drain(live) == [(7 * SECOND + step * MS, step) for step in (1, 2, 3)]
    assert (STATUSES[call.status], call.stopped, len(call.answer)) == ("completed", False, 3)


@engines
@pytest.mark.parametrize("keys", [{}, {"replicas": 2, "router": "least-loaded"}, {"prefill": {"replicas": 1}}, SPREAD])
def test_it_gives_the_result_of_a_run_on_the_same_requests(serve, keys, tmp_path):
    random = Random(1)
    rows = [(7 * index, random.randint(1, 500), random.randint(1, 30)) for index in range(40)]
    serve += " --tensor-parallel-size 2"
    live = start(serve, **keys)
    for index, (at_ms, prompt, answer) in enumerate(rows):
        submit(live, SECOND + at_ms * MS, [index] * prompt, answer)
    drain(live)
    trace = tmp_path / "trace.jsonl"
    names = ("timestamp", "input_length", "output_length")
    trace.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    scenario = {"gpu": "h100-sxm", "serve": serve, "workload": {"trace": str(trace), "time_unit": "ms"}}
    served, run = live.finish(0), dryserve.simulate(scenario | keys)
    for name in ("duration", "mean_ttft_ms", "p99_e2e_latency_ms", "mean_itl_ms", "total_output_tokens"):
        assert served.summary[name] == pytest.approx(run.summary[name], rel=1e-9)


@engines
def test_an_answer_that_is_sent_back_hits_unless_the_cache_was_flushed_or_is_salted(serve):
    live = start(serve)

    def ask(prompt, **options):
        call = submit(live, 0, prompt, 65, **options)
        drain(live)
        return call

    first = ask(range(64))
    turn = [*range(64), *first.answer, 1, 2]
    assert ask(turn).outcome.cached_tokens == 128
    again = ask(range(64))
    assert again.answer != first.answer
    assert again.outcome.cached_tokens >= 48
    assert ask(turn, salt="a").outcome.cached_tokens == 0
    live.flush()
    assert ask(turn).outcome.cached_tokens == 0


@engines
@pytest.mark.parametrize("keys", [{}, {"prefill": {"replicas": 1}}, SPREAD])
@pytest.mark.parametrize("at_ms", [0, 5, 100])
def test_a_cancelled_request_ends_and_frees_its_memory(serve, keys, at_ms):
    live = start(serve, **keys)
    call = submit(live, 0, range(500), 400)
    live.cancel(call, at_ms * MS)
    drain(live)
    assert STATUSES[call.status] == "cancelled"
    assert call.sent < 20
    assert live.load() == (0, 0, 0)


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("keys", [{}, {"prefill": {"replicas": 2}}])
def test_of_several_replicas_the_right_one_cancels(keys, samples):
    live = start(replicas=3, **keys)
    calls = [submit(live, 0, [index] * 9, 50, samples=samples) for index in range(3)]
    live.cancel(calls[1], 100 * MS)
    drain(live)
    assert [(STATUSES[call.status], call.sent == 50) for call in calls[1:]] == [
        ("cancelled", False),
        ("completed", True),
    ]


def test_an_answer_stops_by_itself_as_the_workload_says():
    live = start(workload={"requests": 1, "input_tokens": 1, "output_tokens": 5})
    calls = [submit(live, 0, [1], 9), submit(live, 0, [1], 9, ignore_eos=True), submit(live, 0, [1], 3)]
    calls += [submit(start(), 0, [1], None), submit(live, 0, range(1000), 1)]
    drain(live)
    assert [(call.sent, call.stopped) for call in calls[:3]] == [(5, True), (9, False), (3, False)]
    assert (len(calls[3].answer), STATUSES[calls[4].status]) == (256, "too-long")


@engines
def test_memory_stays_flat_without_results(serve):
    live, random = start(serve, False, kv_tokens=2000), Random(0)

    def grown(requests):
        for _ in range(requests):
            submit(live, 0, [random.randrange(5), *random.choices(range(99), k=99)], 3)
            drain(live)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    grown(7000)  # the report's log of the first steps fills up
    tracemalloc.start()
    try:
        before = grown(300)
        assert grown(1000) - before < 30_000
    finally:
        tracemalloc.stop()


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(-1, 5)), max_size=12))
def test_texts_share_runs_exactly_where_they_share_tokens(prompts):
    tree, texts = TokenTree(FILLER[:50], 10**6, Random(0)), []
    for own, earlier in prompts:
        prompt = (texts[earlier][1] if 0 <= earlier < len(texts) else []) + own
        run, answer = tree.add(prompt, 3)
        texts.append((run, prompt + answer))
    for run, tokens in texts:
        for other, theirs in texts:
            for at in range(min(len(tokens), len(theirs))):
                assert (run.at(at) is other.at(at)) == (tokens[: at + 1] == theirs[: at + 1])
