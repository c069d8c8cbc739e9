"""Dynamo's KV router: the replica with the least prefill left to do and the least KV in use, this request included.

A cost has a part that is the replica's own, by which replicas are kept in order, and a part that the request adds.
That part has a lower bound for all the replicas that were sent the same runs of the prompt. So a replica is drawn from
those with the lowest bound, and taken if its cache bears the bound out.
"""

from collections import deque
from math import exp
from typing import Final

from mypy_extensions import i64

from dryserve.cluster.routers.active import ActivePrompts
from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.history import History, own_end
from dryserve.cluster.routers.ranking import Cheapest, Matches, Ranking, only
from dryserve.cluster.routers.settings import Caches, DynamoKvSettings
from dryserve.units import SECOND
from dryserve.workload.request import Request, Run
from dryserve.workload.sample import Forked

DEFAULT_TTL_S: Final = 120.0


class _Work:
    """What the router has sent a replica that has not ended."""

    def __init__(self, replica: Replica, holders: dict[Run, int]) -> None:
        self.replica = replica
        self.requests: i64 = 0
        self.active = ActivePrompts(replica.number, holders)
        self.prefills: dict[Request, int] = {}  # the tokens expected to miss, until the first token
        self.prefill_tokens: i64 = 0
        self.cost = 0.0  # its own part
        self.hit = 0.0  # the tokens that it would be spared of the request being routed


class _Group:
    """Replicas whose own caches have at most `tokens` of a prompt, and to whose costs it adds `least` or more."""

    def __init__(self, replicas: int, tokens: i64, least: float, cheapest: Cheapest) -> None:
        self.replicas = replicas
        self.tokens = tokens
        self.least = least
        self.cheapest = cheapest


