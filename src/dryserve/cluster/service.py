"""A deployment as its clients see it."""

from mypy_extensions import i64

from dryserve.cluster.pool import Owner, Pool
from dryserve.metrics.results import Outcome
from dryserve.workload.request import Request


class Service(Owner):
    """One pool, whose replicas both prefill and decode."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.clients = Owner()
        self.held: list[Request] = []  # at the router, while no replica serves
        pool.owner = self

    def send(self, request: Request, now: int) -> None:
        if self.pool.serving:
            self.dispatch(request, now)
        else:
            self.held.append(request)

    def dispatch(self, request: Request, now: int) -> None:
        self.pool.send(request, now)

    def ended(self, outcome: Outcome, status: i64, now: int) -> None:
        self.clients.ended(outcome, status, now)

    def lost(self, request: Request) -> None:
        """Its replica has failed. It will be sent again."""
