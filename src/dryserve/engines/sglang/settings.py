"""The settings of SGLang's scheduler, with every default resolved."""

from msgspec import Struct

from dryserve.engines.features.settings import Features
from dryserve.units import UNLIMITED


class HiCacheSettings(Struct, frozen=True, kw_only=True):
    """One scheduler's cache tiers. Times are picoseconds, for a token where they are floats."""

    host_tokens: int  # a whole number of pages
    host_time: float = 0.0
    layers: int = 1  # of a pipeline stage
    storage_tokens: int | None = None  # None without storage, and 0 without a limit
    storage_time: float = 0.0
    storage_latency: int = 0
    storage_shared: bool = True
    prefetch_threshold: int = 256
    prefetch_timeout_base: float = 1.0  # seconds
    prefetch_timeout_per_ki_token: float = 0.25


class HybridSettings(Struct, frozen=True, kw_only=True):
    """A model's second pool: of sliding windows or of states."""

    window: int = 0  # the earlier tokens that a sliding layer sees
    window_tokens: int = 0  # a whole number of pages
    state_slots: int = 0
    strategy: str = "no_buffer"
    state_chunk: int = 64  # a prefill kernel yields a state every so many tokens
    track_interval: int = 256  # a multiple of that, and of the page size
    typical_requests: int = UNLIMITED  # that it holds at the workload's usual length


class SglangSettings(Struct, frozen=True, kw_only=True):
    max_total_tokens: int  # a whole number of pages
    page_size: int
    context_length: int
    max_running_requests: int
    chunked_prefill_size: int  # 0 without chunking
    max_prefill_tokens: int = 16384
    prefill_max_requests: int = 0  # 0 without a limit
    schedule_policy: str = "fcfs"
    schedule_conservativeness: float = 1.0
    enable_mixed_chunk: bool = False
    disable_radix_cache: bool = False
    disable_overlap_schedule: bool = False
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    disable_priority_preemption: bool = False
    priority_scheduling_preemption_threshold: int = 10
    retraction_policy: str = "length"
    max_queued_requests: int = UNLIMITED
    scheduler_recv_interval: int = 1
    pp_size: int = 1
    stream_interval: int = 1
    radix_eviction_policy: str = "lru"
    radix_eviction_policy_config: dict[str, int] = {}
    hicache: HiCacheSettings | None = None
    hicache_write_policy: str = "write_through"
    hicache_storage_prefetch_policy: str = "timeout"
    hicache_storage_prefetch_retry_poll_interval: int = 8
    hicache_storage_prefetch_retry_max_attempts: int = 8
    features: Features = Features()
    hybrid: HybridSettings | None = None

    @property
    def overlaps(self) -> bool:
        """Whether the host prepares a step while the last one runs."""
        return not self.disable_overlap_schedule

    @property
    def caches_prefixes(self) -> bool:
        return not self.disable_radix_cache
