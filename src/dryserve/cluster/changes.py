"""Replicas that join, drain and fail on a schedule."""

from typing import Final

from mypy_extensions import i64

from dryserve.cluster.clock import ARRIVALS, CHANGES, Actor, Clock
from dryserve.cluster.service import Service
from dryserve.metrics.results import NO_REPLICA, UNKNOWN, Outcome, Results
from dryserve.workload.request import Request

JOIN: Final = 0
DRAIN: Final = 1
FAIL: Final = 2


class Change(Actor):
    """The requests of a replica that fails are sent again after `retry_delay`, and their latencies go on counting."""

    def __init__(self, kind: i64, replica: int, service: Service, results: Results, retry_delay: int) -> None:
        super().__init__(CHANGES)
        self._kind = kind
        self._replica = replica
        self._service = service
        self._results = results
        self._retry_delay = retry_delay
        service.pool.ordered = service.pool.can_fail = True

    def wake(self, now: int) -> None:
        service = self._service
        pool = service.pool
        if self._kind == DRAIN:
            pool.drain(self._replica)
        elif self._kind == FAIL:
            lost = pool.fail(self._replica, now)
            for request in lost:
                service.lost(request)
            self._results.retries += len(lost)
            if lost:
                pool.clock.set(_Resend(lost, service), now + self._retry_delay)
        else:
            pool.join(self._replica)
            pool.clock.set(_Resend(service.held, service), now)
            service.held = []


class _Resend(Actor):
    def __init__(self, requests: list[Request], service: Service) -> None:
        super().__init__(ARRIVALS)
        self._requests = requests
        self._service = service

    def wake(self, now: int) -> None:
        for request in self._requests:
            self._service.send(request, now)


def run_to_the_end(clock: Clock, service: Service, results: Results) -> None:
    """Requests for which no replica ever comes back end last, and may set off others."""
    clock.run()
    while service.held:
        held, service.held = service.held, []
        for request in held:
            outcome = Outcome(request, request.sent_at)
            results.add(outcome, NO_REPLICA, UNKNOWN, clock.now)
            service.clients.ended(outcome, NO_REPLICA, clock.now)
        clock.run()
    service.pool.finish()
