"""What a profile changes in the physical cost model."""

from typing import Annotated

from msgspec import Meta, Struct

Factor = Annotated[float, Meta(ge=0.01, le=100)]


class Scales(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Factors on the model's times: 1.1 is a tenth slower."""

    memory: Factor = 1.0  # reading weights and activations
    compute: Factor = 1.0  # the arithmetic of matrix products
    decode_attention: Factor = 1.0
    prefill_attention: Factor = 1.0
    kernel: Factor = 1.0  # the least that a kernel takes
    launch: Factor = 1.0  # launching kernels outside a CUDA graph
    collectives: Factor = 1.0
    host: Factor = 1.0  # preparing a step
    intake: Factor = 1.0  # HTTP, tokenising and streaming
