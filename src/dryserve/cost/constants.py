"""The physical constants of the cost model. Each belongs to a GPU generation, a kind of kernel or an engine."""

from functools import cache

from msgspec import Struct

from dryserve.catalog.tables import read_table


class GenerationConstants(Struct, frozen=True):
    """Shares are of the data sheet's figure, and are what a large kernel reaches."""

    bandwidth: float  # reading weights
    kv_bandwidth: float  # reading the KV cache
    expert_bandwidth: float  # reading experts
    matmul: float
    expert_matmul: float  # a grouped product, against a dense one
    attention: float
    kernel_us: float  # the least that a kernel takes inside a CUDA graph
    attention_us: float  # the same for a layer's attention, which splits the keys and merges the parts
    routing_us: float  # the same for choosing, sorting and summing a layer's experts
    link_time: float  # a factor on the time that the bytes of a collective take, against a benchmark of it alone
    wait_us: float  # for the slowest rank to reach a collective, for each doubling of the ranks
    launch: float  # a factor on the host's time to launch its kernels
    most_flops: float  # the share that no kernel exceeds; over 1 where cards boost past the data sheet's clock
    unpack_rate: float  # billions of weights that one SM widens to 16 bits in a second
    watts_per_tflop: float  # of the GPU on which the shares of FLOPs were measured
    query_rows: int  # a decode's query heads for one KV head are padded to this many
    narrow_rows: int  # the same over a cache of fewer than 16 bits
    mixed_rows: int  # the same in a batch with prefills, whose kernel the decodes may share
    mixed_head_rows: float  # or there each query head to this many, in a kernel that does not pack them
    softmax_dim: int  # with narrower heads the softmax sets the pace of attention, not the products
    ramp_keys: int  # starting and ending a prefill's query costs as much as this many keys
    mxfp4: str  # the format whose kernels run MXFP4 weights
    settled: bool  # whether its kernels were already tuned in the engines' early releases


class FormatConstants(Struct, frozen=True):
    """Against 16-bit weights, each on its own units."""

    bandwidth: float
    matmul: float
    expert_bandwidth: float
    expert_matmul: float
    routing_us: float  # more than the generation's
    kernels: float  # for each product, with the quantising of its input
    expert_sm_tflops: float = 0  # the most that one SM reaches, where its plain cores scale or unpack the experts
    unpacks: bool = False  # whether the weights are widened, and multiplied in 16 bits
    fused: bool = False  # whether the kernel before a product quantises its input


class KernelConstants(Struct, frozen=True):
    ridge: float  # memory traffic and arithmetic overlap as a norm of this order: 1 is their sum
    expert_ridge: float  # the same for experts, some of which have many rows while others have few
    block_kernels: float  # beside the products of attention or an MLP: the norm, and RoPE or the activation
    latent_kernels: float  # more under MLA
    sampling_kernels: float  # once a step: the embedding, the last norm, sampling
    fused_kernels: float  # saved by fusing an all-reduce with the norm after it
    elementwise: float  # the share of memory bandwidth that norms, activations and copies reach
    sm_gb_s: float  # the most that they move through one SM
    input_ns: float  # for each input of a product whose few tiles leave SMs idle
    split_kernels: float  # the most that this adds, since the inputs can be split among SMs
    logit_bytes: float  # moved for each logit, to widen, normalise and sample it
    head_ns: float  # to start attention for one KV head of one request
    serial_ns: float  # for each key of a decode, however few others there are
    latent_attention: float  # the FLOPs that an MLA decode reaches, against other attention
    scan: float  # the share of FLOPs that the chunked scan of a Mamba or linear layer reaches
    expert_skew: float  # the variance of an expert's popularity, whose mean is 1
    expert_independence: float  # n tokens route as this power of n would, if they were independent
    expert_padding: float  # rows wasted in the last tile of each expert
    narrow_width: float  # an expert this wide on a rank reaches half the FLOPs of a wide one
    piece_us: float  # the GPU's pause between two pieces of a piecewise graph
    launch_spread: float  # the standard deviation of the ranks' times to launch a step, against their mean
    memory_kinds: dict[str, float]  # factors on the generation's shares of bandwidth


class EarlyConstants(Struct, frozen=True):
    """Factors on times in the releases before an engine's `tuned_since`, on generations that were then new."""

    latent_serial: float  # MLA decodes did not split their keys among SMs
    ring_latency: float


class EngineConstants(Struct, frozen=True):
    step_us: float  # host time to schedule a step and read its result
    request_us: float  # more for each request in it
    token_us: float  # more for each prompt token in it
    gap_us: float  # the GPU's time between steps, copying inputs and results, which no overlap hides
    gap_request_us: float  # more for each request
    launch_us: float  # host time for a kernel outside a graph
    routing_launches: float  # how many such launches a layer of experts adds
    piece_launch_us: float  # host time for a piece of a piecewise graph, with the attention after it
    http_us: float  # the API server's time for a request
    tokenize_us: float  # more for each token of its prompt
    latency_us: float  # the way to the scheduler, and the first token's way back
    stream_us: float  # more for each other stream that the API server and the client are serving
    tuned_since: str
    multicast_since: str  # the first release whose own all-reduce adds up in the switches


class Constants(Struct, frozen=True):
    generations: dict[str, GenerationConstants]
    formats: dict[str, FormatConstants]
    kernels: KernelConstants
    early: EarlyConstants
    engines: dict[str, EngineConstants]


@cache
def default_constants() -> Constants:
    return read_table(__file__, "constants.json", Constants)
