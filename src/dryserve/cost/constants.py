"""The physical constants of the cost model. Each belongs to a GPU generation, a kind of kernel or an engine."""

from functools import cache

from msgspec import Struct

from dryserve.catalog.tables import read_table


class GenerationConstants(Struct, frozen=True):
    bandwidth: float  # the share of the data sheet's memory bandwidth that reading a large matrix reaches
    matmul: float  # the share of its FLOPs that a large matrix product reaches
    attention: float  # the same for attention
    kernel_us: float  # the least that a kernel takes inside a CUDA graph


class KernelConstants(Struct, frozen=True):
    quantized_matmul: float  # how near an 8- or 4-bit product gets to its peak, against a 16-bit one
    expert_matmul: float  # the FLOPs of a grouped product over experts, against those of a dense one
    layer_kernels: int  # beside the matrix products: norms, RoPE, the cache write, attention, the activation
    routing_kernels: int  # top-k, sorting, scattering and summing in a layer of experts
    sampling_kernels: int  # once a step: the embedding, the last norm, sampling


class EngineConstants(Struct, frozen=True):
    step_us: float  # host time to schedule and launch a step
    request_us: float  # more for each request in it


class Constants(Struct, frozen=True):
    generations: dict[str, GenerationConstants]
    kernels: KernelConstants
    engines: dict[str, EngineConstants]


@cache
def default_constants() -> Constants:
    return read_table(__file__, "constants.json", Constants)
