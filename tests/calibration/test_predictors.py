import json
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dryserve import simulate
from dryserve.cost.base import Batch
from dryserve.cost.replay import ReplayCost
from dryserve.cost.steps import Shape, read_steps
from dryserve.deployment.deploy import deploy
from dryserve.errors import InputError
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

MS = 10**9
WORKLOAD = {"requests": 30, "rate": 20, "input_tokens": {"min": 50, "max": 900}, "output_tokens": {"min": 5, "max": 99}}
SCENARIO = {"gpu": "h100-sxm", "serve": "vllm serve Qwen/Qwen3-8B", "workload": WORKLOAD}
HEADER = "decodes,decode_context,prefills,prefill_tokens,prefill_context,ms\n"
CSV = HEADER + "2,200,0,0,0,10\n2,1200,0,0,0,15\n2,1200,0,0,0,12\n2,1200,0,0,0,11\n2,200,1,512,600,40.5\n"
needs_tables = pytest.mark.skipif(find_spec("aiconfigurator_core") is None, reason="needs the aiconfigurator extra")


def batch(*requests):
    made = Batch(0)
    for new, context in requests:
        made.add(new, context)
    return made


def cost_of(**keys):
    return deploy(load_scenario(SCENARIO | keys)).cost


physical = cache(cost_of)


def table(text=CSV):
    Path("steps.csv").write_text(text)
    return {"steps": "steps.csv"}


def test_a_measured_shape_takes_its_median_and_others_lie_between(write):
    cost = cost_of(predictor=table())
    assert cost.gpu_time(batch((1, 50), (1, 150)))[0] == 10 * MS
    assert cost.gpu_time(batch((1, 600), (1, 600)))[0] == 12 * MS
    assert cost.gpu_time(batch((1, 350), (1, 350))) == (11 * MS, 4 * MS // 1000, 250)
    assert cost.gpu_time(batch((1, 100), (1, 100), (512, 600)))[0] == 40.5 * MS


def test_other_shapes_follow_the_physical_model_as_the_rows_correct_it():
    rows = {Shape(n, 500 * n, 0, 0, 0): 3 * physical().gpu_time(batch(*[(1, 500)] * n))[0] / MS for n in (1, 8, 64)}
    for other in (batch(*[(1, 1024)] * 20), batch((700, 900), (1, 30))):
        expected = 3 * physical().gpu_time(other)[0]
        assert ReplayCost(physical(), rows).gpu_time(other)[0] == pytest.approx(expected, rel=0.01)


def test_the_host_keeps_its_times(write):
    cost, some = cost_of(predictor=table()), batch((1, 9), (40, 40))
    assert cost.host_time(some) == physical().host_time(some) > 0
    assert cost.intake_time(900, 3) == physical().intake_time(900, 3)


@given(
    st.dictionaries(st.tuples(st.integers(1, 3), st.integers(3, 400)), st.floats(0.5, 50), min_size=1),
    st.lists(st.integers(1, 150), min_size=1, max_size=4),
)
def test_a_piece_is_exactly_affine(rows, contexts):
    cost = ReplayCost(physical(), {Shape(*totals, 0, 0, 0): ms for totals, ms in rows.items()})
    first, slope, steps = cost.gpu_time(batch(*((1, context) for context in contexts)))
    assert first > 0 and slope >= 0 and steps >= 1
    for step in {min(1, steps - 1), steps // 2, steps - 1}:
        assert cost.gpu_time(batch(*((1, context + step) for context in contexts)))[0] == first + step * slope


@pytest.mark.parametrize("kind", ["steps", pytest.param("aiconfigurator", marks=needs_tables)])
def test_spans_equal_single_steps(write, kind):
    scenario = load_scenario(SCENARIO | {"predictor": table() if kind == "steps" else kind})
    deployment = deploy(scenario)
    spanned, stepped = (run(scenario, spans=spans, deployment=deployment).requests() for spans in (True, False))
    assert spanned == stepped != simulate(SCENARIO).requests()


def test_every_form_of_a_table_reads_alike(write):
    expected = {Shape(2, 200, 0, 0, 0): 10, Shape(2, 200, 1, 512, 600): 40.5}
    rows = [{"decodes": 2, "decode_context": 200, "ms": 10}, Shape(2, 200, 1, 512, 600)._asdict() | {"ms": 40.5}]
    assert read_steps(write("steps.jsonl", *rows)) == expected
    table(HEADER.upper().replace(",", ";") + "2;200;;;;10\n\n2;200;1;512;600;40,5\n")
    assert read_steps("steps.csv") == expected
    replay_map = {"[[1, 49], [1, 149]]": 0.01, "[[1, 99], [1, 99], [512, 88]]": 0.0405}
    assert read_steps(write("map.json", replay_map)) == pytest.approx(expected)
    Path("map.json").write_text(json.dumps(replay_map, indent=1))
    assert read_steps("map.json") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER, "holds no steps"),
        ("decodes,decode_context,seconds\n1,5,1\n", "no column ms"),
        (HEADER + "1,5,0,0,0,1\n1,5,0,0,0,fast\n", "line 3: ms"),
        (HEADER + "1,5,0,0,0,0\n", "line 2: a step must take more than 0"),
        (HEADER + "4,2,0,0,0,1\n", "line 2: decode_context"),
        (HEADER + "0,0,1,100,50,1\n", "line 2: prefill_context"),
        (HEADER + "1,5,0,100,100,1\n", "line 2: prefills must count"),
        ('{"[[0, 1]]": 1}', "pairs"),
    ],
)
def test_a_bad_table_is_refused(write, text, message):
    with pytest.raises(InputError, match=message):
        cost_of(predictor=table(text))


