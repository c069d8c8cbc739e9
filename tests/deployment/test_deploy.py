import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve.cost.base import Batch
from dryserve.deployment.deploy import deploy
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.scenario.load import load_scenario
from dryserve.scenario.schema import Scenario, StepTime
from dryserve.units import GIB, US

BIG = "Llama-3.3-70B-Instruct"


def start(engine, gpu="h100-sxm", model="Llama-3.1-8B", kv_tokens=None, step_time=None, variables=None, **flags):
    command = Command(
        engine=engine, model=model, version="", flags=flags, variables=variables or {}, unmodelled=[], text=""
    )
    return deploy(Scenario(gpu=gpu, serve=command, kv_tokens=kv_tokens, step_time=step_time))


def vllm(**keys):
    return start("vllm", **keys)


def sglang(**keys):
    return start("sglang", **keys)


def test_facts():
    assert json.loads(json.dumps(vllm(kv_cache_dtype="fp8").facts)) == {
        "gpu": "h100-sxm",
        "node": {"gpus": 8, "link": "nvlink4", "nics": 8, "nic_gbps": 400, "host_memory_gb": 2048},
        "model": {
            "name": "meta-llama/Llama-3.1-8B",
            "parameters": 8_030_261_248,
            "precision": "bf16",
            "weights_gb": 16.06,
            "kv_precision": "fp8",
        },
    }


def test_step_time_replaces_the_cost_model():
    cost = vllm(step_time=StepTime(base_us=4000, token_us=3.90625, context_us=0.5, host_us=3000)).cost
    batch = Batch(0)
    batch.add(2048, 4096)
    assert (cost.gpu_time(batch)[0], cost.host_time(batch)) == ((4000 + 8000 + 2048) * US, 3000 * US)


def test_no_heavy_import():
    code = "import sys, dryserve.deployment.deploy; print({'huggingface_hub', 'difflib', 'numpy'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("keys", "budget", "seqs"),
    [
        ({}, 8192, 1024),
        ({"gpu": "b200"}, 16384, 1024),
        ({"gpu": "a100-sxm-80gb"}, 2048, 256),
        ({"gpu": "dgx-spark"}, 2048, 256),
        ({"gpu": "l40s"}, 2048, 256),
        ({"performance_mode": "throughput"}, 16384, 2048),
        ({"performance_mode": "throughput", "max_num_seqs": 8}, 16384, 8),
        ({"enable_chunked_prefill": False, "max_model_len": 20000}, 20000, 1024),
        ({"max_num_seqs": 2, "max_model_len": 1000}, 2000, 2),
        ({"max_num_batched_tokens": 512}, 512, 512),
    ],
)
def test_vllm_batch_limits(keys, budget, seqs):
    resolved = vllm(**keys).settings
    assert (resolved.max_num_batched_tokens, resolved.max_num_seqs) == (budget, seqs)


@pytest.mark.parametrize(
    ("engine", "flag", "value"),
    [
        ("vllm", "block_size", 64),
        ("vllm", "enable_prefix_caching", False),
        ("vllm", "async_scheduling", False),
        ("vllm", "scheduler_reserve_full_isl", False),
        ("sglang", "context_length", 4000),
        ("sglang", "page_size", 16),
        ("sglang", "max_running_requests", 7),
        ("sglang", "chunked_prefill_size", 1024),
        ("sglang", "max_prefill_tokens", 999),
        ("sglang", "prefill_max_requests", 3),
        ("sglang", "schedule_policy", "dfs-weight"),
        ("sglang", "schedule_conservativeness", 0.3),
        ("sglang", "enable_mixed_chunk", True),
        ("sglang", "disable_radix_cache", True),
        ("sglang", "disable_overlap_schedule", True),
    ],
)
def test_flags_reach_the_scheduler(engine, flag, value):
    assert getattr(start(engine, **{flag: value}).settings, flag) == value != getattr(start(engine).settings, flag)


