"""A simulation that takes requests as they come and gives out their tokens, for the HTTP server.

It keeps no clock: each call says what the simulated time is, in picoseconds. The times in a call and in the result
count from the first request.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from msgspec import Struct

from dryserve.cluster.changes import run_to_the_end
from dryserve.cluster.pool import Owner
from dryserve.deployment.deploy import Deployment, deploy
from dryserve.engines.base import Listener
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.metrics.results import COMPLETED, Outcome, Results
from dryserve.scenario.schema import Scenario
from dryserve.simulation import Result, build_fleet, conclude
from dryserve.units import NEVER, NS, US
from dryserve.workload.draws import Lengths, stream
from dryserve.workload.request import Extras, Request, Run, Traffic, Workload
from dryserve.workload.sample import WARM_UP, Forked, Sample
from dryserve.workload.tokens import TokenTree

DEFAULT_ANSWER_TOKENS = 256
_LEAST_WAIT = 200 * US  # a busy network is always due
_MOST_REMEMBERED = 1 << 26  # tokens


class Ask(Struct, kw_only=True):
    """One prompt that a client wants answered, whichever API it came by."""

    prompt: list[int]
    max_tokens: int | None
    ignore_eos: bool = False
    priority: int = 0
    routing_key: str = ""
    salt: str = ""
    samples: int = 1
    extras: Extras | None = None


class Call:
    """One answer to a request. Once it has a `status`, it has ended and has an `outcome`."""

    __slots__ = ("answer", "ended_at", "others", "outcome", "owner", "request", "sent", "status", "stopped")

    def __init__(self, request: Request, answer: list[int], now: int) -> None:
        self.request = request
        self.answer = answer
        self.sent = 0  # how much of the answer has gone out
        self.status: int | None = None
        self.stopped = False  # whether it ended by itself, before any limit
        self.outcome = Outcome(request, now)
        self.ended_at = now
        self.owner: Any = None
        self.others: Sequence[Call] = ()  # the first answer has the request's further samples


class _News(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.wants_tokens = True
        self.calls: dict[Request, Call] = {}  # each request's first
        self.fresh: dict[Call, None] = {}

    def tokens(self, outcome: Outcome) -> None:
        call = self.calls.get(outcome.request) or self._answer(outcome.request)
        if call and outcome.sent > call.sent:  # a request that is sent again after a failure starts over
            call.outcome, call.sent = outcome, outcome.sent
            self.fresh[call] = None

    def ended(self, outcome: Outcome, status: int, now: int) -> None:
        """A sample completes by itself, but fails only with its request."""
        if status == COMPLETED and (call := self._answer(outcome.request)):
            self.end(call, outcome, status, now)

    def end(self, call: Call, outcome: Outcome, status: int, now: int) -> None:
        if call.status is None:
            call.outcome, call.status, call.ended_at = outcome, status, now
            call.stopped = status == COMPLETED and call.sent == call.request.output_tokens < call.request.max_tokens
            self.fresh[call] = None

    def _answer(self, request: Request) -> Call | None:
        if not isinstance(request, Sample) or request.number == WARM_UP:
            return None
        first = self.calls[request.parent]
        return first.others[request.number - 1] if request.number else first


class _Clients(Owner):
    def __init__(self, news: _News) -> None:
        self._news = news

    def ended(self, outcome: Outcome, status: int, now: int) -> None:
        first = self._news.calls.pop(outcome.request)
        for call in (first, *first.others):
            self._news.end(call, call.outcome if first.others else outcome, status, now)


class Live:
    """Answers are made of `filler` token ids. Only with `keep_results` can `finish` give a result."""

    def __init__(self, scenario: Scenario, filler: Sequence[int], keep_results: bool) -> None:
        self.deployment = deployment = deploy(scenario)
        settings = deployment.settings
        self.context_length = settings.max_model_len if isinstance(settings, VllmSettings) else settings.context_length
        self.vocab = deployment.replica.model.vocab
        self._scenario = scenario
        self._news = _News()
        self._keeps = keep_results
        self._results = Results(self._forget, 16)
        # Tokens go out as each step ends, so steps are taken one by one.
        self._fleet = fleet = build_fleet(scenario, deployment, self._results, ExitStack(), self._news, spans=False)
        fleet.service.clients = _Clients(self._news)
        fleet.service.pool.ordered = True
        fleet.service.pool.can_fail = True  # so that each replica lists its requests, for `cancel`
        caches = _cached_tokens(deployment, scenario.replicas)
        if fleet.prefill and scenario.prefill:
            caches += _cached_tokens(fleet.prefill, scenario.prefill.replicas)
        self._texts = TokenTree(filler, min(2 * caches, _MOST_REMEMBERED), stream(scenario.seed, "filler"))
        usual = scenario.workload.output_tokens if scenario.workload else None
        self._lengths = Lengths(usual, stream(scenario.seed, "outputs")) if usual else None
        self._sent = self._now = 0
        self._origin: int | None = None

    def submit(self, now: int, ask: Ask) -> Call:
        """The call of its first answer."""
        if self._origin is None:
            self._origin = now
        prompt = ask.prompt
        now = self._arrival(now - self._origin, self._run(now), len(prompt))
        room = self.context_length - len(prompt)
        length, cap = self._answer_length(ask, room)
        fits = len(prompt) > 0 and room > 0
        scope = repr((ask.extras.adapter if ask.extras else "", ask.salt))
        made = [self._texts.add(prompt, min(length, room), scope) if fits else (Run(), []) for _ in range(ask.samples)]
        request = Forked(self._sent, now // NS, [text for text, _ in made], len(prompt), length, cap)
        request.ignore_eos, request.priority, request.routing_key = ask.ignore_eos, ask.priority, ask.routing_key
        request.sent_at, request.extras = now, ask.extras
        call = self._news.calls[request] = Call(request, made[0][1], now)
        call.others = [Call(request, answer, now) for _, answer in made[1:]]
        self._sent += 1
        self._results.reusable_tokens += request.note_sent()
        self._fleet.service.send(request, now)
        return call

    def cancel(self, call: Call, now: int) -> None:
        """The request's other answers end too."""
        now, request = self._run(now), call.request
        if request in self._news.calls and not request.cancels:
            # Wherever it arrives from now on, its client has already left.
            request.cancels, request.patience_ns = True, max((now - request.sent_at) // NS, 1)
            for member in self._fleet.service.pool.members:
                if request.index in member.requests and not member.failed:
                    member.cancel(request, now)

    def advance(self, now: int) -> list[Call]:
        """The calls that have had tokens, or have ended, since this was last asked."""
        self._run(now)
        fresh = list(self._news.fresh)
        self._news.fresh.clear()
        return fresh

    def next_event(self) -> int:
        due = self._now if self._news.fresh else max(self._fleet.clock.next_due(), self._now + _LEAST_WAIT)
        return NEVER if self._origin is None else min(self._origin + due, NEVER)

    def flush(self) -> None:
        """No later prompt hits what is cached now, and that is evicted first."""
        self._texts.clear()

    def load(self) -> tuple[int, int, float]:
        """Requests that run, requests that wait, and the share of the KV pools in use."""
        engines = [member.read(self._now) for member in self._fleet.service.pool.members if not member.failed]
        waiting = sum(int(engine.queued()) for engine in engines) + len(self._fleet.service.held)
        usage = sum(engine.kv_usage() for engine in engines) / max(len(engines), 1)
        return max(len(self.unfinished()) - waiting, 0), waiting, usage

    def unfinished(self) -> list[Call]:
        return [call for first in self._news.calls.values() for call in (first, *first.others) if call.status is None]

    def finish(self, now: int) -> Result:
        """Cancels what is still in flight."""
        for call in list(self._news.calls.values()):
            self.cancel(call, now)
        run_to_the_end(self._fleet.clock, self._fleet.service, self._results)
        traffic = Traffic([Workload(0, False, True)], [])
        return conclude(self._scenario, self.deployment, self._fleet, self._results, traffic)

    def _answer_length(self, ask: Ask, room: int) -> tuple[int, int]:
        """And its cap. A prefill samples a token, wanted or not."""
        cap = max(room if ask.max_tokens is None else min(ask.max_tokens, self.context_length + 1), 1)
        if ask.ignore_eos:
            return cap, cap
        if self._lengths:
            return min(self._lengths.draw(), cap), cap
        return min(DEFAULT_ANSWER_TOKENS, cap) if ask.max_tokens is None else cap, cap

    def _arrival(self, arrived: int, now: int, prompt: int) -> int:
        """A request that is handed in late keeps its time, as far as the API server would still be busy with it.

        No scheduler has seen it by then, so nothing that has been simulated changes. A decode pool would have.
        """
        unseen = 0 if self._fleet.prefill else sum(self.deployment.cost.intake_time(prompt, 0))
        return max(arrived, now - unseen, 0)

    def _run(self, now: int) -> int:
        if self._origin is not None:
            self._now = max(self._now, now - self._origin)
            self._fleet.clock.run(self._now)
        return self._now

    def _forget(self) -> None:
        if not self._keeps:
            self._results.forget()


def _cached_tokens(side: Deployment, replicas: int) -> int:
    settings, tokens = side.settings, side.kv_tokens
    if isinstance(settings, VllmSettings):
        tokens += settings.host_blocks * settings.block_size
    elif tiers := settings.hicache:
        tokens += tiers.host_tokens + (_MOST_REMEMBERED if tiers.storage_tokens == 0 else tiers.storage_tokens or 0)
    return tokens * side.replica.layout.schedulers * replicas
