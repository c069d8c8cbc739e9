from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve import simulate
from dryserve.catalog.hardware import links
from dryserve.cost.base import Batch
from dryserve.cost.constants import default_constants
from dryserve.cost.kernels import experts_touched
from dryserve.cost.physical import Curve
from dryserve.cost.scales import Scales
from dryserve.deployment.deploy import deploy
from dryserve.errors import InputError
from dryserve.scenario.load import load_scenario
from dryserve.units import SECOND


@cache
def cost(model="Llama-3.1-8B", gpu="h100-sxm", tp=1, flags="", link=None, version=None, scales=None, engine="vllm"):
    serve = f"vllm serve {model} -tp {tp} --max-model-len 2048 {flags}"
    if engine == "sglang":
        serve = f"python -m sglang.launch_server --model-path {model} --tp-size {tp} {flags}"
    scenario = {"gpu": gpu, "serve": serve, "node": {"link": link} if link else {}}
    return deploy(load_scenario(scenario | ({"engine_version": version} if version else {})), scales).cost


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
        ("Llama-3.1-8B", "h100-sxm", 1, "--enforce-eager"),
        ("DeepSeek-V3.2", "b200", 8),
        ("Qwen3-Next-80B-A3B-Instruct", "h200-sxm", 2),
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
def test_a_mixed_batch_costs_more_than_either_part(priced, lengths, tokens):
    decodes = [(1, length) for length in lengths]
    parts = seconds(priced, *decodes), seconds(priced, (tokens, tokens))
    assert max(parts) < seconds(priced, *decodes, (tokens, tokens))


def test_a_mixed_batch_is_one_pass_over_the_weights():
    decodes, prefill = [(1, 100)] * 16, (16, 16)
    assert seconds(cost(), *decodes, prefill) < 0.6 * (seconds(cost(), *decodes) + seconds(cost(), prefill))


def test_decodes_slow_down_where_they_share_the_kernel_of_a_prefill():
    def slowdown(gpu):
        priced, prefill = cost("Qwen3-14B", gpu), [(2048, 2048)]
        alone, mixed = (
            seconds(priced, *[(1, 9000)] * 64, *rest) - seconds(priced, *[(1, 1000)] * 64, *rest)
            for rest in ([], prefill)
        )
        return mixed / alone

    assert slowdown("a100-sxm-80gb") > 2
    assert slowdown("b200") == pytest.approx(1)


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
    assert reading < seconds(cost(), (1, 100)) < 1.7 * reading


def test_a_long_prefill_is_a_little_slower_than_its_arithmetic():
    arithmetic = (2 * 6.98e9 * 8192 + 32 * 4 * 4096 * 8192**2 / 2) / 989e12
    assert arithmetic < seconds(cost(), (8192, 8192)) < 1.8 * arithmetic


def test_decode_attention_reads_the_cache():
    def slope(priced):
        return priced.gpu_time(batch(priced, [(1, 1000)] * 100))[1] / 100

    reading = 131072 / (3350e9 * default_constants().generations["hopper"].kv_bandwidth) * SECOND
    assert reading < slope(cost()) < 1.05 * reading
    assert slope(cost(tp=2)) == pytest.approx(slope(cost()) / 2, rel=0.01)
    assert 0.5 < slope(cost(gpu="b200", flags="--kv-cache-dtype fp8")) / slope(cost(gpu="b200")) < 0.65


def test_a_window_stops_the_growth():
    windowed = cost("Mistral-7B-v0.1")
    assert seconds(windowed, (1, 4000)) < seconds(windowed, (1, 4096)) == seconds(windowed, (1, 30000))
    assert (
        seconds(windowed, (512, 8000))
        == seconds(windowed, (512, 30000))
        < seconds(cost("Mistral-7B-v0.3"), (512, 8000))
    )


def test_a_batch_reads_only_the_experts_that_it_touches():
    assert [experts_touched(8, 2, tokens, 1) for tokens in (1, 3, 10**9)] == pytest.approx([2, 4, 8])
    assert experts_touched(8, 2, 3, 0.1) > experts_touched(8, 2, 3, 1)
    moe = cost("Qwen3-30B-A3B")
    assert 3 * seconds(moe, (1, 1)) < 61e9 / 3350e9 < seconds(moe, *[(1, 1)] * 512)


def test_low_precision_speeds_prefill_only_on_a_gpu_with_its_units():
    def speedup(gpu, request):
        return seconds(cost(gpu=gpu), request) / seconds(cost(gpu=gpu, flags="--quantization fp8"), request)

    assert speedup("h100-sxm", (4096, 4096)) > 1.2
    assert speedup("a100-sxm-80gb", (4096, 4096)) <= 1
    assert speedup("a100-sxm-80gb", (1, 1)) > 1.3


