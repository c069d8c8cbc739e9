"""A run's traffic between nodes as a GOAL trace, whose ranks are the fabric's hosts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil

from dryserve.network.shared.sites import DRAWS, Burst, Job
from dryserve.units import NS

MOST_MESSAGES = 500_000


class _Thread:
    """Work that a host does in order, on a `cpu` of its own."""

    def __init__(self, lines: list[str], cpu: int) -> None:
        self.lines = lines
        self.pending = 0  # time that has yet to be written as a calc
        self.before: list[str] = []  # what the next calc waits for
        self._cpu = cpu

    def calc(self) -> list[str]:
        """Writes the pending time, and returns what comes before whatever is next."""
        ns, self.pending = divmod(self.pending, NS)
        return [self.add(f"calc {ns} cpu {self._cpu}", self.before)]

    def add(self, operation: str, after: list[str]) -> str:
        label = f"l{len(self.lines)}"
        self.lines.append(f"{label}: {operation}")
        self.lines += [f"{label} requires {earlier}" for earlier in after]
        return label


class GoalTrace:
    """Hears of everything that would cross the fabric, whether it is simulated or not.

    Idle time is a calc as long as it was in the run, so the trace keeps the run's pace on the same fabric.
    """

    def __init__(self) -> None:
        self.hosts = 0
        self.cut_at: int | None = None  # when the trace was full
        self._messages = 0
        self._lines: defaultdict[int, list[str]] = defaultdict(list)
        self._threads: dict[int, dict[int, _Thread]] = {}  # by site, then by host
        self._free_at: defaultdict[int, int] = defaultdict(int)
        self._sent_at: defaultdict[int, int] = defaultdict(int)

    def job(self, job: Job, start: int, end: int) -> None:
        site = job.site
        threads = self._threads.setdefault(site.number, {})
        for host in set(site.hosts.tolist()) - threads.keys():
            threads[host] = _Thread(self._lines[host], site.number)
        pending = start - self._free_at[site.number]
        self._free_at[site.number] = end
        for turn, index in enumerate(job.order):
            use = job.step.uses[index]
            pending += job.gap + max(job.covers[index] - job.closed[index], 0)
            for burst in site.bursts(use.exchange, use.groups, turn % DRAWS if use.exchange.varies else 0):
                if not self._has_room(len(burst.sizes) * burst.repeat, start):
                    return
                for _ in range(burst.repeat):
                    self._burst(threads, burst, pending + burst.wait)
                    pending = 0
        for thread in threads.values():
            thread.pending += pending + job.last_gap

    def transfer(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float], start: int) -> None:
        if not self._has_room(len(sizes), start):
            return
        threads = self._threads.setdefault(0, {})
        for source, target, size in zip(sources, targets, sizes, strict=True):
            for host in {source, target} - threads.keys():
                threads[host] = _Thread(self._lines[host], 0)
            sender = threads[source]
            sender.pending += start - self._sent_at[source]
            self._sent_at[source] = start
            sender.before = sender.calc()
            self._message(threads, source, target, size, sender.before, [])

    def text(self) -> Iterator[str]:
        yield f"num_ranks {self.hosts}\n"
        for host in range(self.hosts):
            yield "\n".join([f"\nrank {host} {{", *self._lines[host], "}\n"])

    def _has_room(self, messages: int, now: int) -> bool:
        if self.cut_at is None and self._messages + messages > MOST_MESSAGES:
            self.cut_at = now
        return self.cut_at is None

    def _burst(self, threads: dict[int, _Thread], burst: Burst, wait: int) -> None:
        sources, targets = burst.sources.tolist(), burst.targets.tolist()
        for thread in threads.values():
            thread.pending += wait
        ready = {host: threads[host].calc() for host in sorted({*sources, *targets})}
        for host, thread in threads.items():
            thread.pending += burst.floor
            if host in ready:
                thread.before = ready[host]
                thread.before = thread.calc() if burst.floor else []
        for source, target, size in zip(sources, targets, burst.sizes.tolist(), strict=True):
            send, receive = self._message(threads, source, target, size, ready[source], ready[target])
            threads[source].before.append(send)
            threads[target].before.append(receive)

    def _message(
        self, threads: dict[int, _Thread], source: int, target: int, size: float, sends: list[str], takes: list[str]
    ) -> tuple[str, str]:
        self._messages += 1
        size, tag = max(ceil(size), 1), self._messages
        return (
            threads[source].add(f"send {size}b to {target} tag {tag}", sends),
            threads[target].add(f"recv {size}b from {source} tag {tag}", takes),
        )
