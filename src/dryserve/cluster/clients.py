"""Those who send a workload: at its own times, as their earlier calls end, or as a closed loop."""

from collections.abc import Callable

from mypy_extensions import i64

from dryserve.cluster.clock import ARRIVALS, Actor, Clock
from dryserve.cluster.pool import Owner
from dryserve.cluster.service import Service
from dryserve.metrics.results import COMPLETED, Outcome, Results
from dryserve.units import NS
from dryserve.workload.request import Request, Traffic, Workload


class _Source(Actor):
    """In a closed loop, a client is busy for a whole program."""

    def __init__(self, workload: Workload, clients: "Clients") -> None:
        super().__init__(ARRIVALS)
        self.workload = workload
        self.idle_clients: i64 = workload.concurrency
        self._clients = clients
        self._batch: list[Request] = []
        self._next: i64 = 0

    def wake(self, now: int) -> None:
        clients = self._clients
        closed = self.workload.concurrency > 0
        while (not closed or self.idle_clients) and self._refill():
            request = self._batch[self._next]
            due = now if closed else int(request.arrival_ns) * NS
            if due > now and not clients.clock.skip_to(due):
                clients.clock.set(self, due)
                return
            now = due
            self._next += 1
            self.idle_clients -= 1
            clients.send(request, self.workload, now)

    def _refill(self) -> bool:
        if self._next == len(self._batch):
            self._clients.pulse()
            self._batch = self.workload.take()
            self._next = 0
        return bool(self._batch)


class _Follower(Actor):
    def __init__(self, request: Request, workload: Workload, clients: "Clients") -> None:
        super().__init__(ARRIVALS)
        self._request = request
        self._workload = workload
        self._clients = clients

    def wake(self, now: int) -> None:
        self._clients.send(self._request, self._workload, now)


class Clients(Owner):
    """`pulse` is called every few thousand arrivals."""

    def __init__(
        self, traffic: Traffic, service: Service, clock: Clock, results: Results, pulse: Callable[[], None]
    ) -> None:
        self.clock = clock
        self.pulse = pulse
        self.sent: i64 = 0
        self._service = service
        self._results = results
        self._sources = {workload: _Source(workload, self) for workload in traffic.workloads}
        self._mixed = len(traffic.workloads) > 1
        self._programs: i64 = 0
        self._reacts = any(workload.concurrency > 0 or workload.has_programs for workload in traffic.workloads)
        service.clients = self
        service.pool.ordered = service.pool.ordered or self._reacts
        for source in self._sources.values():
            clock.set(source, 0)

    def send(self, request: Request, workload: Workload, now: int) -> None:
        request.source = workload
        request.ignore_eos = workload.ignore_eos
        request.sent_at = now
        if self._mixed or workload.has_programs:
            request.index = self.sent
        self.sent += 1
        self._results.reusable_tokens += request.note_sent()
        program = request.program
        if program is not None and program.number < 0:
            program.number = self._programs
            program.started_at = now
            self._programs += 1
        self._service.send(request, now)

    def ended(self, outcome: Outcome, status: i64, now: int) -> None:
        """A call that fails does not stop its program, but the program's task does not count as done."""
        if not self._reacts:
            return
        request = outcome.request
        workload = request.source
        assert workload is not None
        now = max(now, self.clock.now)
        for follower in request.followers or []:
            follower.waits_for -= 1
            if follower.waits_for == 0:
                due = max(now + int(follower.delay_ns) * NS, int(follower.arrival_ns) * NS)
                self.clock.set(_Follower(follower, workload, self), due)
        request.followers = None
        program = request.program
        if program is not None:
            program.calls -= 1
            program.failed = program.failed or status != COMPLETED
            if program.calls:
                return
            if not program.failed:
                self._results.add_task(request.group, now - program.started_at)
        if workload.concurrency:
            source = self._sources[workload]
            source.idle_clients += 1
            self.clock.set(source, now)
