"""Separate prefill and decode: a request visits a replica of each pool, and its KV moves between them."""

from collections.abc import Callable

from mypy_extensions import i64

from dryserve.cluster.carrier import Carrier
from dryserve.cluster.clock import CHANGES, Actor, Clock
from dryserve.cluster.pool import Member, Owner, Pool
from dryserve.cluster.service import Service
from dryserve.engines.base import Claim
from dryserve.metrics.results import COMPLETED, UNKNOWN, Outcome, Results
from dryserve.units import SECOND
from dryserve.workload.request import Request

Place = tuple[int, int]  # a replica, and one of its data-parallel ranks
Sender = Callable[[Place, Place, int, int], int]  # starts the KV of so many tokens at a time; gives the transfer


class _Side:
    """A request's stay on one replica, and the KV memory that it holds there."""

    def __init__(self, member: Member, claim: Claim) -> None:
        self.member = member
        self.claim = claim
        self.place: Place = int(member.number), int(claim.rank)

    def settle(self, prefill: Outcome, now: int) -> None:
        if not self.member.failed:
            self.member.read(now)
            self.claim.settle(prefill, now)
            self.member.watch()


class _Passage(Actor):
    """One attempt at a request. It wakes to take its next step, as engines cannot be touched while one reports."""

    def __init__(self, request: Request, service: "Disaggregated") -> None:
        super().__init__(CHANGES)
        self.request = request
        self.prompt = request.prompt_only()
        self.service = service
        self.prefill: Outcome | None = None
        self.refusal: i64 = COMPLETED
        self.sender: _Side | None = None
        self.receiver: _Side | None = None
        self.sent_to_prefill = False
        self.sent_to_decode = False
        self.moving_since = UNKNOWN
        self.moved = False
        self.abandoned = False

    def wake(self, now: int) -> None:
        self.service.proceed(self, now)

    def arrive(self, now: int) -> None:
        self.moved = True
        self.service.pool.clock.set(self, now)


class _Prefills(Owner):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.passages: dict[Request, _Passage] = {}

    def claimed(self, outcome: Outcome, claim: Claim, member: Member) -> None:
        self.passages[outcome.request].sender = _Side(member, claim)

    def ended(self, outcome: Outcome, status: i64, now: int) -> None:
        passage = self.passages.pop(outcome.request)
        passage.prefill = outcome
        passage.refusal = status
        self.clock.set(passage, self.clock.now)


class Disaggregated(Service):
    """SGLang reserves the decode side's memory before it prefills; vLLM prefills first, and the decode side pulls."""

    def __init__(
        self,
        prefill: Pool,
        decode: Pool,
        carrier: Carrier,
        send_kv: Sender,
        reserves_first: bool,
        results: Results,
    ) -> None:
        super().__init__(decode)
        self._clock = decode.clock
        self._prefill = prefill
        self._prefills = prefill.owner = _Prefills(decode.clock)
        self._carrier = carrier
        self._send_kv = send_kv
        self._reserves_first = reserves_first
        self._results = results
        self._passages: dict[Request, _Passage] = {}
        prefill.ordered = decode.ordered = True

    def dispatch(self, request: Request, now: int) -> None:
        passage = self._passages[request] = _Passage(request, self)
        self.proceed(passage, now)

    def claimed(self, outcome: Outcome, claim: Claim, member: Member) -> None:
        passage = self._passages[outcome.request]
        passage.receiver = _Side(member, claim)
        self._clock.set(passage, self._clock.now)

    def ended(self, outcome: Outcome, status: i64, now: int) -> None:
        self.lost(outcome.request)
        super().ended(outcome, status, now)

    def lost(self, request: Request) -> None:
        passage = self._passages.pop(request)
        passage.abandoned = True
        if passage.sender is not None:
            self._clock.set(passage, self._clock.now)

    def proceed(self, passage: _Passage, now: int) -> None:
        prefill, sender, receiver = passage.prefill, passage.sender, passage.receiver
        if prefill is None:
            if passage.abandoned or passage.sent_to_prefill:
                return
            if self._reserves_first and receiver is None:
                self._send_to_decode(passage, now)
            else:
                self._send_to_prefill(passage, now)
        elif passage.refusal != COMPLETED:
            self._refuse(passage, prefill, now)
        elif sender is None:
            return
        elif passage.abandoned or passage.moved:
            passage.sender = None
            sender.settle(prefill, now)
            if receiver is not None and not passage.abandoned:
                receiver.settle(prefill, now)
                self._results.transfer_seconds += (now - passage.moving_since) / SECOND
        elif receiver is None:
            self._send_to_decode(passage, now)
        elif passage.moving_since == UNKNOWN:
            passage.moving_since = now
            transfer = self._send_kv(sender.place, receiver.place, int(receiver.claim.tokens), now)
            self._carrier.expect(transfer, passage.arrive)

    def _send_to_prefill(self, passage: _Passage, now: int) -> None:
        passage.sent_to_prefill = True
        self._prefills.passages[passage.prompt] = passage
        self._prefill.send(passage.prompt, now)

    def _send_to_decode(self, passage: _Passage, now: int) -> None:
        if passage.sent_to_decode:
            return
        passage.sent_to_decode = True
        if self.pool.serving:
            self.pool.send(passage.request, now)
        else:
            self.lost(passage.request)
            self.held.append(passage.request)

    def _refuse(self, passage: _Passage, prefill: Outcome, now: int) -> None:
        """The prefill side has turned the request away, or its client has left."""
        if passage.abandoned:
            return
        receiver = passage.receiver
        if receiver is None:
            outcome = Outcome(passage.request, prefill.arrived_at)
            self._results.add(outcome, passage.refusal, UNKNOWN, now)
            self.ended(outcome, passage.refusal, now)
        else:
            receiver.member.read(now)
            receiver.claim.refuse(passage.refusal, now)
            receiver.member.watch()
