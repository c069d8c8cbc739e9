import json
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import create_autospec

import pytest

from dryserve import simulate
from dryserve.calibration.profiling import modelled_seconds, profile_gpu
from dryserve.calibration.sizes import SMALL, Sizes
from dryserve.cli.main import main
from dryserve.cost.base import Batch
from dryserve.cost.scales import Scales
from dryserve.deployment.deploy import deploy
from dryserve.errors import InputError
from dryserve.scenario.load import load_scenario

WORKLOAD = {"requests": 4, "input_tokens": 100, "output_tokens": 10}
SCENARIO = {"gpu": "h100", "serve": "vllm serve Qwen/Qwen3-8B", "workload": WORKLOAD}
PROFILE = {"format": 1, "gpu": "h100-sxm", "factors": {"memory": 2}}
needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="needs the torch extra")

# Never edit this: every release must open it.
FORMAT_1 = """{"format": 1, "made_with": "0.0.9", "gpu": "h100-sxm",
"data_sheet": {"bandwidth_gb_s": 3350.0, "bf16_tflops": 989.4}, "device": "NVIDIA H100 80GB HBM3",
"factors": {"memory": 1.1, "compute": 1.1, "decode_attention": 1.1, "prefill_attention": 1.1, "kernel": 1.1,
  "launch": 1.1, "collectives": 1.1, "host": 30, "intake": 1.1},
"runs": [{"name": "a.json", "serve": "vllm serve Qwen/Qwen3-8B", "engine": "vllm", "engine_version": "0.33.0",
  "model": "Qwen/Qwen3-8B", "family": "qwen3", "requests": 40, "context": 1100,
  "measured": {"mean_ttft_ms": 50, "mean_tpot_ms": 10, "output_throughput": 400},
  "before": {"mean_ttft_ms": 40, "mean_tpot_ms": 9, "output_throughput": 440},
  "after": {"mean_ttft_ms": 52, "mean_tpot_ms": 10.1, "output_throughput": 398}}],
"kernels": [{"name": "BF16 GEMM", "unit": "TFLOPS", "measured": 700, "assumed": 770, "factor": "compute"}]}"""


def deployed(**keys):
    Path("old.json").write_text(FORMAT_1)
    return deploy(load_scenario(SCENARIO | {"profile": "old.json"} | keys))


def test_a_profile_beside_the_scenario_changes_the_result(write):
    write("here/profile.json", PROFILE | {"a_later_key": 1})
    slower = simulate(write("here/scenario.json", SCENARIO | {"profile": "profile.json"})).summary
    assert 1.4 < slower["mean_tpot_ms"] / simulate(SCENARIO).summary["mean_tpot_ms"] < 2


def test_format_1_opens_and_gives_its_evidence(write):
    deployment = deployed()
    evidence = deployment.evidence
    assert (evidence.runs, evidence.models, evidence.engine, evidence.context) == (1, ("qwen3",), "vllm", 1100)
    assert (evidence.ttft_error, evidence.tpot_error) == pytest.approx((0.04, 0.01))
    assert any("dryserve 0.0.9" in note for note in deployment.notes)
    assert deploy(load_scenario(SCENARIO)).evidence is None


def test_a_stretched_profile_is_noted(write):
    assert any("another model" in note for note in deployed(serve="vllm serve Qwen/Qwen3-4B").notes)
    modified = {"base": "h100", "name": "h100-sxm", "bandwidth_gb_s": 2000}
    assert any("other figures" in note for note in deployed(gpu=modified).notes)


def test_one_engines_host_is_not_the_others(write):
    sglang = SCENARIO | {"serve": "sglang serve --model-path Qwen/Qwen3-8B"}
    profiled, plain, batch = deployed(**sglang), deploy(load_scenario(sglang)), Batch(0)
    batch.add(1, 100)
    assert any("only its GPU factors" in note for note in profiled.notes)
    assert profiled.cost.host_time(batch) == plain.cost.host_time(batch)
    assert profiled.cost.gpu_time(batch)[0] / plain.cost.gpu_time(batch)[0] == pytest.approx(1.1, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu": "b200"}, "made for b200, and the scenario's GPU is h100-sxm"),
        ({"format": 2}, "Upgrade dryserve"),
        ({"format": None}, "not a profile"),
        ({"factors": {"memry": 2}}, "Did you mean memory"),
        ({"factors": {"memory": 0}}, "memory"),
        ({"runs": [{}]}, "missing"),
    ],
)
def test_a_wrong_profile_is_refused(write, changes, message):
    with pytest.raises(InputError, match=f"profile.json: .*{message}"):
        simulate(SCENARIO | {"profile": write("profile.json", PROFILE | changes)})


def test_step_time_leaves_a_profile_nothing_to_do(write):
    with pytest.raises(InputError, match="profile has no effect"):
        simulate(SCENARIO | {"profile": write("profile.json", PROFILE), "step_time": {"base_us": 1}})


class ModelledGpu:
    """An H100 whose kernels take what the cost model says under these factors."""

    name = "NVIDIA H100 80GB HBM3"
    sizes = Sizes()

    def __init__(self, scales):
        self.scales = scales

    def measure(self, kernel):
        fixed = {"kernel": 3e-6, "launch": 8e-6, "to_device": 0.005, "to_host": 0.005}
        floors = 16 * fixed["kernel"] * (kernel == "memory")
        return fixed.get(kernel) or modelled_seconds("h100", kernel) * getattr(self.scales, kernel) + floors


