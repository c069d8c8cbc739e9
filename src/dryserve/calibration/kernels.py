"""Times kernels with PyTorch, which drives CUDA and ROCm alike through `torch.cuda`."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from dryserve.calibration.sizes import SMALL, Sizes
from dryserve.errors import InputError

Work = Callable[[], object]

_GPU_SECONDS = 10.0  # for each kernel: long enough for the clock to settle at the power limit
_CPU_SECONDS = 0.02
_ROUND_SECONDS = 0.05
_TINY = 128
_TINY_KERNELS = 200
_FUSED_ATTENTION = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class Bench:
    """Each measurement is in seconds, for all the layers of `sizes`."""

    def __init__(self, device: str) -> None:
        with _explained(f"open {device}"):
            self._device = _open(device)
            self._on_gpu = self._device.type == "cuda"
            self.name: str = torch.cuda.get_device_name(self._device) if self._on_gpu else "cpu"
        self.sizes = Sizes() if self._on_gpu else SMALL

    def measure(self, kernel: str) -> float:
        with _explained(f"time {kernel} on {self.name}"), torch.inference_mode():
            torch.cuda.empty_cache()  # of the last measurement's tensors
            return float(getattr(self, f"_{kernel}")())

    def _memory(self) -> float:
        return self._products(self.sizes.few_tokens)

    def _compute(self) -> float:
        return self._products(self.sizes.prompt)

    def _decode_attention(self) -> float:
        """The heads that share a key go in as its rows, so that keys are read once, as the engines read them."""
        sizes = self.sizes
        queries = self._random(sizes.decodes, sizes.kv_heads, sizes.heads // sizes.kv_heads, sizes.head_dim)
        keys, values = (self._random(sizes.decodes, sizes.kv_heads, sizes.context, sizes.head_dim) for _ in range(2))
        return self._attention(queries, keys, values, causal=False)

    def _prefill_attention(self) -> float:
        sizes = self.sizes
        queries, keys, values = (self._random(1, sizes.heads, sizes.prompt, sizes.head_dim) for _ in range(3))
        return self._attention(queries, keys, values, causal=True)

    def _kernel(self) -> float:
        return self._time_in_graph(self._tiny_kernels()) / _TINY_KERNELS

    def _launch(self) -> float:
        """Outside a graph such kernels end before the host has launched the next."""
        return self._time(self._tiny_kernels()) / _TINY_KERNELS

    def _to_device(self) -> float:
        host, device = self._buffers()
        return self._time(lambda: device.copy_(host, non_blocking=True))

    def _to_host(self) -> float:
        host, device = self._buffers()
        return self._time(lambda: host.copy_(device, non_blocking=True))

    def _products(self, tokens: int) -> float:
        weights = [self._random(*shape) for shape in self.sizes.matrices()]
        inputs = {width: self._random(tokens, width) for width in {weight.shape[1] for weight in weights}}

        def work() -> None:
            for weight in weights:
                functional.linear(inputs[weight.shape[1]], weight)

        return self._time_in_graph(work)

    def _attention(self, queries: Any, keys: Any, values: Any, causal: bool) -> float:
        """The fastest of the fused kernels that this device has."""

        def work() -> None:
            for _ in range(self.sizes.layers):
                functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal)

        times = []
        for backend in _FUSED_ATTENTION:
            with sdpa_kernel(backend):
                if _has_kernel(work):
                    times.append(self._time(work))  # each takes far longer than its launch, so it needs no graph
        if not times:
            raise RuntimeError("no fused attention kernel runs")
        return min(times)

    def _tiny_kernels(self) -> Work:
        inputs, weight = self._random(self.sizes.few_tokens, _TINY), self._random(_TINY, _TINY)

        def work() -> None:
            for _ in range(_TINY_KERNELS):
                functional.linear(inputs, weight)

        return work

    def _buffers(self) -> tuple[Any, Any]:
        host = torch.zeros(self.sizes.copy_bytes, dtype=torch.uint8, pin_memory=self._on_gpu)
        return host, torch.zeros_like(host, device=self._device)

    def _random(self, *shape: int) -> Any:
        """Zeros would draw less power than real weights, and run at a higher clock."""
        return torch.randn(shape, dtype=torch.bfloat16, device=self._device)

    def _time_in_graph(self, work: Work) -> float:
        """A graph holds only addresses: `work` keeps its tensors alive."""
        if not self._on_gpu:
            return self._time(work)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on first use, which a capture forbids
            for _ in range(3):
                work()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            work()
        return self._time(graph.replay)

    def _time(self, work: Work) -> float:
        """The median of the later rounds; the earlier ones warm up."""
        seconds = _GPU_SECONDS if self._on_gpu else _CPU_SECONDS
        self._round(work, 1)
        repeats = max(1, int(min(_ROUND_SECONDS, seconds / 4) / self._round(work, 1)))
        rounds: list[float] = []
        end = time.monotonic() + seconds
        while len(rounds) < 4 or time.monotonic() < end:
            rounds.append(self._round(work, repeats))
        return median(rounds[len(rounds) // 2 :])

    def _round(self, work: Work, repeats: int) -> float:
        """A round is thousands of times as long as the wait for its end, so the host's clock will do."""
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if self._on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("The GPU has under 4 GiB free. Stop what runs on it, or use --device.") from None
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch could not {action} ({cause}). Is the GPU idle, and this build made for it?"
        ) from None


def _has_kernel(attention: Work) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # which say why each of the other kernels was not used
            attention()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def _open(name: str) -> Any:
    kind, _, number = name.lower().partition(":")
    if (kind, number) == ("cpu", ""):
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise InputError("--device must be cuda, cuda:N (on ROCm too) or cpu.")
    if not torch.cuda.is_available():
        raise InputError(
            f"PyTorch {torch.__version__} finds no GPU. Run this on the GPU's machine, with a CUDA or ROCm build."
        )
    if (index := int(number or 0)) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: the last GPU here is cuda:{torch.cuda.device_count() - 1}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