class DynamoKv(Router):
    """Costs are in tokens, where Dynamo's are in blocks. A pool that does only one phase counts only that one."""

    def __init__(self, settings: DynamoKvSettings, caches: Caches, phase: str, dice: Dice) -> None:
        super().__init__(True, follows_prefills=phase != "decode")
        self._dice = dice
        self._page_size: i64 = caches.page_size
        self._prefills = phase != "decode"
        self._decodes = phase != "prefill"
        self._gpu_weight = float(settings.overlap_score_credit)
        self._host_weight = float(settings.host_cache_hit_weight)
        self._disk_weight = float(settings.disk_cache_hit_weight)
        self._prefill_scale = float(settings.prefill_load_scale) if self._prefills else 0.0
        self._request_tokens = float(settings.decode_active_request_weight) * float(caches.page_size)
        self._temperature = float(settings.temperature)
        self._searches = self._prefills and settings.kv_events
        self._shares_storage = self._searches and caches.storage_tier
        host_weight = self._host_weight if self._searches and caches.host_tier else 0.0
        self._best_weight = max(self._gpu_weight, host_weight, self._disk_weight if self._shares_storage else 0.0)
        self._history = History()
        self._ttl: int = round((DEFAULT_TTL_S if settings.ttl_secs is None else settings.ttl_secs) * SECOND)
        self._sendings: deque[tuple[int, int]] = deque()  # when, and to whom
        self._work: dict[int, _Work] = {}
        self._in_flight: dict[Run, int] = {}
        self._ranking = Ranking()

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        runs = request.text.lineage()
        tokens = request.input_tokens
        groups = self._groups(request, runs, now)
        if self._temperature > 0.0:
            work = self._sample(request, runs, groups, replicas, now)
        else:
            work = self._cheapest(request, runs, groups, now)
        number = int(work.replica.number)
        work.requests += 1
        if self._decodes:
            work.active.add(runs, tokens)
        if self._prefills:
            missed = max(tokens - i64(work.hit), 0)
            work.prefills[request] = missed
            work.prefill_tokens += missed
        if self._searches:
            for text in request.texts if isinstance(request, Forked) else [request.text]:
                _note_sent(text, only(number))
        elif self._prefills:
            self._history.record(runs, self._whole_pages(tokens), number, now)
            self._sendings.append((now, number))
        self._rank(work)
        return work.replica

    def joined(self, replica: Replica) -> None:
        super().joined(replica)
        work = self._work[replica.number] = _Work(replica, self._in_flight)
        self._rank(work)

    def first_token(self, request: Request, replica: Replica) -> None:
        if self._prefills and self.serves(replica):
            work = self._work[replica.number]
            work.prefill_tokens -= work.prefills.pop(request, 0)
            self._rank(work)

    def ended(self, request: Request, replica: Replica) -> None:
        if self.serves(replica):
            work = self._work[replica.number]
            work.requests -= 1
            work.prefill_tokens -= work.prefills.pop(request, 0)
            if self._decodes:
                work.active.remove(request.text.lineage(), request.input_tokens)
            self._rank(work)

    def left(self, replica: Replica) -> None:
        super().left(replica)
        self._work.pop(replica.number).active.clear()
        self._ranking.remove(replica.number)
        self._history.trim(replica.number, 0)

    def _rank(self, work: _Work) -> None:
        requests = self._request_tokens * float(work.requests)
        work.cost = requests + self._prefill_scale * float(work.prefill_tokens) + float(work.active.tokens)
        self._ranking.place(work.replica.number, work.cost)

    def _whole_pages(self, tokens: i64) -> i64:
        return tokens - tokens % self._page_size

    def _added(self, tokens: i64, prefill: float, shared: i64) -> float:
        """The request's part of a cost."""
        return self._prefill_scale * prefill + (float(tokens - shared) if self._decodes else 0.0)

    def _groups(self, request: Request, runs: list[Run], now: int) -> list[_Group]:
        tokens = request.input_tokens
        sent, active = Matches(self.serving), Matches(self.serving)
        for depth in range(len(runs) - 1, -1, -1):
            end = own_end(runs, depth, tokens)
            sent.add(end, runs[depth].sent_to)
            active.add(end, self._in_flight.get(runs[depth], 0))
        levels = sent.levels() if self._searches else self._sent_lately(runs, tokens, now)
        gap: i64 = 0  # where storage lacks a token, so that a match which starts before it ends there
        if self._shares_storage:
            gpu, host, disk = self.by_number[levels[0][1].bit_length() - 1].read(now).cached(request)
            gap = gpu + host + disk
        groups = []
        for matched, holders in levels:
            own = self._whole_pages(matched)
            stored = (gap if own <= gap else tokens) - own if self._shares_storage else 0
            credit = self._best_weight * float(own) + self._disk_weight * float(stored)
            for shared, sharers in active.levels():
                both = holders & sharers
                if both:
                    least = self._added(tokens, float(tokens) - credit, shared)
                    groups.append(_Group(both, own, least, self._ranking.cheapest(both)))
        return groups

    def _sent_lately(self, runs: list[Run], tokens: i64, now: int) -> list[tuple[int, int]]:
        """Without events, a replica is taken to have that."""
        while self._sendings and self._sendings[0][0] <= now - self._ttl:
            self._history.expire(self._sendings.popleft()[1], now - self._ttl)
        return self._history.matches(runs, tokens, self.serving)

    def _price(self, work: _Work, request: Request, runs: list[Run], groups: list[_Group], now: int) -> float:
        gpu: i64 = _group_of(work, groups).tokens
        further = 0.0
        if self._shares_storage or (self._searches and gpu):  # or else the bound is what it has
            gpu, host, disk = work.replica.read(now).cached(request)
            further = self._host_weight * float(host) + self._disk_weight * float(disk)
        work.hit = float(gpu) + further
        tokens = request.input_tokens
        prefill = max(float(tokens) - (self._gpu_weight * float(gpu) + further), -float(work.prefill_tokens))
        return work.cost + self._added(tokens, prefill, work.active.shared(runs, tokens))

    def _cheapest(self, request: Request, runs: list[Run], groups: list[_Group], now: int) -> _Work:
        priced = Cheapest()
        while True:
            best = Cheapest()
            best.offer(priced.replicas, priced.cost)
            for group in groups:
                best.offer(group.cheapest.replicas, group.cheapest.cost + group.least)
            number = self._dice.number_in(best.replicas)
            work, drawn = self._work[number], only(number)
            if priced.replicas & drawn:
                return work
            cost = self._price(work, request, runs, groups, now)
            if cost <= best.cost:
                return work
            priced.offer(drawn, cost)
            group = _group_of(work, groups)
            group.replicas ^= drawn
            group.cheapest = self._ranking.cheapest(group.replicas, group.cheapest.cost)

    def _sample(
        self, request: Request, runs: list[Run], groups: list[_Group], replicas: list[Replica], now: int
    ) -> _Work:
        """Softmax over all the costs, scaled to their range."""
        works = [self._work[replica.number] for replica in replicas]
        costs = [self._price(work, request, runs, groups, now) for work in works]
        least, most = min(costs), max(costs)
        if least == most:
            return works[self._dice.below(len(works))]
        weights = [exp((least - cost) / (most - least) / self._temperature) for cost in costs]
        total = 0.0
        for weight in weights:  # `sum` rounds differently from one Python to the next
            total += weight
        point = self._dice.uniform() * total
        for place in range(len(works) - 1):
            point -= weights[place]
            if point < 0.0:
                return works[place]
        return works[-1]


def _group_of(work: _Work, groups: list[_Group]) -> _Group:
    replica = only(work.replica.number)
    return next(group for group in groups if group.replicas & replica)


def _note_sent(text: Run, replica: int) -> None:
    """A cache can hold only what its replica was sent. Kept in the runs, that is forgotten with them."""
    run: Run | None = text
    while run is not None and not run.sent_to & replica:
        run.sent_to |= replica
        run = run.parent
