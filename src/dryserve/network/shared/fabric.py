"""Runs steps and transfers on one wire.

With reuse, an exchange is simulated only while its kind lacks samples, a transfer is on its links, or a neighbour takes
a sample. Otherwise its step skips ahead by remembered times, until one of those things interrupts it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count

import numpy as np

from dryserve.network.base import Network
from dryserve.network.collectives.exchange import Use
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.scale_up import Wiring
from dryserve.network.shared.goal import GoalTrace
from dryserve.network.shared.ledger import Ledger
from dryserve.network.shared.samples import Samples
from dryserve.network.shared.sites import DRAWS, Burst, Job, Near, Site, Step
from dryserve.network.shared.wire import Wire
from dryserve.network.topologies.clos import Topology
from dryserve.units import SECOND, US

_WORTH_RESUMING = 100 * US  # the rest of a shorter exchange that is interrupted is not put on the wire
_WARM_EXCHANGES, _WARM_BYTES = 32_768, 1 << 37
_RECOVERY = 10 * SECOND  # on a wire that is idle for this long, every rate has recovered


class SharedFabric(Network):
    def __init__(self, fabric: Fabric, topology: Topology, network: Network, goal: GoalTrace | None = None) -> None:
        self.topology = topology
        self.wire = Wire(network, fabric.background)
        self.ledger = Ledger()
        self.now = 0
        self.began: dict[int, int] = {}  # when each step started, for whoever launched it to take
        self._reuse = fabric.reuse
        self._stateful = fabric.chosen_model == "packet" and fabric.chosen_transport == "dcqcn"
        self._lossy = fabric.chosen_model == "packet" and not fabric.pauses
        self._goal = goal
        self._background = {
            resource for flow in fabric.background for resource in topology.resources((flow.source, flow.target))
        }
        self._users: defaultdict[Hashable, list[Site]] = defaultdict(list)
        self._numbers = count(1)
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._sending: dict[int, Callable[[], None]] = {}
        self._ended: list[int] = []
        self._jobs = 0
        self._live = 0  # the jobs and transfers that need the wire's time to pass

    def add_pipeline(
        self,
        hosts: list[list[int]],
        nodes: list[list[int]],
        gpus: list[list[int]] | None = None,
        wiring: Wiring | None = None,
    ) -> Site:
        """Each stage's ranks, with `gpus` and `wiring` as a site has them. Returns the first stage."""
        site = None
        spans = len({node for stage in nodes for node in stage}) > 1
        for stage in reversed(range(len(hosts))):
            ranks, homes = ([*each[stage], *(each[stage + 1] if site else [])] for each in (hosts, nodes))
            site = Site(next(self._numbers), ranks, homes, site)
            used: set[Hashable] = set(self.topology.resources(ranks) if spans else ())
            if gpus is not None:
                own = [*gpus[stage], *(gpus[stage + 1] if site.following else [])]
                site.gpus, site.wiring = np.array(own, np.int64), wiring
                used.update(zip(homes, own, strict=True))
            site.neighbours = self._sites_on(used)
            beside_background = not used.isdisjoint(self._background)
            site.noisy = (spans and self._stateful) or beside_background
            # Such rates never settle, so samples of them give tails that are too long.
            self._reuse = self._reuse and not (self._stateful and beside_background)
            for neighbour in site.neighbours:
                neighbour.neighbours.append(site)
            for resource in used:
                self._users[resource].append(site)
        assert site is not None
        return site

    def start_step(self, first: Site, stages: int, uses: list[Use], duration: int, ready_at: int) -> int:
        """`duration` is the step's on idle links. Steps pass through the stages in order."""
        wired = first.wiring is not None
        carried = [use for use in uses if use.exchange.crosses_nodes or (wired and use.exchange.ranks > 1)]
        step = Step(next(self._numbers), carried, duration, stages)
        self._enqueue(Job(step, 0, first, ready_at))
        return step.number

    def start_transfer(
        self,
        sources: Sequence[int],
        targets: Sequence[int],
        sizes: Sequence[float],
        start: int,
        earliest_end: int,
        near: Sequence[Near] = (),
    ) -> int:
        number = next(self._numbers)
        end = partial(self._at, earliest_end, partial(self._ended.append, number))
        self._at(
            start, partial(self._transfer, sources, targets, sizes, near, earliest_end, end) if sizes or near else end
        )
        return number

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        timers = self._timers
        while True:
            while timers and timers[0][0] <= self.now:
                heappop(timers)[2]()
            if self._ended or self.now >= limit:
                ended = self._ended.copy()
                self._ended.clear()
                return self.now, ended
            until = min(limit, timers[0][0]) if timers else limit
            if self._live:
                self.now, sent = self.wire.run_until(until)
                for number in sent:
                    self._sending.pop(number)()
            else:
                if not (self._jobs or self._background):
                    self.wire.run_until(min(until, self.now + _RECOVERY))
                self.wire.skip_to(until)
                self.now = until

    def _at(self, time: int, action: Callable[[], None]) -> None:
        heappush(self._timers, (time, next(self._numbers), action))

    def _sites_on(self, used: set[Hashable]) -> list[Site]:
        sites = {site for resource in used for site in self._users.get(resource, ())}
        return sorted(sites, key=lambda site: site.number)

    def _disturb(self, sites: list[Site], change: int) -> None:
        for site in sites:
            site.disturbers += change
            if change > 0:
                self._interrupt(site)

    def _transfer(
        self,
        sources: Sequence[int],
        targets: Sequence[int],
        sizes: Sequence[float],
        near: Sequence[Near],
        floor: int,
        end: Callable[[], None],
    ) -> None:
        def sent() -> None:
            self._live -= 1
            self._disturb(sites, -1)
            end()

        used: set[Hashable] = {
            (one.node, gpu) for one in near for gpu in (*one.sources.tolist(), *one.targets.tolist())
        }
        sites = self._sites_on(
            used.union(*(self.topology.resources(pair) for pair in zip(sources, targets, strict=True)))
        )
        self._live += 1
        self._disturb(sites, 1)
        self._sending[self.wire.start(sources, targets, sizes, near, floor)] = sent
        self.ledger.add_near(near)
        self.ledger.add_flows(sources, targets, sizes)
        if self._goal:
            self._goal.transfer(sources, targets, sizes, self.now)

    # A job's way through its site.

    def _enqueue(self, job: Job) -> None:
        site = job.site
        site.queue.append(job)
        if site.job is None and len(site.queue) == 1:
            self._at(job.ready_at, partial(self._begin, site))

    def _begin(self, site: Site) -> None:
        job = site.job = site.queue.popleft()
        job.ready_at = job.since = max(job.ready_at, site.free_at)
        self.began.setdefault(job.step.number, job.since)
        # What a loss costs is rare and large, and no mean stands for it.
        self._reuse = self._reuse and not (self._lossy and self.wire.network.counters()["drops"])
        self._jobs += 1
        self._live += 1
        self._show(site, job.load())
        self._proceed(job)

    def _finish(self, job: Job) -> None:
        site = job.site
        site.job, site.free_at = None, self.now
        self._jobs -= 1
        self._live -= 1
        self.ledger.add_job(job, self.now - job.ready_at)
        if self._goal:
            self._goal.job(job, job.ready_at, self.now)
        if site.following:
            self._enqueue(Job(job.step, job.stage + 1, site.following, self.now))
        else:
            self._ended.append(job.step.number)
        if site.queue:
            self._at(site.queue[0].ready_at, partial(self._begin, site))
        if not site.queue or site.queue[0].ready_at > self.now:
            self._show(site, (0, 0))

    def _show(self, site: Site, load: tuple[int, int]) -> None:
        if load != site.load and site.neighbours:
            site.load = load
            for neighbour in site.neighbours:
                if neighbour.job and neighbour.job.company != neighbour.company():
                    self._interrupt(neighbour, resume=False)

    def _proceed(self, job: Job) -> None:
        """From the gap before its next exchange."""
        site, done = job.site, job.at == len(job.order)
        lacking = self._lacking(job) if self._reuse and not done else []
        sampling = bool(lacking) and lacking[job.order[job.at]]
        if sampling != job.sampling:
            job.sampling = sampling
            self._disturb(site.neighbours, 1 if sampling else -1)
        if done:
            self._at(job.since + job.last_gap, partial(self._finish, job))
        elif sampling or site.disturbers or not self._reuse:
            self._at(job.since + job.gap, partial(self._exchange, job))
        else:
            self._skip(job, lacking)

    def _lacking(self, job: Job) -> list[bool]:
        site, uses = job.site, job.step.uses
        if (company := site.company()) != job.company:
            job.company, job.samples = company, []
            for use in uses:
                key = use.exchange.kind, use.groups, company
                if key not in site.samples:
                    site.samples[key] = Samples(use.exchange.varies, site.noisy or company[0] > 0)
                job.samples.append(site.samples[key])
                job.samples[-1].steps += 1
        if (site.noisy or company[0]) and self._warming_up():
            return [True] * len(uses)
        return [not one.suffice(time, job.gap) for one, time in zip(job.samples, job.closed, strict=True)]

    def _warming_up(self) -> bool:
        """Queues, rates and the rhythm of neighbours need time to settle before their samples can stand for more."""
        return self.ledger.simulated < _WARM_EXCHANGES and self.wire.sent < _WARM_BYTES

    # Skipping ahead.

    def _skip(self, job: Job, lacking: list[bool]) -> None:
        job.reused = [
            0 if lacks else round(time * samples.slowdown)
            for lacks, time, samples in zip(lacking, job.closed, job.samples, strict=True)
        ]
        periods = [job.gap + max(pair) for pair in zip(job.reused, job.covers, strict=True)]
        at, time = job.at, job.since
        for use in job.order[at:]:
            if lacking[use]:
                break
            at += 1
            time += periods[use]
        self._live -= 1
        self._at(time, partial(self._skipped, job, job.turn, at, time))

    def _skipped(self, job: Job, turn: int, at: int, since: int) -> None:
        if turn == job.turn:
            job.at, job.since, job.reused = at, since, None
            self._live += 1
            self._proceed(job)

    def _interrupt(self, site: Site, resume: bool = True) -> None:
        job = site.job
        if job is None or (reused := job.reused) is None:
            return
        job.turn += 1
        job.reused = None
        self._live += 1
        while job.since + job.gap < self.now and job.at < len(job.order):
            use, start = job.order[job.at], job.since + job.gap
            left = start + reused[use] - self.now
            if resume and left > _WORTH_RESUMING:
                self._exchange(job, start, left / reused[use])
                return
            job.at, job.since = job.at + 1, start + max(reused[use], job.covers[use])
            if job.since > self.now:
                break
        # It goes on from a timer, so that a chain of interruptions among neighbours stays flat.
        self._at(job.since, partial(self._proceed, job))

    # Simulating one exchange.

    def _exchange(self, job: Job, start: int | None = None, share: float = 1) -> None:
        site, index = job.site, job.order[job.at]
        use, began = job.step.uses[index], self.now if start is None else start
        site.draws += use.exchange.varies
        bursts = site.bursts(use.exchange, use.groups, site.draws % DRAWS if use.exchange.varies else 0)
        if share < 1:
            bursts = [one.part(share) for one in bursts]
        size = sum(one.bytes * one.repeat for one in bursts)
        self.ledger.simulated += 1
        self.wire.sent += size

        def done() -> None:
            if job.sampling:
                job.samples[index].add((self.now - began) / max(job.closed[index], 1), size)
            job.at, job.since = job.at + 1, max(self.now, began + job.covers[index])
            self._proceed(job)

        self._burst([one for one in reversed(bursts) for _ in range(one.repeat)], done, self.now)

    def _burst(self, left: list[Burst], done: Callable[[], None], time: int) -> None:
        """Takes the next of `left`, from its end, at `time`."""
        while left and not (len(left[-1].sizes) or left[-1].near):
            time += left[-1].wait + left.pop().floor
        self._at(time + left[-1].wait if left else time, partial(self._send, left, done) if left else done)

    def _send(self, left: list[Burst], done: Callable[[], None]) -> None:
        burst = left.pop()
        floor = self.now + burst.floor
        number = self.wire.start(burst.sources, burst.targets, burst.sizes, burst.near, floor)
        self._sending[number] = lambda: self._burst(left, done, max(self.now, floor))
