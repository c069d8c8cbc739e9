"""Replicas of one kind behind a router."""

from bisect import bisect_left, insort
from collections.abc import Callable

from mypy_extensions import i64, mypyc_attr

from dryserve.cluster.clock import COMPLETIONS, Actor, Clock
from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.samples import Family, Sampling
from dryserve.engines.base import Claim, Engine, Listener
from dryserve.metrics.results import Outcome
from dryserve.units import NEVER
from dryserve.workload.request import Request
from dryserve.workload.sample import Sample


@mypyc_attr(allow_interpreted_subclasses=True)
class Owner:
    """Whoever sends requests to a pool. Nothing here may advance an engine, as one is running."""

    def ended(self, outcome: Outcome, status: i64, now: int) -> None:
        raise NotImplementedError

    def claimed(self, outcome: Outcome, claim: Claim, member: "Member") -> None:
        """See `Listener.claimed`."""


class Member(Replica):
    """A replica as its pool runs it."""

    def __init__(self, number: i64, engine: Engine, pool: "Pool") -> None:
        super().__init__(number, engine)
        self.pool = pool
        self.failed = False
        self.requests: dict[int, Request] = {}  # in flight, kept only where replicas can fail
        self.families: dict[Request, Family] = {}  # of the requests in flight that have several samples
        self._alarm = _Alarm(self)
        self._reports = _Reports(self)
        self._polled_at = -1
        engine.listen(self._reports)

    def read(self, now: int) -> Engine:
        self.poll(now)
        self.engine.advance(now)
        return self.engine

    def reach(self, now: int) -> None:
        self.poll(now)
        self.engine.reach(now)

    def poll(self, now: int) -> None:
        """Polls are made up for only when they are needed, or before the engine moves past one."""
        period = self.pool.router.poll_period
        if period and now - self._polled_at >= (period if self._polled_at >= 0 else 0):
            self._polled_at = now - now % period
            self.engine.advance(self._polled_at)
            self.polled_queue = self.engine.queued()
            self.polled_kv_usage = self.engine.kv_usage()
            self.at_rest = self.load == 0 and self.polled_kv_usage == 0.0

    def submit(self, request: Request, now: int) -> None:
        self.load += 1
        self.at_rest = False
        if self.pool.can_fail:
            self.requests[request.index] = request
        if request.samples == 1:
            self.reach(now)
            self.engine.submit(request, now)
        else:
            self.read(now)
            family = self.families[request] = Family(request, self, self._reports, self.pool.ready_to_sample(), now)
            family.start(now)
        self.watch()

    def cancel(self, request: Request, now: int) -> None:
        engine = self.read(now)
        if request in self.families:
            self.families[request].cancel(now)
        else:
            engine.cancel(request, now)
        self.watch()

    def watch(self) -> None:
        """Call after anything that may bring the engine's next event forward."""
        if self.pool.ordered:
            self.pool.clock.set(self._alarm, NEVER if self.failed else self.engine.next_event())


class _Alarm(Actor):
    def __init__(self, member: Member) -> None:
        super().__init__(COMPLETIONS, member.number << 1 | (1 if member.pool.prefills else 0))
        self._member = member

    def wake(self, now: int) -> None:
        self._member.reach(now)
        self._member.watch()


class _Reports(Listener):
    def __init__(self, member: Member) -> None:
        super().__init__()
        self._member = member
        self.wants_first_tokens = member.pool.router.follows_prefills

    def first_token(self, request: Request) -> None:
        if isinstance(request, Sample):
            self._member.families[request.parent].first_token(request)
        else:
            self._member.pool.router.first_token(request, self._member)

    def stirred(self) -> None:
        self._member.watch()

    def claimed(self, outcome: Outcome, claim: Claim) -> None:
        request = outcome.request
        if isinstance(request, Sample):
            self._member.families[request.parent].claimed(claim)
        else:
            self._member.pool.owner.claimed(outcome, claim, self._member)

    def ended(self, outcome: Outcome, status: i64, now: int) -> None:
        member, request = self._member, outcome.request
        if isinstance(request, Sample):
            member.families[request.parent].ended(request, outcome, status, now)
            return
        if request.samples > 1:
            del member.families[request]
        member.load -= 1
        if member.pool.can_fail:
            del member.requests[request.index]
        member.pool.router.ended(request, member)
        member.pool.owner.ended(outcome, status, now)


class Pool:
    """Unless `ordered`, nothing depends on when requests end, and a replica runs only when a request reaches it."""

    def __init__(
        self, clock: Clock, router: Router, start: Callable[[int], Engine], replicas: int, prefills: bool
    ) -> None:
        self.prefills = prefills  # whether that is all its replicas do
        self.clock = clock
        self.router = router
        self.owner = Owner()
        self.ordered = router.follows_replicas
        self.can_fail = False
        self.sampling: Sampling | None = None
        self.members: list[Member] = []  # by number
        self.serving: list[Replica] = []
        self._start = start
        for number in range(replicas):
            self.join(number)

    def send(self, request: Request, now: int) -> None:
        self.members[self.router.route(request, self.serving, now).number].submit(request, now)

    def ready_to_sample(self) -> Sampling:
        """Samples that wait for a warm-up must hear of its end in time. Runs without any are spared that."""
        assert self.sampling is not None
        if self.sampling.warms_up and not self.ordered:
            self.ordered = True
            for member in self.members:
                member.watch()
        return self.sampling

    def join(self, number: int) -> None:
        """A new number, or that of a replica which has failed. It starts with an empty cache."""
        member = Member(number, self._start(number), self)
        self.members[number : number + 1] = [member]
        insort(self.serving, member, key=_number)
        self.router.joined(member)

    def drain(self, number: int) -> None:
        member = self.members[number]
        if self.router.serves(member):
            del self.serving[bisect_left(self.serving, number, key=_number)]
            self.router.left(member)

    def fail(self, number: int, now: int) -> list[Request]:
        """Returns the requests that it had."""
        member = self.members[number]
        if member.failed:
            return []
        member.read(now)
        self.drain(number)
        member.failed = True
        for family in member.families.values():
            family.abandoned = True
        member.watch()
        return list(member.requests.values())

    def finish(self) -> None:
        for member in self.members:
            if not member.failed:
                member.engine.advance(NEVER)


def _number(replica: Replica) -> int:
    return replica.number
