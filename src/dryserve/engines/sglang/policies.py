"""`--schedule-policy` and `--enable-priority-scheduling`. SGLang's sorts are stable, and its matches use the cache."""

from collections import Counter
from random import Random

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.engines.sequence import Sequence
from dryserve.engines.sglang.depth_first import DepthFirstQueue
from dryserve.engines.sglang.line import Line, request_at, requests_at
from dryserve.engines.sglang.queue import MOST_MATCHES, NEW, SORTED, WaitingQueue
from dryserve.engines.sglang.resting import RestingQueue
from dryserve.engines.sglang.sequence import Place, SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.sglang.shortest_first import ShortestFirstQueue
from dryserve.units import UNLIMITED
from dryserve.workload.request import Run


def waiting_queue(cache: RadixCache, settings: SglangSettings, seed: int) -> WaitingQueue:
    policy = settings.schedule_policy
    if settings.enable_priority_scheduling or policy == "lof":
        return RankedQueue(cache, settings)
    if policy == "random":
        return RandomQueue(cache, settings, seed)
    if policy == "routing-key":
        return RoutingKeyQueue(cache, settings)
    if policy == "fcfs" or settings.disable_radix_cache:
        return WaitingQueue(cache, settings)
    if policy == "dfs-weight":
        return DepthFirstQueue(cache, settings)
    if policy == "shortest-prefill-first":
        return RestingQueue(cache, settings) if settings.hybrid is None else ShortestFirstQueue(cache, settings)
    return MatchedQueue(cache, settings)


class RankedQueue(WaitingQueue):
    """Priority, lof or both, where the order depends on the request alone."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._longest_output: bool = settings.schedule_policy == "lof"
        self._by_urgency = Line() if settings.max_queued_requests < UNLIMITED else None

    def add(self, sequence: SglangSequence) -> None:
        super().add(sequence)
        if self._by_urgency is not None:
            self._by_urgency.add((sequence.rank, sequence.entry, sequence))

    def remove(self, sequence: SglangSequence) -> None:
        super().remove(sequence)
        if self._by_urgency is not None:
            self._by_urgency.remove((sequence.rank, sequence.entry, sequence))

    def least_urgent(self, newest: SglangSequence) -> SglangSequence:
        return newest if self._by_urgency is None else request_at(self._by_urgency.last())

    def sort(self, running: list[Sequence]) -> None:
        for one in self._take_newcomers():
            self._put(one, (SORTED, one.rank, -one.max_tokens if self._longest_output else 0, one.entry, one))
        super().sort(running)


class MatchedQueue(WaitingQueue):
    """lpm and hrrn, which leave a long queue as it is."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._by_hit: bool = settings.schedule_policy == "lpm"

    def sort(self, running: list[Sequence]) -> None:
        if self.size > MOST_MATCHES:
            super().sort(running)
            return
        before = self.start(self.size)
        starts: set[Run] = set()
        keys: dict[SglangSequence, tuple[float, int]] = {}
        for at, one in enumerate(before):
            one.match(self._cache, one.known())
            keys[one] = 1.0 if one.follows(starts) else -self._merit(one), at if self._by_hit else one.request.index
        after = sorted(before, key=keys.__getitem__)
        if after != before:
            self._arrange(after)

    def _merit(self, sequence: SglangSequence) -> float:
        hit = min(sequence.node.end + sequence.host_hit, sequence.known() - 1)
        if self._by_hit:
            return float(hit)
        uncached = sequence.input_tokens - hit
        return float(self._prefilled - sequence.prefilled_before) / float(uncached) if uncached > 0 else float("inf")


class RoutingKeyQueue(WaitingQueue):
    """Its line is in the order of the keys. Those that ran at the last sort are read first, the most frequent first."""

    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        super().__init__(cache, settings)
        self._running_keys: dict[str, int] = {}  # with their turns

    def sort(self, running: list[Sequence]) -> None:
        counts = Counter([one.request.routing_key for one in running if one.request.routing_key])
        if counts:
            self._running_keys = {key: at for at, key in enumerate(sorted(counts, key=lambda key: (-counts[key], key)))}
            for one in self._take_newcomers():
                self._put(one, (SORTED, one.request.routing_key, one.entry, one))
        super().sort(running)

    def place(self, sequence: SglangSequence) -> Place:
        place = sequence.place
        return place if place[0] == NEW else (SORTED, self._running_keys.get(place[1], UNLIMITED), place)

    def _start_of(self, line: Line, count: i64) -> list[SglangSequence]:
        if line.size <= len(self._running_keys):
            return sorted(requests_at(line.first(line.size)), key=self.place)[:count]
        places: list[Place] = []
        for key in self._running_keys:
            if len(places) < count:
                lane = line.first(count - len(places), (SORTED, key))
                places.extend([place for place in lane if place[1] == key])
        places.extend([place for place in line.first(count) if place[1] not in self._running_keys])
        return requests_at(places[:count])


class RandomQueue(WaitingQueue):
    """A long one draws each place when it is first read, which is a shuffle that stops early."""

    def __init__(self, cache: RadixCache, settings: SglangSettings, seed: int) -> None:
        super().__init__(cache, settings)
        self._random = Random(seed)
        self._last_shuffled: i64 = 0  # the last entry before a long queue was sorted
        self._shuffled: i64 = 0  # how many of those still wait
        self._drawn: dict[SglangSequence, int] = {}  # with their turns
        self._draws: i64 = 0

    def remove(self, sequence: SglangSequence) -> None:
        super().remove(sequence)
        if sequence.entry <= self._last_shuffled:
            self._shuffled -= 1
            self._drawn.pop(sequence, None)

    def sort(self, running: list[Sequence]) -> None:
        self._drawn.clear()
        if self.size > MOST_MATCHES:
            self._last_shuffled, self._shuffled = self._entries, self.size
        else:
            self._last_shuffled = self._shuffled = 0
            sequences = self.start(self.size)
            self._random.shuffle(sequences)
            self._arrange(sequences)
        super().sort(running)

    def start(self, count: i64, adapters: list[str] | None = None) -> list[SglangSequence]:
        if self._shuffled == 0:
            return super().start(count, adapters)
        lines = self._lines(adapters)
        # Only a scan names adapters, and that comes before any newcomer.
        among: i64 = self._shuffled if adapters is None else sum([int(line.size) for line in lines])
        sequences = [one for one in self._drawn if adapters is None or one.adapter in adapters]
        while len(sequences) < min(count, among):
            drawn = _at(lines, self._random.randrange(among))
            if drawn not in self._drawn:
                self._draw(drawn)
                sequences.append(drawn)
        if adapters is None and count > among:
            sequences.extend(requests_at(self._line.first(count - among, (NEW, self._last_shuffled + 1))))
        return sequences[:count]

    def place(self, sequence: SglangSequence) -> Place:
        if sequence.entry > self._last_shuffled:
            return sequence.place
        return (SORTED, self._drawn.get(sequence, UNLIMITED), self._random.random())

    def _draw(self, sequence: SglangSequence) -> None:
        self._draws += 1
        self._drawn[sequence] = self._draws


def _at(lines: list[Line], index: i64) -> SglangSequence:
    for line in lines:
        if index < line.size:
            return request_at(line.at(index))
        index -= line.size
    raise IndexError(index)
