"""What routers read of a real scheduler. Nothing here may change it, not even the order of its evictions."""

from array import array
from itertools import takewhile
from typing import Any, Protocol

from .sglang_hybrid import kv_usage


class Probes(Protocol):
    def load(self) -> tuple[int, float]:
        """The requests that wait, and the share of the pool that requests hold."""

    def cached(self, prompt: list[int]) -> tuple[int, int]:
        """The tokens of a prompt that are on the GPU, and the further ones on the host."""


class VllmProbes:
    def __init__(self, core: Any) -> None:
        self._scheduler = core.scheduler
        self._hasher = core.request_block_hasher

    def load(self) -> tuple[int, float]:
        return self._scheduler.get_request_counts()[1], self._scheduler.kv_cache_manager.usage

    def cached(self, prompt: list[int]) -> tuple[int, int]:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        request = Request("probe", prompt, SamplingParams(), pooling_params=None, block_hasher=self._hasher)
        coordinator = self._scheduler.kv_cache_manager.coordinator
        gpu = int(coordinator.find_longest_cache_hit(request.block_hashes, len(prompt))[1])
        return gpu, self._on_host(request.block_hashes, gpu) if self._scheduler.connector else 0

    def _on_host(self, hashes: list[Any], start: int) -> int:
        from vllm.v1.kv_offload.base import LookupResult, make_offload_key

        manager, size = self._scheduler.connector.scheduler.manager, self._scheduler.block_size
        found = (manager.lookup(make_offload_key(name, 0), None) for name in hashes[start // size :])
        return int(size * len(list(takewhile(lambda result: result is not LookupResult.MISS, found))))


class SglangProbes:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def load(self) -> tuple[int, float]:
        scheduler = self._scheduler
        return len(scheduler.waiting_queue) + len(scheduler.grammar_manager), kv_usage(scheduler)

    def cached(self, prompt: list[int]) -> tuple[int, int]:
        from sglang.srt.mem_cache.radix_cache import RadixKey

        tree = self._scheduler.tree_cache.tree_core
        return int(tree.match_full_device_prefix(RadixKey(array("q", prompt), is_bigram=tree.is_eagle))[0]), 0
