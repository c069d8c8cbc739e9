"""Makes a profile from timed kernels, by setting each against what the cost model assumes for it."""

import json
import os
import tempfile
from collections.abc import Callable
from typing import Any, Protocol

from msgspec import structs

from dryserve.calibration.sizes import Sizes
from dryserve.catalog.hardware import find_gpu
from dryserve.cost.base import Batch
from dryserve.cost.constants import default_constants
from dryserve.cost.profile import Profile, TimedKernel
from dryserve.cost.scales import Scales
from dryserve.deployment.deploy import deploy
from dryserve.deployment.profiles import new_profile
from dryserve.errors import InputError
from dryserve.runtime import uninterrupted
from dryserve.scenario.load import load_scenario
from dryserve.units import SECOND

GpuKey = str | dict[str, Any]

# By factor: the kernel's name, the unit of its rate, and its work in that unit's terms.
_RATES: dict[str, tuple[str, str, Callable[[Sizes], float]]] = {
    "memory": ("reading weights", "GB/s", lambda sizes: sizes.weight_bytes() / 1e9),
    "compute": ("BF16 GEMM", "TFLOPS", lambda sizes: sizes.matmul_flops() / 1e12),
    "decode_attention": ("decode attention", "GB/s", lambda sizes: sizes.kv_bytes() / 1e9),
    "prefill_attention": ("prefill attention", "TFLOPS", lambda sizes: sizes.attention_flops() / 1e12),
}
_COPIES = {"to_device": "copy from the host", "to_host": "copy to the host"}
# The engines multiply with PyTorch's own kernels. Their other kernels differ from PyTorch's, so there a ratio says as
# much of the kernel as of the GPU, and only its square root is taken.
_SAME_KERNELS = ("memory", "compute")
_NUDGE = 0.01


class Timer(Protocol):
    name: str
    sizes: Sizes

    def measure(self, kernel: str) -> float: ...


def open_bench(device: str) -> Timer:
    try:
        with uninterrupted():  # PyTorch can swallow a Ctrl-C while it loads
            from dryserve.calibration.kernels import Bench
    except ImportError:
        raise InputError("This command needs PyTorch 2.5 or later. Run: pip install 'dryserve[torch]'") from None
    return Bench(device)


def profile_gpu(bench: Timer, named: GpuKey | None, progress: Callable[[float], None] | None = None) -> Profile:
    key = _identify(bench.name, named)
    gpu, names = find_gpu(key), [*_RATES, "kernel", "launch", *_COPIES]
    seconds = {}
    for done, name in enumerate(names):
        if progress:
            progress(done / len(names))
        seconds[name] = bench.measure(name)
    # The model adds the least time of a kernel to each product, so it must not count as reading too.
    seconds["memory"] -= min(len(bench.sizes.matrices()) * seconds["kernel"], seconds["memory"] / 2)
    scales, kernels = Scales(), []
    for factor, (title, unit, work) in _RATES.items():
        rate, assumed = work(bench.sizes) / seconds[factor], work(Sizes()) / modelled_seconds(key, factor)
        kernels.append(_timed(title, unit, rate, assumed, factor))
        scales = _scaled(scales, factor, assumed / rate)
    least, assumed = seconds["kernel"] * 1e6, default_constants().generations[gpu.generation].kernel_us
    kernels.append(_timed("least kernel", "us", least, assumed, "kernel"))
    scales = _scaled(scales, "kernel", least / assumed)
    # Most of what the model counts for a launch is the engine's Python around it, so the two cannot be compared.
    kernels.append(_timed("launch", "us", seconds["launch"] * 1e6, None, None))
    for name, title in _COPIES.items():
        kernels.append(_timed(title, "GB/s", bench.sizes.copy_bytes / 1e9 / seconds[name], None, None))
    return structs.replace(new_profile(gpu, scales), device=bench.name, kernels=kernels)


def modelled_seconds(gpu: GpuKey, factor: str) -> float:
    """The part of a step that `factor` scales, for the batch that its kernel is timed on."""
    sizes = Sizes()
    requests = {
        "memory": [(1, 1)] * sizes.few_tokens,
        "decode_attention": [(1, sizes.context)] * sizes.decodes,
    }.get(factor, [(sizes.prompt, sizes.prompt)])
    batch = Batch(0)
    for new, context in requests:
        batch.add(new, context)
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "config.json"), "w", encoding="utf-8") as file:
            json.dump(sizes.config(), file)
        scenario = load_scenario({"gpu": gpu, "serve": ["vllm", "serve", folder], "kv_tokens": 1 << 20})
        nudged = Scales(**{factor: 1 + _NUDGE})
        slow, usual = (deploy(scenario, each).cost.gpu_time(batch)[0] for each in (nudged, Scales()))
    return max(int(slow - usual), 1) / _NUDGE / SECOND


def _identify(device: str, named: GpuKey | None) -> GpuKey:
    try:
        found = find_gpu(device).name
    except InputError:
        if named is None:
            raise InputError(
                f"{device} is not in the catalog. Name the GPU with --gpu, or give a --scenario with its data sheet."
            ) from None
        return named
    if isinstance(named, str) and find_gpu(named).name != found:
        raise InputError(f"This machine's GPU is {found}, not {named}. A profile is for the GPU that it is timed on.")
    return named or found


def _scaled(scales: Scales, factor: str, ratio: float) -> Scales:
    ratio = ratio if factor in _SAME_KERNELS else ratio**0.5
    return structs.replace(scales, **{factor: round(min(max(ratio, 0.01), 100), 3)})


def _timed(name: str, unit: str, measured: float, assumed: float | None, factor: str | None) -> TimedKernel:
    shown = assumed and float(f"{assumed:.4g}")
    return TimedKernel(name=name, unit=unit, measured=float(f"{measured:.4g}"), assumed=shown, factor=factor)