def test_timed_kernels_become_factors():
    profile = profile_gpu(ModelledGpu(Scales(memory=1.2, compute=1.3, prefill_attention=1.44)), None)
    expected = {"memory": 1.2, "compute": 1.3, "decode_attention": 1, "prefill_attention": 1.2, "host": 1}
    assert {name: profile.factors[name] for name in expected} == pytest.approx(expected, rel=0.002)
    assert profile.gpu == "h100-sxm"
    assumed = {kernel.factor: kernel.assumed for kernel in profile.kernels}
    assert 0.6 * 3350 < assumed["memory"] < 1.05 * 3350 and 0.5 * 989 < assumed["compute"] < 1.05 * 989


def test_the_named_gpu_must_be_the_one_that_is_timed():
    with pytest.raises(InputError, match="GPU is h100-sxm, not b200"):
        profile_gpu(ModelledGpu(Scales()), "b200")


def test_without_pytorch_the_extra_is_named(write, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "dryserve.calibration.kernels", raising=False)
    assert "dryserve[torch]" in refusal("profile", "--out", "profile.json")


def test_ctrl_c_is_not_lost_while_pytorch_loads(write, tmp_path, monkeypatch):
    swallows = "import contextlib, signal\nwith contextlib.suppress(BaseException): signal.raise_signal(signal.SIGINT)"
    (tmp_path / "torch.py").write_text(swallows + "\nraise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch", "dryserve.calibration.kernels"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert main(["profile", "--out", "profile.json"]) == 130


@needs_torch
def test_without_a_gpu_there_is_one_message(write, refusal, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "finds no GPU" in refusal("profile", "--out", "profile.json")
    assert "--device must be" in refusal("profile", "--out", "profile.json", "--device", "tpu")
    assert "--gpu" in refusal("profile", "--out", "profile.json", "--device", "cpu")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_kernels_are_timed_keeps_the_earlier_profile(write, tmp_path, monkeypatch, number):
    earlier = Path(write("profile.json", PROFILE)).read_bytes()
    monkeypatch.setattr("dryserve.calibration.profiling.open_bench", lambda device: ModelledGpu(Scales()))
    monkeypatch.setattr(ModelledGpu, "measure", lambda *_: signal.raise_signal(number))
    assert main(["profile", "--out", "profile.json"]) == 128 + number
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


@pytest.fixture
def cuda(monkeypatch):
    """`torch.cuda` with its own signatures and no GPU: tensors stay on the CPU."""
    import torch

    cpu_zeros, cpu_zeros_like, cpu_randn = torch.zeros, torch.zeros_like, torch.randn
    monkeypatch.setattr(torch, "zeros", lambda size, dtype, pin_memory: cpu_zeros(size, dtype=dtype))
    monkeypatch.setattr(torch, "zeros_like", lambda like, device: cpu_zeros_like(like))
    monkeypatch.setattr(torch, "randn", lambda shape, dtype, device: cpu_randn(shape, dtype=dtype))
    answers = {"is_available": True, "device_count": 2, "get_device_name": ModelledGpu.name}
    answers |= dict.fromkeys(("set_device", "synchronize", "empty_cache", "CUDAGraph", "graph", "Stream", "stream"))
    for name, answer in (answers | {"current_stream": None}).items():
        given = {"return_value": answer} if answer else {}
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), **given))
    monkeypatch.setattr("dryserve.calibration.kernels.Sizes", lambda: SMALL)
    monkeypatch.setattr("dryserve.calibration.kernels._GPU_SECONDS", 0.002)
    return torch.cuda


@needs_torch
def test_on_a_gpu_products_and_tiny_kernels_are_replayed_from_graphs(write, cuda):
    assert main(["profile", "--out", "profile.json", "--device", "cuda:1"]) == 0
    cuda.set_device.assert_called_once_with(1)
    assert cuda.graph.call_count == 3 and cuda.CUDAGraph.return_value.replay.called and cuda.synchronize.called
    assert json.loads(Path("profile.json").read_text())["gpu"] == "h100-sxm"


@needs_torch
@pytest.mark.parametrize("call", ["set_device", "empty_cache", "synchronize"])
def test_a_cuda_error_is_one_message(write, refusal, cuda, call):
    getattr(cuda, call).side_effect = RuntimeError("CUDA error: device is busy\nCompile with TORCH_USE_CUDA_DSA")
    assert "(CUDA error: device is busy)" in refusal("profile", "--out", "profile.json")


@needs_torch
def test_the_cpu_runs_every_kernel(write):
    assert main(["profile", "--out", "profile.json", "--device", "cpu", "--gpu", "h100"]) == 0
    kernels = json.loads(Path("profile.json").read_text())["kernels"]
    assert len(kernels) == 8 and all(kernel["measured"] > 0 for kernel in kernels)
    assert any("timed on a CPU" in note for note in simulate(SCENARIO | {"profile": "profile.json"}).summary["notes"])
