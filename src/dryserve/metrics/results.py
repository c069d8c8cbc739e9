"""What became of each request."""

from collections.abc import Callable
from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from dryserve.metrics.distribution import Distribution
from dryserve.metrics.meter import Timeline
from dryserve.units import NS
from dryserve.workload.request import Image, Request
from dryserve.workload.sample import Sample

COMPLETED: Final = 0
NO_TOKENS: Final = 1
TOO_LONG: Final = 2
POOL_TOO_SMALL: Final = 3
QUEUE_FULL: Final = 4
CANCELLED: Final = 5
TIMED_OUT: Final = 6
NO_REPLICA: Final = 7
STATUSES: Final = (
    "completed",
    "no-tokens",
    "too-long",
    "pool-too-small",
    "queue-full",
    "cancelled",
    "timed-out",
    "no-replica",
)

# Where each figure stands in a row. Times are in nanoseconds. Up to E2E they are the columns of requests.csv.
INDEX: Final = 0
STATUS: Final = 1
REPLICA: Final = 2
ARRIVAL: Final = 3
INPUT: Final = 4
OUTPUT: Final = 5
CACHED: Final = 6
PREEMPTIONS: Final = 7
QUEUE: Final = 8
TTFT: Final = 9
E2E: Final = 10
FROM_HOST: Final = 11
FROM_STORAGE: Final = 12
GROUP: Final = 13
PROGRAM: Final = 14
WIDTH: Final = 15
UNKNOWN: Final = -1


class Outcome:
    """One request's course so far. Times are on the simulation's clock, and UNKNOWN until they have come."""

    def __init__(self, request: Request, arrived_at: int) -> None:
        self.request = request
        self.arrived_at = request.sent_at if request.sent_at >= 0 else arrived_at  # a retry keeps the first time
        self.queued_at = UNKNOWN  # when it reached the scheduler
        self.admitted_at = UNKNOWN
        self.first_token_at = UNKNOWN
        self.token_at = UNKNOWN
        self.stepped_until = 0  # the end of its last step, kept only in a pipeline
        self.grammar_at = 0  # when its grammar is compiled
        self.encoding: list[Image] | None = None  # the images that vLLM has chosen to encode in its next step
        self.ended = False
        self.generated: i64 = 0
        self.sent: i64 = 0  # tokens that have gone out to the client
        self.cached_tokens: i64 = 0
        self.host_tokens: i64 = 0  # those of them that came from the host tier
        self.storage_tokens: i64 = 0  # and from storage
        self.preemptions: i64 = 0


class Results:
    """A row for each request that has ended, in the order of their ends, and the gaps between tokens.

    `pulse` is called `every` so many rows. As it is interpreted code, that also lets Ctrl-C into a compiled loop.
    """

    def __init__(self, pulse: Callable[[], None], every: i64 = 4096) -> None:
        self.table = vec[i64]()
        self.size: i64 = 0
        self.gaps = Distribution()
        self.timeline = Timeline()
        self.tasks: dict[int, Distribution] = {}  # by class, in nanoseconds
        self.classes: list[str] = []
        self.sampled: dict[int, tuple[int, float]] = {}  # by the start of a row with several answers: n and TPOT
        self.speculated_steps: i64 = 0  # of each request, after its first token
        self.speculated_tokens: i64 = 0
        self.cut_short: i64 = 0
        self.retries: i64 = 0
        self.counts: dict[str, int] = {}  # of adapters loaded, images encoded and grammars compiled
        self.reusable_tokens: i64 = 0  # what one cache without a limit would have hit
        self.transfer_seconds = 0.0  # of KV on its way from prefill to decode, summed over requests
        self.ended_at = 0
        self.pulse = pulse
        self._every = every

    def add(self, outcome: Outcome, status: i64, replica: i64, now: int) -> None:
        request = outcome.request
        if isinstance(request, Sample):  # it is part of its parent's row
            return
        arrived = outcome.arrived_at
        table = append(append(append(self.table, request.index), status), replica)
        table = append(append(append(table, _to_ns(arrived)), request.input_tokens), outcome.sent)
        table = append(append(table, outcome.cached_tokens), outcome.preemptions)
        table = append(
            append(table, _since(outcome.queued_at, outcome.admitted_at)), _since(arrived, outcome.first_token_at)
        )
        table = append(append(append(table, _since(arrived, now)), outcome.host_tokens), outcome.storage_tokens)
        self.table = append(
            append(table, request.group), UNKNOWN if request.program is None else request.program.number
        )
        if status == COMPLETED and outcome.generated < min(request.output_tokens, request.max_tokens):
            self.cut_short += 1
        if now > self.ended_at:
            self.ended_at = now
        self.size += 1
        if self.size % self._every == 0:
            self.pulse()

    def add_sampled(self, outcome: Outcome, status: i64, replica: i64, now: int, decoding: int, gaps: i64) -> None:
        """Its answers had so many `gaps` between tokens, which took `decoding` in all."""
        tpot = decoding / (int(gaps) * NS) if gaps else float(UNKNOWN)
        self.sampled[len(self.table)] = int(outcome.request.samples), tpot
        self.add(outcome, status, replica, now)

    def tpot_ns(self, at: i64) -> float:
        """Of one answer of the row that starts at `at`; negative if it has no second token."""
        if self.sampled and at in self.sampled:
            return self.sampled[at][1]
        table = self.table
        gaps = table[at + OUTPUT] - 1
        return float(table[at + E2E] - table[at + TTFT]) / float(gaps) if gaps > 0 else -1.0

    def add_task(self, group: int, duration: int) -> None:
        for key in (UNKNOWN, group):  # the first stands for all classes
            if key not in self.tasks:
                self.tasks[key] = Distribution()
            self.tasks[key].add(_to_ns(duration))

    def forget(self) -> None:
        """Drop the rows, gaps and steps so far."""
        self.table = vec[i64]()
        self.gaps = Distribution()
        self.sampled.clear()
        self.timeline.steps = vec[i64]()
        self.size = 0

    def order(self) -> list[int]:
        """Where each request's row starts in the table, in the workload's order."""
        starts = [0] * self.size
        for at in range(0, len(self.table), WIDTH):
            starts[self.table[at + INDEX]] = at
        return starts


class Discarded(Results):
    """For a prefill pool, whose requests end elsewhere."""

    def __init__(self, kept: Results) -> None:
        super().__init__(kept.pulse)
        self.timeline = kept.timeline
        self.counts = kept.counts

    def add(self, outcome: Outcome, status: i64, replica: i64, now: int) -> None:
        pass


def leaving_status(request: Request) -> i64:
    return CANCELLED if request.cancels else TIMED_OUT


def _to_ns(picoseconds: int) -> i64:
    return (picoseconds + NS // 2) // NS


def _since(start: int, moment: int) -> i64:
    return UNKNOWN if moment == UNKNOWN else _to_ns(moment - start)
