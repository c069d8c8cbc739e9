"""HiCache's prefetch: while a request waits, the rest of its prompt is looked up in storage and read to the host."""

from collections import deque
from typing import Final

from mypy_extensions import i64

from dryserve.cache.hicache import Copy, HostCache
from dryserve.cache.leaves import Node
from dryserve.engines.sglang.queue import WaitingQueue
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import HiCacheSettings, SglangSettings
from dryserve.units import NEVER, SECOND
from dryserve.workload.request import Request

_UNSET: Final = -1


class TieredSequence(SglangSequence):
    def __init__(self, request: Request, now: int, max_tokens: i64, root: Node) -> None:
        super().__init__(request, now, max_tokens, root)
        self.fetch: Fetch | None = None
        self.fetched_from: i64 = 0  # the tokens that storage last gave it
        self.fetched_to: i64 = 0
        self.matched: i64 = 0  # on GPU and host, when it last tried a prefetch
        self.retries: i64 = 0
        self.retry_at: i64 = _UNSET  # a count of passes
        self.known_hit: i64 = 0  # where a hit ends for which there was no room
        self.deadline = NEVER
        self.timed_out = False


class Fetch:
    def __init__(self, sequence: TieredSequence, anchor: Copy, tokens: i64, hit: i64, due: int) -> None:
        self.sequence = sequence
        self.anchor = anchor  # the node that it goes on from
        self.tokens = tokens
        self.hit = hit  # and then the room that it has on the host
        self.due = due  # of the look-up
        self.read = 0  # its number on the link
        self.arrived: i64 = 0


