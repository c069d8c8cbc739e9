"""Feeds a workload to the replicas, on one virtual clock."""

from collections.abc import Callable
from heapq import heappop, heappush

from mypy_extensions import i64

from dryserve.cluster.routers import Router
from dryserve.engines.base import NEVER, Engine, Listener
from dryserve.units import NS
from dryserve.workload.request import Request, Workload


def serve(workload: Workload, engines: list[Engine], router: Router, pulse: Callable[[], None]) -> None:
    """Run until every request has ended. `pulse` is called every few thousand arrivals."""
    if workload.concurrency:
        _ClosedLoop(workload, engines, router, pulse).run()
    else:
        _open_loop(workload, engines, router, pulse)
    for engine in engines:
        engine.advance(NEVER)


def _open_loop(workload: Workload, engines: list[Engine], router: Router, pulse: Callable[[], None]) -> None:
    """Nothing that a replica does bears on the arrivals, so each runs only when a request reaches it."""
    while requests := workload.take():
        for request in requests:
            now = int(request.arrival_ns) * NS
            engine = engines[router.route(request, now)]
            engine.advance(now)
            engine.submit(request, now)
        pulse()


class _ClosedLoop(Listener):
    """Each end sends the next request, so replicas advance in the order of their events."""

    def __init__(self, workload: Workload, engines: list[Engine], router: Router, pulse: Callable[[], None]) -> None:
        super().__init__()
        self._workload = workload
        self._engines = engines
        self._router = router
        self._pulse = pulse
        self._idle_clients: i64 = workload.concurrency
        self._unsent: list[Request] = []  # the next is the last
        self._events: list[tuple[int, int]] = []
        self._due = [NEVER] * len(engines)  # an event at any other time is out of date

    def ended(self, request: Request, now: int) -> None:
        self._idle_clients += 1

    def run(self) -> None:
        for engine in self._engines:
            engine.listen(self)
        now = 0
        events = self._events
        while self._send(now):
            now = events[0][0]
            while events and events[0][0] == now:
                replica = heappop(events)[1]
                if self._due[replica] == now:
                    self._due[replica] = NEVER
                    self._engines[replica].advance(now)
                    self._watch(replica)

    def _send(self, now: int) -> bool:
        """Returns whether any request is left to send."""
        while self._idle_clients:
            if not self._unsent:
                self._pulse()
                self._unsent = self._workload.take()[::-1]
                if not self._unsent:
                    return False
            request = self._unsent.pop()
            self._idle_clients -= 1
            replica = self._router.route(request, now)
            self._engines[replica].advance(now)
            self._engines[replica].submit(request, now)
            self._watch(replica)
        return True

    def _watch(self, replica: int) -> None:
        due = self._engines[replica].next_event()
        if due != self._due[replica]:
            self._due[replica] = due
            if due != NEVER:
                heappush(self._events, (due, replica))
