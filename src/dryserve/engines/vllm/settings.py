"""The settings of vLLM's scheduler, with every default resolved."""

from msgspec import Struct


class VllmSettings(Struct, frozen=True, kw_only=True):
    num_gpu_blocks: int  # with the null block
    block_size: int
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    async_scheduling: bool = True
    scheduler_reserve_full_isl: bool = True