def test_vllm_pool_overrides():
    assert vllm(kv_cache_memory_bytes=54 * GIB).settings.num_gpu_blocks == 27648
    deployment = vllm(num_gpu_blocks_override=1100, max_model_len=16000, kv_cache_memory_bytes=GIB)
    assert (deployment.settings.num_gpu_blocks, deployment.kv_tokens) == (1100, 17600)
    assert "more than a real h100-sxm holds" in vllm(num_gpu_blocks_override=10**7).notes[0]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(300, 100_000), st.integers(100, 4000))
def test_the_logged_pool_size_gives_back_the_blocks(blocks, length):
    logged = vllm(num_gpu_blocks_override=blocks, max_model_len=length).kv_tokens
    deployment = vllm(kv_tokens=logged, max_model_len=length)
    assert (deployment.settings.num_gpu_blocks, deployment.kv_tokens) == (blocks, logged)


def test_vllm_pool_follows_memory():
    tokens = vllm().kv_tokens
    assert 400_000 < tokens < 480_000
    assert tokens - vllm(gpu_memory_utilization=0.82).kv_tokens == pytest.approx(0.1 * 79.1 * GIB / 131072, rel=0.01)
    assert vllm(kv_cache_dtype="fp8").kv_tokens == pytest.approx(2 * tokens, abs=16)
    assert vllm(dtype="float32").kv_tokens < tokens / 2
    assert vllm(quantization="fp8").kv_tokens > tokens
    assert vllm(tensor_parallel_size=2).kv_tokens > 2 * tokens


def test_vllm_fits_the_length_to_the_pool():
    assert vllm(max_model_len=-1).settings.max_model_len == 131072
    assert vllm(max_model_len=-1, num_gpu_blocks_override=101).settings.max_model_len == 1600
    assert vllm(max_model_len=1600, num_gpu_blocks_override=101).kv_tokens == 1616


def test_windows_let_vllm_hold_longer_requests():
    deployment = vllm(model="gemma-3-27b-it", max_num_seqs=64, max_model_len=100_000)
    assert deployment.kv_tokens > 100_000 > 25e9 / (62 * 2 * 16 * 128 * 2)


@pytest.mark.parametrize(
    ("gpu", "chunk", "page", "share"),
    [("h100-sxm", 8192, 1, 0.83), ("b200", 16384, 64, 0.854), ("l40s", 4096, 1, 0.843), ("mi300x", 16384, 1, 0.867)],
)
def test_sglang_defaults(gpu, chunk, page, share):
    resolved = sglang(gpu=gpu).settings
    assert (resolved.chunked_prefill_size, resolved.page_size) == (chunk, page)
    assert resolved == sglang(gpu=gpu, mem_fraction_static=share).settings
    assert resolved.max_total_tokens > sglang(gpu=gpu, mem_fraction_static=share - 0.001).kv_tokens


def test_sglang_pool_and_request_cap():
    assert sglang(max_total_tokens=17030, page_size=16).kv_tokens == 17024
    assert sglang(max_total_tokens=10**7).kv_tokens == sglang().kv_tokens
    assert sglang(kv_tokens=10**7).kv_tokens == 10**7
    caps = [
        sglang(kv_tokens=tokens, context_length=1024).settings.max_running_requests for tokens in (2000, 6000, 10**5)
    ]
    assert caps == [1000, 3000, 4096]
    assert sglang().settings.max_running_requests == 2048


def test_sglang_values_that_mean_something_else():
    resolved = sglang(chunked_prefill_size=-1, schedule_policy="lof").settings
    assert (resolved.chunked_prefill_size, resolved.schedule_policy) == (0, "lof")


def test_mla_kernels_on_blackwell_need_larger_blocks():
    assert vllm(gpu="b200", model="DeepSeek-R1", tensor_parallel_size=8).settings.block_size == 32
    assert sglang(gpu="b200", model="DeepSeek-R1", tp_size=8, page_size=16).settings.page_size == 64


