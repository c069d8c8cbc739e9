"""What a router is told, and what it may read of a replica."""

from mypy_extensions import i64

from dryserve.cluster.routers.ranking import only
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
        self.at_rest = True  # it was empty then and has had no request since, so further polls would find the same

    def read(self, now: int) -> Engine:
        """The engine, brought up to the present so that its state can be read. That cuts its span short."""
        raise NotImplementedError

    def poll(self, now: int) -> None:
        """Bring the polled figures up to date."""
        raise NotImplementedError


class Router:
    def __init__(self, follows_replicas: bool, poll_period: int = 0, follows_prefills: bool = False) -> None:
        # If it does not, it is not told of ends in time, and replicas run only when a request reaches them.
        self.follows_replicas = follows_replicas
        self.follows_prefills = follows_prefills  # if it does not, it may hear of a first token late
        self.poll_period = poll_period  # picoseconds; 0 if it never polls
        self.by_number: dict[int, Replica] = {}  # those that take requests
        self.serving = 0  # the same as a set, for a Ranking

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        """Choose among those that take requests: at least one, in order of number. It is sent the request at once."""
        raise NotImplementedError

    def joined(self, replica: Replica) -> None:
        self.by_number[replica.number] = replica
        self.serving |= only(replica.number)

    def first_token(self, request: Request, replica: Replica) -> None:
        pass

    def ended(self, request: Request, replica: Replica) -> None:
        """Also called for a replica that is draining."""

    def left(self, replica: Replica) -> None:
        """It has failed or is draining, and gets no more requests."""
        del self.by_number[replica.number]
        self.serving ^= only(replica.number)

    def serves(self, replica: Replica) -> bool:
        return self.by_number.get(replica.number) is replica