def test_tensor_parallelism_pays_for_its_links():
    one, nvlink, pcie = (seconds(priced, (4096, 4096)) for priced in (cost(), cost(tp=4), cost(tp=4, link="pcie")))
    assert one / 4 < nvlink < one < pcie


def test_host_time_grows_with_the_requests():
    priced = cost()
    assert 0 < priced.host_time(batch(priced, [(1, 9)])) < priced.host_time(batch(priced, [(1, 9), (5, 5)]))


def test_a_batch_is_padded_to_the_next_graph():
    def decoding(count, flags=""):
        return seconds(cost("Qwen3-30B-A3B", flags=flags), *[(1, 1)] * count)

    assert decoding(9) - decoding(8) > 10 * (decoding(16) - decoding(15)) > 0
    assert decoding(9, "--cudagraph-capture-sizes 1 9") < decoding(9)
    assert decoding(9, "--performance-mode interactivity") < decoding(9)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--enforce-eager"),
        ("vllm", "-O0"),
        ("vllm", "--max-cudagraph-capture-size 2"),
        ("vllm", "--compilation-config.cudagraph_mode PIECEWISE"),
        ("sglang", "--disable-cuda-graph"),
        ("sglang", "--disable-decode-cuda-graph"),
        ("sglang", "--cuda-graph-max-bs-decode 2"),
        ("sglang", "--cuda-graph-bs-decode 1 2"),
    ],
)
def test_decodes_outside_a_whole_graph_wait_for_launches(engine, flags):
    decodes = [(1, 100)] * 4
    usual, other = (seconds(cost("Llama-3.1-8B", "b200", 4, given, engine=engine), *decodes) for given in ("", flags))
    assert other > 1.05 * usual


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--compilation-config.cudagraph_mode FULL_DECODE_ONLY"),
        ("sglang", "--disable-prefill-cuda-graph"),
        ("sglang", "--cuda-graph-max-bs-prefill 16"),
        ("sglang", "--cuda-graph-bs-prefill 8 16"),
    ],
)
def test_a_short_prefill_gains_from_a_graph_and_a_long_one_does_not(engine, flags):
    usual, eager = cost(engine=engine), cost(flags=flags, engine=engine)
    assert seconds(eager, (32, 32)) > 1.2 * seconds(usual, (32, 32))
    assert seconds(eager, (30_000, 30_000)) == seconds(usual, (30_000, 30_000))


def test_graph_sizes_are_checked():
    with pytest.raises(InputError, match="sizes of CUDA graphs"):
        cost(flags="--cudagraph-capture-sizes 0 4")


def test_fusing_all_reduces_saves_time_where_the_gpu_can():
    def saving(gpu):
        apart = cost(gpu=gpu, tp=2, flags="--compilation-config.pass_config.fuse_allreduce_rms false")
        return seconds(apart, (1, 1)) - seconds(cost(gpu=gpu, tp=2), (1, 1))

    assert saving("h100-sxm") > 0 == saving("a100-sxm-80gb")
    fused = cost(tp=2, flags="--flashinfer-allreduce-fusion-backend auto", engine="sglang")
    assert seconds(fused, (1, 1)) < seconds(cost(tp=2, engine="sglang"), (1, 1))


def test_expert_parallelism_waits_for_the_busiest_rank():
    split, spread = cost("Mixtral-8x7B-v0.1", tp=8), cost("Mixtral-8x7B-v0.1", tp=8, flags="--enable-expert-parallel")
    assert seconds(spread, (1, 1)) > 1.3 * seconds(split, (1, 1))


def test_ranks_in_lockstep_wait_for_the_slowest():
    priced = cost("Qwen3-30B-A3B", flags="-dp 2 --enable-expert-parallel")
    idle, short, long = batch(priced, []), batch(priced, [(1, 10)]), batch(priced, [(1, 20_000)])
    assert priced.lockstep_time([long, short]) == priced.lockstep_time([idle, long]) == priced.gpu_time(long)[0]
    prefill = batch(priced, [(4096, 4096)])
    assert priced.gpu_time(short)[0] < priced.lockstep_time([prefill, short]) < priced.lockstep_time([prefill] * 2)


def test_a_pipeline_pays_for_its_hand_offs():
    one, two = (seconds(cost(gpu="l40s", flags=flags), (2048, 2048)) for flags in ("", "-pp 2"))
    link = links()["pcie4"]
    alone = 2 * 2048 * 4096 * 2 / (link.bandwidth_gb_s * 1e9 * link.efficiency)
    assert 1 < (two - one) / (alone * default_constants().generations["ada"].link_time) < 1.1