def test_gpus_count_every_rank():
    assert vllm(tensor_parallel_size=2, pipeline_parallel_size=2, data_parallel_size=3).gpus == 12
    assert vllm(model=BIG, pipeline_parallel_size=4).gpus == 4
    assert sglang(tp_size=2, dp_size=2).gpus == 4
    assert sglang(tp_size=8, dp_size=8, enable_dp_attention=True).gpus == 8


def test_a_length_past_the_models_needs_the_engines_variable():
    variables = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    assert vllm(max_model_len=200_000, variables=variables).settings.max_model_len == 200_000


@pytest.mark.parametrize(
    ("engine", "keys", "message"),
    [
        ("vllm", {"model": BIG}, "131.4 GiB on each h100-sxm.*--tensor-parallel-size 4, or a 4-bit checkpoint"),
        ("sglang", {"model": BIG, "gpu": "h200-sxm"}, "--mem-fraction-static.*--tp-size 2, or --quantization fp8"),
        ("vllm", {"model": BIG, "kv_tokens": 10**6}, "does not fit"),
        ("vllm", {"gpu_memory_utilization": 0.2}, "a higher --gpu-memory-utilization"),
        ("vllm", {"gpu": "l4"}, r"Set --max-model-len to \d+ or less"),
        ("vllm", {"num_gpu_blocks_override": 100, "max_model_len": 1600}, "to 1584 or less.*--num-gpu-blocks-override"),
        ("vllm", {"tensor_parallel_size": 3}, "does not divide.*1, 2, 4, 8, 16, 32"),
        ("sglang", {"model": "Qwen3-14B", "tp_size": 5}, "8 KV heads"),
        ("vllm", {"enable_chunked_prefill": False, "max_num_batched_tokens": 4096}, "at least --max-model-len"),
        ("vllm", {"max_num_batched_tokens": 64, "max_num_seqs": 128}, "at least --max-num-seqs"),
        ("vllm", {"max_model_len": 200_000}, "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"),
        ("sglang", {"context_length": 200_000}, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"),
        ("sglang", {"chunked_prefill_size": 1000, "page_size": 16}, "multiple of the page size"),
        ("vllm", {"gpu_memory_utilization": 90}, "fraction"),
        ("vllm", {"max_num_seqs": 0}, "--max-num-seqs is 0"),
        ("sglang", {"tp_size": -1}, "--tp-size is -1"),
        ("sglang", {"max_total_tokens": 3}, "holds no request"),
        ("vllm", {"kv_cache_dtype": "turboquant_k8v4"}, "not modelled"),
    ],
)
def test_refusals_name_the_remedy(engine, keys, message):
    with pytest.raises(InputError, match=message):
        start(engine, **keys)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("vllm serve {} --max-num-seqs 4 --max-num-active-seqs 5", "above --max-num-seqs"),
        ("vllm serve {} --max-model-len 100 --long-prefill-token-threshold 101", "above --max-model-len"),
        ("vllm serve {} --no-enable-chunked-prefill --max-model-len 100 --max-num-scheduled-tokens 99", "for ever"),
        ("sglang serve --model-path {} --schedule-policy priority", "Use --enable-priority-scheduling"),
        ("sglang serve --model-path {} --schedule-policy lpm --enable-priority-scheduling", "fcfs or lof"),
        ("sglang serve --model-path {} --retraction-policy priority", "needs --enable-priority-scheduling"),
        ("sglang serve --model-path {} --schedule-policy shortest-prefill-first --disable-radix-cache", "radix"),
        ("""sglang serve --model-path {} --radix-eviction-policy-config '{{"threshold": 1}}'""", "takes nothing"),
    ],
)
def test_scheduling_flags_that_contradict_each_other(command, message):
    with pytest.raises(InputError, match=message):
        deploy(load_scenario({"gpu": "h100-sxm", "serve": command.format("Qwen/Qwen3-8B")}))