class Prefetcher:
    def __init__(
        self, cache: HostCache, waiting: WaitingQueue, settings: SglangSettings, tiers: HiCacheSettings
    ) -> None:
        self.in_flight: i64 = 0  # tokens asked for
        self.retrying: dict[TieredSequence, None] = {}
        self._cache = cache
        self._links = cache.links
        self._waiting = waiting
        self._policy: str = settings.hicache_storage_prefetch_policy
        self._retry_interval: i64 = settings.hicache_storage_prefetch_retry_poll_interval
        self._most_retries: i64 = settings.hicache_storage_prefetch_retry_max_attempts
        self._threshold: i64 = max(tiers.prefetch_threshold, 1)
        self._timeout_s: float = tiers.prefetch_timeout_base
        self._timeout_s_a_page: float = settings.page_size / 1024 * tiers.prefetch_timeout_per_ki_token
        self._most_in_flight: i64 = tiers.host_tokens // 2
        self._look_ups: deque[Fetch] = deque()
        self._reads: deque[Fetch] = deque()
        self._unused: i64 = 0  # host memory that the next pass frees
        self._passes: i64 = 0

    def start(self, sequence: TieredSequence, known_hit: i64 = 0) -> None:
        cache = self._cache
        sequence.measured = sequence.known()
        sequence.match(cache, sequence.known() - 1)
        anchor = cache.reach
        start = sequence.matched = anchor.end
        if start and not anchor.backed:
            return
        if self.retrying:
            self.retrying.pop(sequence, None)
        keys = sequence.known() - 1 - sequence.lag
        end = known_hit if start < known_hit <= keys else cache.floor(keys)
        if sequence.timed_out or sequence.fetch is not None or end - start < self._threshold:
            return
        if self.in_flight >= self._most_in_flight:
            self._retry_later(sequence, known_hit)
            return
        links = self._links
        hit = links.look_up(sequence.runs[-1], start, end)
        fetch = sequence.fetch = Fetch(sequence, cache.hold(anchor), end - start, hit, links.now + links.latency)
        self._look_ups.append(fetch)
        self.in_flight += fetch.tokens

    def poll(self, stores: i64) -> None:
        """Only what had ended before the pass is seen, and so only the first `stores` of the writes."""
        unused, self._unused = self._unused, 0
        reads: i64 = len(self._reads)
        while self._look_ups and self._look_ups[0].due <= self._links.now:
            fetch = self._look_ups.popleft()
            if fetch.sequence.fetch is fetch:
                self._start_read(fetch)
        while reads and self._take_read(self._reads[0]):
            self._reads.popleft()
            reads -= 1
        self._cache.finish_stores(self._links.now, stores)
        self._cache.host_free += unused
        self._passes += 1
        if self.retrying:
            self._retry()

    def lets_in(self, sequence: TieredSequence) -> bool:
        """Whether the request is done waiting for storage. The policy may stop its prefetch for that."""
        fetch = sequence.fetch
        if fetch is None:
            return True
        if self._policy == "wait_complete" or (self._policy == "timeout" and not self._times_out(fetch)):
            return False
        if fetch.read:
            self._links.stop_read(fetch.read)
            self._finish(fetch)
        else:
            self._close(fetch)
            if not sequence.timed_out:
                self._retry_later(sequence, 0)
        return True

    def refetches(self, sequence: TieredSequence) -> bool:
        """After a match. If its prefix has been evicted while it waited, it tries storage again."""
        matched = sequence.node.end + sequence.host_hit
        if matched >= sequence.matched:
            return False
        if sequence.retries >= self._most_retries:
            sequence.matched = matched
            return False
        sequence.retries += 1
        self.start(sequence)
        return True

    def forget(self, sequence: TieredSequence) -> None:
        """It has left the queue."""
        if self.retrying:
            self.retrying.pop(sequence, None)
        sequence.deadline = NEVER
        sequence.timed_out = False
        fetch = sequence.fetch
        if fetch is not None:
            if fetch.read:
                self._links.stop_read(fetch.read)
            self._unused += fetch.arrived
            self._close(fetch)

    def next_event(self) -> int:
        if self.retrying:
            return self._links.now  # passes count towards a retry, and these take no time
        due = self._look_ups[0].due if self._look_ups else NEVER
        if self._reads:
            due = min(due, self._links.read_end(self._reads[0].read))
        for fetch in [*self._look_ups, *self._reads]:
            if fetch.sequence.fetch is fetch and fetch.sequence.deadline > self._links.now:
                due = min(due, fetch.sequence.deadline)
        return due

    def quiet_passes(self, most: i64) -> i64:
        """How many would find nothing to do here."""
        if self._look_ups or self._reads or self._unused:
            return 0
        head = self._waiting.start(1)[0] if self.retrying else None
        for sequence in self.retrying:
            if sequence.retry_at == _UNSET or sequence is head:
                return 0
            most = min(most, sequence.retry_at - self._passes - 1)
        return most

    def skip(self, passes: i64) -> None:
        self._passes += passes

    def _start_read(self, fetch: Fetch) -> None:
        cache = self._cache
        found = fetch.hit
        if found >= self._threshold and cache.host_free < found:
            cache.evict_host(found)
            fetch.hit = min(found, cache.host_free)
        if fetch.hit < self._threshold:
            self._close(fetch)
            self._retry_later(fetch.sequence, fetch.anchor.node.end + found if found >= self._threshold else 0)
            return
        cache.host_free -= fetch.hit
        fetch.read = self._links.read(fetch.hit)
        self._reads.append(fetch)

    def _take_read(self, fetch: Fetch) -> bool:
        ended = self._links.read_end(fetch.read) <= self._links.now
        arrived = self._links.take_read(fetch.read)
        if fetch.sequence.fetch is fetch:
            fetch.arrived = arrived
            if ended:
                self._finish(fetch)
        if ended:
            self._unused += fetch.hit - fetch.arrived
        return ended

    def _finish(self, fetch: Fetch) -> None:
        sequence, anchor = fetch.sequence, fetch.anchor.node
        end = anchor.end + fetch.arrived
        spare = self._cache.insert_fetched(anchor, sequence.runs, end)
        if spare < fetch.arrived:
            sequence.fetched_from, sequence.fetched_to = anchor.end + spare, end
        self._close(fetch)

    def _close(self, fetch: Fetch) -> None:
        fetch.sequence.fetch = None
        self._cache.release(fetch.anchor)
        self.in_flight -= fetch.tokens

    def _times_out(self, fetch: Fetch) -> bool:
        """The wait counts from the first pass that would have admitted the request."""
        sequence = fetch.sequence
        if sequence.deadline == NEVER:
            seconds = self._timeout_s + float(fetch.tokens // self._cache.page_size) * self._timeout_s_a_page
            sequence.deadline = self._links.now + int(seconds * float(SECOND)) + 1
        sequence.timed_out = self._links.now >= sequence.deadline
        if sequence.timed_out:
            self.retrying.pop(sequence, None)
        return sequence.timed_out

    def _retry_later(self, sequence: TieredSequence, known_hit: i64) -> None:
        self.retrying[sequence] = None
        sequence.retry_at = _UNSET
        sequence.known_hit = known_hit

    def _retry(self) -> None:
        """A miss is looked up again some passes later, unless the request is next in line."""
        head = self._waiting.start(1)[0]
        ready: list[TieredSequence] = []
        for sequence in list(self.retrying):
            if sequence is head or sequence.retries >= self._most_retries or self._retry_interval <= 0:
                del self.retrying[sequence]
            elif sequence.retry_at == _UNSET:
                sequence.retry_at = self._passes + self._retry_interval
            elif sequence.retry_at <= self._passes:
                del self.retrying[sequence]
                ready.append(sequence)
        if len(ready) > 1:
            ready.sort(key=self._waiting.place)
        for sequence in ready:
            sequence.retries += 1
            self.start(sequence, sequence.known_hit)