def test_sparse_and_linear_attention_grow_slowly_with_the_context():
    def growth(*deployment):
        return seconds(cost(*deployment), (2048, 1_000_000)) / seconds(cost(*deployment), (2048, 2048))

    assert 1 < growth("DeepSeek-V3.2", "b200", 8) < growth("DeepSeek-V3", "b200", 8)
    assert 1 < growth("Qwen3-Next-80B-A3B-Instruct", "h200-sxm", 2) < growth("Qwen3-30B-A3B", "h200-sxm", 2) / 2


def test_early_releases_are_slower_on_gpus_that_were_then_new():
    def slowdown(gpu):
        old, new = (cost("DeepSeek-V3", gpu, 8, version=version, engine="sglang") for version in ("0.5.3", "0.5.9"))
        return old.gpu_time(batch(old, [(1, 9000)]))[1] / new.gpu_time(batch(new, [(1, 9000)]))[1]

    assert slowdown("b200") > 1 == slowdown("h200-sxm")


def test_intake_grows_with_the_prompt_and_the_other_streams():
    (busy, latency), (longer, later) = cost().intake_time(10, 0), cost().intake_time(10_000, 100)
    assert 0 < busy < longer and 0 < latency < later
    assert cost(flags="--api-server-count 2").intake_time(10_000, 0)[0] == pytest.approx(longer / 2, rel=1e-3)
    assert cost(flags="--stream-interval 10").intake_time(10, 100)[1] < later


@pytest.mark.parametrize("factor", Scales.__struct_fields__)
def test_every_factor_of_a_profile_slows_something(factor):
    def times(priced):
        mixed, short = batch(priced, [(1, 2000), (8192, 8192)]), batch(priced, [(2, 2)])
        return priced.gpu_time(mixed)[0], priced.gpu_time(short)[0], priced.host_time(mixed), *priced.intake_time(9, 9)

    usual, slowed = times(cost(tp=2)), times(cost(tp=2, scales=Scales(**{factor: 2})))
    assert slowed != usual
    assert all(after >= before for before, after in zip(usual, slowed, strict=True))


def test_a_compilation_config_is_modelled_only_in_what_is_read():
    def unmodelled(setting):
        serve = f"vllm serve Llama-3.1-8B --compilation-config.{setting}"
        workload = {"requests": 1, "input_tokens": 8, "output_tokens": 2}
        return simulate({"gpu": "h100-sxm", "serve": serve, "workload": workload}).summary["unmodelled_flags"]

    assert unmodelled("cudagraph_mode FULL") == []
    assert unmodelled("pass_config.enable_sp true") == ["--compilation-config"]


def test_launches_wait_for_the_slowest_rank():
    two, eight = (seconds(cost(tp=tp, flags="--enforce-eager"), (1, 1)) for tp in (2, 8))
    assert 1.03 < eight / two < 1.3


@pytest.mark.parametrize(("engine", "before", "since"), [("vllm", "0.10.2", "0.11.0"), ("sglang", "0.5.10", "0.5.11")])
def test_older_all_reduces_do_not_add_up_in_the_switches(engine, before, since):
    def all_reduce(tp, version):
        priced = cost(tp=tp, version=version, engine=engine)
        return priced.traffic([batch(priced, [(512, 512)])])[0].exchange.seconds

    assert all_reduce(8, before) > 1.15 * all_reduce(8, since)
    assert all_reduce(2, before) == all_reduce(2, since)


def test_an_8_bit_cache_gains_less_on_hopper():
    def gain(gpu):
        wide, narrow = (cost(gpu=gpu, flags=flags) for flags in ("", "--kv-cache-dtype fp8"))
        return wide.gpu_time(batch(wide, [(1, 2000)] * 64))[1] / narrow.gpu_time(batch(narrow, [(1, 2000)] * 64))[1]

    assert 1 < gain("h100-sxm") < 1.7 < 1.9 < gain("b200")


def test_a_norm_over_all_heads_needs_an_all_reduce_of_its_own():
    priced = cost("MiniMax-M2", "b200", 4)
    uses = priced.traffic([batch(priced, [(1, 1)] * 16)])
    reduced = [(use.count, use.exchange.size) for use in uses if use.exchange.name == "all-reduce"]
    assert reduced == [(2 * 62, 16 * 3072 * 2), (62, 16 * 8)]


def test_compiling_fuses_the_quantising_of_fp8_inputs():
    def slowdown(flags):
        compiled, eager = (cost(flags=f"{flags} {more}") for more in ("", "--enforce-eager"))
        return seconds(eager, (8192, 8192)) / seconds(compiled, (8192, 8192))

    assert slowdown("--quantization fp8") > 1.05 > 1 == slowdown("")
