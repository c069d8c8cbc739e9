"""A replica with several schedulers behind one API server."""

from heapq import heappop, heappush

from mypy_extensions import i64

from dryserve.cost.base import Batch, Cost
from dryserve.engines.base import Engine, Listener
from dryserve.engines.pipeline import Pipeline
from dryserve.engines.server import Server
from dryserve.units import NEVER
from dryserve.workload.request import Request


class DataParallel(Engine):
    """Ranks take requests in turn. With `by_load`, as in vLLM, the turn only breaks ties among the least loaded."""

    def __init__(self, ranks: list[Server], by_load: bool, drivers: list[Engine] | None = None) -> None:
        """`drivers` are advanced in place of the ranks that they lead."""
        self.ranks = ranks
        self._drivers: list[Engine] = drivers or [*ranks]
        self._by_load = by_load
        self._turn: i64 = 0
        for number, rank in enumerate(ranks):
            rank.take_rank(number)

    def listen(self, listener: Listener) -> None:
        for rank in self.ranks:
            rank.listen(listener)

    def load(self) -> i64:
        return sum([int(rank.unfinished) for rank in self.ranks])

    def queued(self) -> i64:
        return sum([int(rank.queued()) for rank in self.ranks])

    def kv_usage(self) -> float:
        return sum([rank.kv_usage() for rank in self.ranks]) / len(self.ranks)

    def cached(self, request: Request) -> tuple[i64, i64, i64]:
        best = self.ranks[0].cached(request)
        for rank in self.ranks[1:]:
            found = rank.cached(request)
            if found[0] + found[1] + found[2] > best[0] + best[1] + best[2]:
                best = found
        return best

    def submit(self, request: Request, now: int) -> None:
        self._choose().submit(request, now)

    def cancel(self, request: Request, now: int) -> None:
        for rank in self.ranks:
            rank.cancel(request, now)

    def advance(self, until: int) -> None:
        for driver in self._drivers:
            driver.advance(until)

    def next_event(self) -> int:
        return min([driver.next_event() for driver in self._drivers])

    def _choose(self) -> Server:
        ranks = self.ranks
        chosen = ranks[self._turn]
        if self._by_load:
            for rank in ranks[self._turn :] + ranks[: self._turn]:
                if rank.unfinished < chosen.unfinished:
                    chosen = rank
        self._turn = (self._turn + 1) % len(ranks)
        return chosen


class Independent(DataParallel):
    """Ranks that share nothing. One rank's event leaves the others, and their spans, alone."""

    def __init__(self, ranks: list[Server], by_load: bool) -> None:
        super().__init__(ranks, by_load)
        self._due = [NEVER] * len(ranks)
        self._events: list[tuple[int, int]] = []  # a heap of (due, rank), some of them out of date
        self._stale = False  # whether any rank may have changed, as a transfer's end changes one after `advance`

    def submit(self, request: Request, now: int) -> None:
        rank = self._choose()
        rank.advance(now)
        rank.submit(request, now)
        self._set(int(rank.rank), rank.next_event())

    def cancel(self, request: Request, now: int) -> None:
        super().cancel(request, now)
        self._stale = True

    def advance(self, until: int) -> None:
        super().advance(until)
        self._stale = True

    def reach(self, until: int) -> None:
        while (due := self.next_event()) <= until:
            number = heappop(self._events)[1]
            self._due[number] = NEVER
            self.ranks[number].advance(due)  # to go on to `until` would cut its next span short
            self._set(number, self.ranks[number].next_event())

    def next_event(self) -> int:
        if self._stale:
            self._stale = False
            for number, rank in enumerate(self.ranks):
                self._set(number, rank.next_event())
        events = self._events
        while events and self._due[events[0][1]] != events[0][0]:
            heappop(events)
        return events[0][0] if events else NEVER

    def _set(self, number: int, due: int) -> None:
        if due != self._due[number]:
            self._due[number] = due
            if due < NEVER:
                heappush(self._events, (due, number))


class Lockstep(DataParallel):
    """Ranks that share layers take every step together: it starts when the last is ready, and ends with the slowest."""

    def __init__(self, ranks: list[Server], by_load: bool, cost: Cost, stages: i64) -> None:
        super().__init__(ranks, by_load)
        self._cost = cost
        self._pipeline = Pipeline(stages)
        self._nothing = Batch(cost.window)
        for rank in ranks:
            rank.led = True

    def advance(self, until: int) -> None:
        while True:
            due = self._next_pass()
            now = min(until, super().next_event() if due == NEVER else due)
            super().advance(now)
            if now == until:
                return
            if now == due:
                self._step(now)

    def next_event(self) -> int:
        return min(super().next_event(), self._next_pass() + 1)

    def _next_pass(self) -> int:
        due = -1
        for rank in self.ranks:
            if not rank.idle:
                due = max(due, rank.now)
        return NEVER if due < 0 else due

    def _step(self, now: int) -> None:
        batches = [self._nothing if rank.idle else rank.propose(now) for rank in self.ranks]
        prefilling = self.ranks[0].asks_to_decode and any(batch.decodes or batch.prefills for batch in batches)
        for at, rank in enumerate(self.ranks):
            if rank.undecided:
                batches[at] = rank.decide(not prefilling)
        host: i64 = -1
        stepping = []
        for at, batch in enumerate(batches):
            if batch.decodes or batch.prefills:
                host = max(host, self._cost.host_time(batch) + batch.extra_host)
                stepping.append(self.ranks[at])
                now = max(now, self.ranks[at].now)  # its pass may have waited for a copy
        launched_at = start = end = now
        if host >= 0:
            launched_at += int(host)
            start, end = self._launch(stepping, batches, launched_at)
            for rank in stepping:
                rank.pipeline.free_at = self._pipeline.free_at
        for at, rank in enumerate(self.ranks):
            if batches[at] is not self._nothing:
                rank.commit(launched_at, start, end)

    def _duration(self, batches: list[Batch]) -> i64:
        extra: i64 = 0
        for batch in batches:
            extra = max(extra, batch.extra_gpu)
        return self._cost.lockstep_time(batches) + extra

    def _launch(self, stepping: list[Server], batches: list[Batch], launched_at: int) -> tuple[int, int]:
        duration = self._duration(batches)
        ready_at = launched_at
        for rank in stepping:
            ready_at = max(ready_at, rank.earliest_start(launched_at, duration))
        return self._pipeline.run(ready_at, duration)
