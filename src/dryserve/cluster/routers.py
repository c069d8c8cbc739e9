"""Which replica gets a request."""

from mypy_extensions import i64

from dryserve.workload.request import Request


class Router:
    def route(self, request: Request, now: int) -> i64:
        raise NotImplementedError


class RoundRobin(Router):
    def __init__(self, replicas: i64) -> None:
        self._replicas = replicas
        self._last: i64 = -1

    def route(self, request: Request, now: int) -> i64:
        self._last = self._last + 1 if self._last + 1 < self._replicas else 0
        return self._last