def test_what_aiconfigurator_lacks_is_named(monkeypatch):
    with pytest.raises(InputError, match="no tables for mi300x"):
        cost_of(predictor="aiconfigurator", gpu="mi300x")
    monkeypatch.setitem(sys.modules, "aiconfigurator_core.sdk", None)
    with pytest.raises(InputError, match=r"dryserve\[aiconfigurator\]"):
        cost_of(predictor="aiconfigurator")


@needs_tables
def test_steps_take_what_aiconfigurator_says():
    from aiconfigurator_core.sdk import EngineHandle

    theirs = EngineHandle.compile("Qwen/Qwen3-8B", "h100_sxm", "vllm", tp_size=2)
    ours = cost_of(predictor="aiconfigurator", serve="vllm serve Qwen/Qwen3-8B -tp 2")
    for requests, ms in [
        ([(1, 1024)] * 32, theirs.predict_decode_latency(32, 1023, 2)),
        ([(1024, 3072)] * 2, theirs.predict_prefill_latency(2, 3072, 2048)),
        ([(1, 1024)] * 32 + [(1024, 1024)], theirs.mixed_step_latency(1024, 32, 1024, 2)),
    ]:
        assert ours.gpu_time(batch(*requests))[0] / MS == pytest.approx(ms, rel=0.002)


@needs_tables
def test_precision_reaches_aiconfigurator():
    commands = [f"vllm serve Qwen/Qwen3-8B {flag}" for flag in ("", "--quantization fp8", "--kv-cache-dtype fp8")]
    full = batch(*[(1, 4096)] * 16)
    plain, *smaller = (cost_of(predictor="aiconfigurator", serve=serve).gpu_time(full)[0] for serve in commands)
    assert max(smaller) < 0.95 * plain


@needs_tables
def test_a_built_in_model_is_priced_like_the_config_that_aiconfigurator_ships():
    names = ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B-Instruct-2507")  # it ships only the first
    mixed = batch(*[(1, 2000)] * 16, (500, 900))
    shipped, ours = (
        cost_of(predictor="aiconfigurator", gpu="h200", serve=f"vllm serve {name}").gpu_time(mixed) for name in names
    )
    assert shipped == ours
