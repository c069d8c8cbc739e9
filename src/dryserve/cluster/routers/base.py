"""What a router is told, and what it may read of a replica."""

from mypy_extensions import i64

from dryserve.engines.base import Engine
from dryserve.workload.request import Request


class Replica:
    """One replica's life: a replica that fails and comes back is a new one with the same number."""

    def __init__(self, number: i64, engine: Engine) -> None:
        self.number = number
        self.engine = engine
        self.load: i64 = 0  # requests sent to it that have not ended
        # As of the router's last poll, once `poll` has been called.
        self.polled_queue: i64 = 0
        self.polled_kv_usage = 0.0

    def read(self, now: int) -> Engine:
        """The engine, brought up to the present so that its state can be read. That cuts its span short."""
        raise NotImplementedError

    def poll(self, now: int) -> None:
        """Bring the polled figures up to date."""
        raise NotImplementedError


class Router:
    def __init__(self, follows_replicas: bool, poll_period: int = 0) -> None:
        # If it does not, it is not told of ends in time, and replicas run only when a request reaches them.
        self.follows_replicas = follows_replicas
        self.poll_period = poll_period  # picoseconds; 0 if it never polls

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        """Choose among those that take requests: at least one, in order of number."""
        raise NotImplementedError

    def first_token(self, request: Request, replica: Replica) -> None:
        """It may come late, unless the replica is read first."""

    def ended(self, request: Request, replica: Replica) -> None:
        """Also called for each request of a replica that fails."""

    def left(self, replica: Replica) -> None:
        """It has failed or is draining, and gets no more requests."""


class RoundRobin(Router):
    def __init__(self) -> None:
        super().__init__(False)
        self._turn: i64 = 0

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        if self._turn >= len(replicas):
            self._turn = 0
        self._turn += 1
        return replicas[self._turn - 1]
