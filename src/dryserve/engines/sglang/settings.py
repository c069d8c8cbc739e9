"""The settings of SGLang's scheduler, with every default resolved."""

from msgspec import Struct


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
