"""The settings of vLLM's scheduler, with every default resolved."""

from math import lcm
from typing import Literal

from msgspec import Struct

from dryserve.engines.features.settings import Features
from dryserve.units import UNLIMITED

CacheKind = Literal["full", "window", "chunk", "state"]


class CacheGroup(Struct, frozen=True):
    """Layers of one kind that share a block table."""

    kind: CacheKind
    layers: int
    block_size: int
    window: int = 0  # or the length of a chunk, within which Llama 4's local layers attend

    def most_blocks(self, length: int, in_flight: int) -> int:
        """That a request holds in a group with keys. A window need not start where a block does."""
        if self.kind == "full":
            return -(-length // self.block_size)
        if self.kind == "chunk":
            return -(-min(self.window + in_flight, length) // self.block_size)
        return -(-min(self.window - 1 + in_flight, length) // self.block_size) + 1


class Hybrid(Struct, frozen=True, kw_only=True):
    """The KV cache of a model with sliding-window or state layers. Its groups draw on one pool of blocks."""

    groups: tuple[CacheGroup, ...]  # in vLLM's order
    retention_interval: int | None = 0  # None keeps every window and state for later hits
    checkpoints: bool = False  # whether a prefill can save a state on its way through a chunk
    draft_states: int = 0  # that a request holds in each state group besides its own

    def alignment(self) -> int:
        """Hits are multiples of so many tokens."""
        return lcm(*(group.block_size for group in self.groups))

    def blocks(self, length: int, in_flight: int, states: int) -> int:
        """The most that a request holds, with so many tokens in flight and so many `states` besides its drafts'."""
        return sum(
            states + self.draft_states if group.kind == "state" else group.most_blocks(length, in_flight)
            for group in self.groups
        )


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
    scheduling_policy: str = "fcfs"
    watermark: float = 0.0
    long_prefill_token_threshold: int = 0
    long_prefill_token_threshold_adaptive: bool = False
    prefill_schedule_interval: int = 1
    max_num_active_seqs: int = UNLIMITED
    max_num_scheduled_tokens: int = UNLIMITED
    max_num_queued_reqs: int = UNLIMITED
    max_num_queued_tokens: int = UNLIMITED
    pipeline_parallel_size: int = 1
    stream_interval: int = 1
    host_blocks: int = 0  # of the CPU tier
    host_block_time: int = 0  # picoseconds to copy one, either way
    features: Features = Features()
    hybrid: Hybrid | None = None

    @property
    def overlaps(self) -> bool:
        """Whether the host prepares a step while the last one runs."""
        return self.async_scheduling

    @property
    def caches_prefixes(self) -> bool:
        return self.enable_prefix_caching
