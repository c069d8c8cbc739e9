"""HiCache in virtual time. SGLang's cache and controller decide; its streams, threads and storage are replaced."""

from collections import deque
from math import inf
from queue import Queue
from types import SimpleNamespace
from typing import Any

from msgspec import json
from sglang.srt.managers.cache_controller import PrefetchAck
from sglang.srt.mem_cache.l2_transfer import TransferCompletion

from .link import Link
from .protocol import SECOND, Setup

_NO_HASH = "0" * 64  # storage goes by tokens, so SGLang's hashes are never compared
_PREFETCH_KEYS = ("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token")


def flags(setup: Setup) -> dict[str, Any]:
    """The backend's name and settings are never the user's, and `no_backend` stands in for this one."""
    tiers = setup.tiers
    if not tiers:
        return {}
    ratio = (tiers["host_tokens"] - setup.page_size + 0.5) / (setup.pages * setup.page_size)  # SGLang adds a page
    if tiers["storage_tokens"] is None:
        return {"hicache_ratio": ratio}
    config = json.encode({key: tiers[key] for key in _PREFETCH_KEYS}).decode()
    return {"hicache_ratio": ratio, "hicache_storage_backend": "file", "hicache_storage_backend_extra_config": config}


class _NoBackend:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def no_backend(*args: object, **kwargs: object) -> Any:
    return _NoBackend()


def make_queues(controller: Any) -> None:
    """In place of starting the storage threads."""
    for name in ("prefetch_hit_queue", "ack_prefetch_queue", "ack_backup_queue", "host_mem_release_queue"):
        setattr(controller, name, Queue())


class _Alarm:
    """A CUDA event, or the timer of a wait for storage."""

    running = True

    def __init__(self, link: Link, at: int) -> None:
        self.at = at
        self._link = link

    def query(self) -> bool:
        return self.at <= self._link.now

    def synchronize(self) -> None:
        self._link.now = max(self._link.now, self.at)

    def elapsed(self) -> float:
        return inf if self.query() else 0.0


class Tiers:
    def __init__(self, scheduler: Any, link: Link, setup: Setup) -> None:
        self.refetched = False  # whether this pass has left a request for the next
        self._scheduler = scheduler
        self._cache = scheduler.tree_cache
        self._controller = controller = self._cache.cache_controller
        self._link = link
        self._page_size = setup.page_size
        self._latency: int = setup.tiers["storage_latency"]
        self._look_ups: deque[tuple[int, Any]] = deque()
        self._stores: deque[tuple[int, Any]] = deque()
        self._reads: dict[Any, int] = {}
        self._stored_end = 0
        self._lag = int(scheduler.spec_algorithm.is_eagle())  # a pair of tokens belongs to the text of its second
        controller.l2_transfer_engine.submit_device_to_host = lambda copies: self._copy("write", copies)
        controller.l2_transfer_engine.submit_host_to_device = lambda copies, **_: self._copy("load", copies)
        controller.prefetch_queue = SimpleNamespace(put=lambda operation: None)
        controller.prefetch_buffer = SimpleNamespace(put=self._read)
        controller.backup_queue = SimpleNamespace(put=self._store)

    def look_up(self, request: Any) -> None:
        """After SGLang may have begun a prefetch."""
        ongoing = self._cache.ongoing_prefetch.get(request)
        if ongoing is None or ongoing.operation.all_hash_values is not None:
            return
        operation, key = ongoing.operation, ongoing.prefetch_key
        start = operation.storage_start
        hit = self._link.transfer(
            "look_up", key.token_ids[len(key) - 1 + self._lag] - self._lag, start, start + len(key)
        )
        operation.storage_hit_count = hit
        operation.hash_value = operation.all_hash_values = [_NO_HASH] * (hit // self._page_size)
        self._look_ups.append((self._link.now + self._latency, operation))

    def will_store(self, node: int) -> None:
        self._stored_end = self._cache.tree_core.collect_path_info([node])[0][-1].path_end

    def stop_read(self, operation: Any) -> None:
        if operation in self._reads:
            self._link.transfer("stop_read", self._reads[operation])

    def time_wait(self, operation: Any) -> None:
        wait = self._cache._storage_prefetch_wait.get(operation.handle)
        if wait is not None and not isinstance(wait.timer, _Alarm):
            wait.timer = _Alarm(self._link, self._link.now + int(wait.timeout_s * SECOND) + 1)

    def poll(self) -> None:
        """As a pass begins, do what the threads would have done by now."""
        self.refetched = False
        controller, now = self._controller, self._link.now
        for moving, done in ((self._look_ups, "prefetch_hit_queue"), (self._stores, "ack_backup_queue")):
            while moving and moving[0][0] <= now:
                getattr(controller, done).put(moving.popleft()[1])
        for operation, number in list(self._reads.items()):
            ended = self._link.transfer("read_end", number) <= now
            arrived = self._link.transfer("take_read", number)
            controller.ack_prefetch_queue.put(
                PrefetchAck(operation.request_id, operation, arrived, completed_req=ended)
            )
            if not ended:
                break
            del self._reads[operation]

    def next_pass(self) -> int:
        """After a pass with nothing to launch or wait for. With nothing in transit it is now."""
        cache, controller, now = self._cache, self._controller, self._link.now
        if not (cache.ongoing_write_through or cache.ongoing_load_back or cache.ongoing_prefetch or self._stores):
            return now
        dues = [ack.finish_event.at for ack in controller.ack_write_queue + controller.ack_load_queue]
        dues += [moving[0][0] for moving in (self._look_ups, self._stores) if moving]
        dues += [self._link.transfer("read_end", number) for number in list(self._reads.values())[:1]]
        waits = [wait for request, wait in cache._storage_prefetch_wait.items() if request in cache.ongoing_prefetch]
        dues += [wait.timer.at for wait in waits if wait.timer.at > now]
        if cache.enable_storage and cache.storage_prefetch_retries._pending:
            dues.append(now)
        return self._link.transfer("rest", min(dues), len(self._scheduler.waiting_queue))

    def _copy(self, what: str, copies: list[Any]) -> Any:
        end = _Alarm(self._link, self._link.transfer(what, len(copies[0].host_indices)))
        return TransferCompletion(end, end, False)

    def _read(self, operation: Any) -> None:
        self._reads[operation] = self._link.transfer("read", operation.storage_hit_count)

    def _store(self, operation: Any) -> None:
        tokens, end = operation.token_ids, self._stored_end
        due = self._link.transfer("store", tokens[-1] - self._lag, end - len(operation.host_indices), end)
        self._stores.append((due, operation))
