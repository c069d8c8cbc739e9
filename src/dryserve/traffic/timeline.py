"""Every call of some traffic in order of time, as if the server took none."""

from heapq import heappop, heappush

from dryserve.workload.request import Request, Traffic, Workload


class _Source:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._batch: list[Request] = []
        self._ended = False

    def next(self) -> Request | None:
        if not self._batch and not self._ended:
            self._batch = self.workload.take()[::-1]
            self._ended = not self._batch
        return self._batch.pop() if self._batch else None


class Timeline:
    """`now_ns` is the time of the call that `next` gave last. Each program's `calls` counts down, as in a run."""

    def __init__(self, traffic: Traffic) -> None:
        self.now_ns = 0
        self._due: list[tuple[int, int, Request, _Source, bool]] = []
        self._pushed = 0
        for workload in traffic.workloads:
            source = _Source(workload)
            for _ in range(max(1, workload.concurrency)):
                if not self._start(source):
                    break

    def next(self) -> Request | None:
        if not self._due:
            return None
        self.now_ns, _, request, source, is_first = heappop(self._due)
        request.source = source.workload
        for follower in request.followers or []:
            follower.waits_for -= 1
            if follower.waits_for == 0:
                self._push(max(self.now_ns + int(follower.delay_ns), int(follower.arrival_ns)), follower, source, False)
        program = request.program
        if program is not None:
            program.calls -= 1
        frees_client = program is None or program.calls == 0
        if frees_client if source.workload.concurrency else is_first:
            self._start(source)
        return request

    def _start(self, source: _Source) -> bool:
        request = source.next()
        if request is not None:
            self._push(self.now_ns if source.workload.concurrency else int(request.arrival_ns), request, source, True)
        return request is not None

    def _push(self, due_ns: int, request: Request, source: _Source, is_first: bool) -> None:
        self._pushed += 1
        heappush(self._due, (due_ns, self._pushed, request, source, is_first))
