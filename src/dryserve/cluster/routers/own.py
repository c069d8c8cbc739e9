"""A router that the user wrote, and what it sees."""

from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any

from dryserve.cluster.routers.base import Replica, Router
from dryserve.errors import InputError
from dryserve.units import SECOND
from dryserve.workload.request import Request


class RequestView:
    """What a router can know of a request, which leaves out how long its answer will be."""

    def __init__(self, request: Request, now: int) -> None:
        self._request = request
        self._now = now

    @property
    def time_s(self) -> float:
        return self._now / SECOND

    @property
    def input_tokens(self) -> int:
        return self._request.input_tokens

    @property
    def priority(self) -> int:
        return self._request.priority

    @property
    def routing_key(self) -> str | None:
        return self._request.routing_key or None

    @property
    def program(self) -> int | None:
        program = self._request.program
        return None if program is None else int(program.number)

    def prefix(self, tokens: int) -> Hashable:
        """A key that is equal for two prompts if their first `tokens` are."""
        tokens = max(min(tokens, self.input_tokens), 0)
        return (self._request.text.at(tokens - 1) if tokens else None, tokens)


class ReplicaView:
    """A replica as it is at this moment."""

    def __init__(self, replica: Replica, router: "OwnRouter") -> None:
        self._replica = replica
        self._router = router

    @property
    def number(self) -> int:
        return self._replica.number

    @property
    def pool(self) -> str:
        return self._router.pool

    @property
    def load(self) -> int:
        return self._replica.load

    @property
    def queued(self) -> int:
        return self._replica.read(self._router.now).queued()

    @property
    def kv_usage(self) -> float:
        return self._replica.read(self._router.now).kv_usage()

    def cached_tokens(self, request: RequestView) -> int:
        return sum(self.cached_by_tier(request))

    def cached_by_tier(self, request: RequestView) -> tuple[int, int, int]:
        gpu, host, storage = self._replica.read(self._router.now).cached(request._request)
        return int(gpu), int(host), int(storage)


class OwnRouter(Router):
    def __init__(self, own: Any, pool: str) -> None:
        super().__init__(True)
        if not callable(getattr(own, "route", None)):
            raise InputError(
                "router: give a class or an object with a method route(request, replicas). "
                "A built-in router is named in the scenario, or in `overrides`."
            )
        router: Any = own() if isinstance(own, type) else own
        self.pool = pool
        self.now = 0
        self._name: str = type(router).__name__
        self._route: Callable[[RequestView, tuple[ReplicaView, ...]], object] = router.route
        self._views: dict[int, ReplicaView] = {}
        self._offered: tuple[ReplicaView, ...] = ()  # made anew when a replica has joined or left

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        self.now = now
        self._offered = self._offered or tuple([self._views[replica.number] for replica in replicas])
        answer = self._route(RequestView(request, now), self._offered)
        if isinstance(answer, ReplicaView) and self._views.get(answer.number) is answer:
            return self.by_number[answer.number]
        if isinstance(answer, Integral) and not isinstance(answer, bool) and int(answer) in self.by_number:
            return self.by_number[int(answer)]
        shown = "a replica that is not among them" if isinstance(answer, ReplicaView) else repr(answer)[:60]
        raise InputError(f"{self._name}.route must return one of the replicas it is given, or its number, not {shown}.")

    def joined(self, replica: Replica) -> None:
        super().joined(replica)
        self._views[replica.number] = ReplicaView(replica, self)
        self._offered = ()

    def left(self, replica: Replica) -> None:
        super().left(replica)
        del self._views[replica.number]
        self._offered = ()
