from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve.catalog.architecture import describe_model
from dryserve.catalog.hardware import find_gpu, find_node
from dryserve.catalog.sources import find_config
from dryserve.cost.base import Batch
from dryserve.cost.physical import Curve
from dryserve.cost.roofline import experts_touched, physical_cost
from dryserve.units import SECOND


@cache
def cost(model="Llama-3.1-8B", gpu="h100-sxm", tp=1, link=None, **flags):
    card = find_gpu(gpu)
    node = find_node(card, {"link": link} if link else {})
    return physical_cost(describe_model(*find_config(model), **flags), card, node, tp, "vllm")


def batch(priced, requests):
    step = Batch(priced.window)
    for new, context in requests:
        step.add(new, context)
    return step


def seconds(priced, *requests):
    return priced.gpu_time(batch(priced, requests))[0] / SECOND


costs = st.sampled_from(
    [
        ("Llama-3.1-8B", "l4", 1),
        ("gpt-oss-120b", "h100-sxm", 2),
        ("DeepSeek-V3", "b200", 8),
        ("gemma-3-1b-it", "mi300x", 1),
    ]
).map(lambda deployment: cost(*deployment))
contexts = st.lists(st.integers(1, 600) | st.integers(1, 1_000_000), min_size=1, max_size=20)
laws = settings(derandomize=True, max_examples=100, deadline=None)


@laws
@given(costs, contexts, st.integers(0, 5000))
def test_a_span_equals_its_steps(priced, lengths, later):
    start = batch(priced, [(1, length) for length in lengths])
    first, slope, steps = priced.gpu_time(start)
    later = min([later, steps - 1, *(priced.window - length for length in lengths if length < priced.window)])
    then = batch(priced, [(1, length + later) for length in lengths])
    assert slope >= 0
    assert priced.gpu_time(then)[0] == first + later * slope
    assert priced.host_time(then) == priced.host_time(start)


@laws
@given(costs, contexts, st.integers(2, 100_000))
def test_a_mixed_batch_costs_more_than_either_part_and_less_than_both(priced, lengths, tokens):
    decodes = [(1, length) for length in lengths]
    parts = seconds(priced, *decodes), seconds(priced, (tokens, tokens))
    assert max(parts) < seconds(priced, *decodes, (tokens, tokens)) < sum(parts)


@laws
@given(st.lists(st.integers(0, 200_000), max_size=30))
def test_a_curve_is_near_its_function_whatever_was_asked_before(counts):
    def function(count):
        return 1000 + count * count

    curve = Curve(function)
    for count in counts * 2:
        assert curve.at(count) == Curve(function).at(count) == pytest.approx(function(count), rel=0.004)


def test_a_lone_decode_is_a_little_slower_than_reading_the_weights():
    reading = 2 * 7.5e9 / 3350e9
    assert reading < seconds(cost(), (1, 100)) < 1.5 * reading


def test_a_long_prefill_is_a_little_slower_than_its_arithmetic():
    arithmetic = (2 * 6.98e9 * 8192 + 32 * 4 * 4096 * 8192**2 / 2) / 989e12
    assert arithmetic < seconds(cost(), (8192, 8192)) < 1.6 * arithmetic


def test_decode_attention_reads_the_cache():
    def slope(priced):
        return priced.gpu_time(batch(priced, [(1, 1000)]))[1]

    assert slope(cost()) == round(131072 / (3350e9 * 0.88) * SECOND)
    assert slope(cost(kv_dtype="fp8")) == slope(cost(tp=2)) == pytest.approx(slope(cost()) / 2, abs=1)


def test_a_window_stops_the_growth():
    windowed = cost("Mistral-7B-v0.1")
    assert seconds(windowed, (1, 4000)) < seconds(windowed, (1, 4096)) == seconds(windowed, (1, 30000))
    assert (
        seconds(windowed, (512, 8000))
        == seconds(windowed, (512, 30000))
        < seconds(cost("Mistral-7B-v0.3"), (512, 8000))
    )


def test_a_batch_reads_only_the_experts_that_it_touches():
    assert [experts_touched(8, 2, tokens) for tokens in (1, 2, 1000)] == [2, 3.5, 8]
    moe = cost("Qwen3-30B-A3B")
    assert 3 * seconds(moe, (1, 1)) < 61e9 / 3350e9 < seconds(moe, *[(1, 1)] * 128)


def test_low_precision_speeds_prefill_only_on_a_gpu_with_its_units():
    def speedup(gpu, request):
        return seconds(cost(gpu=gpu), request) / seconds(cost(gpu=gpu, quantization="fp8"), request)

    assert speedup("h100-sxm", (4096, 4096)) > 1.2
    assert speedup("a100-sxm-80gb", (4096, 4096)) == 1
    assert speedup("a100-sxm-80gb", (1, 1)) > 1.5


def test_tensor_parallelism_pays_for_its_links():
    one, nvlink, pcie = (seconds(priced, (4096, 4096)) for priced in (cost(), cost(tp=4), cost(tp=4, link="pcie")))
    assert one / 4 < nvlink < one < pcie


def test_host_time_grows_with_the_requests():
    priced = cost()
    assert 0 < priced.host_time(batch(priced, [(1, 9)])) < priced.host_time(batch(priced, [(1, 9), (5, 5)]))
