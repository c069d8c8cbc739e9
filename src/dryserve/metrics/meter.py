"""What the fast schedulers' GPUs and queues did: totals for the diagnosis, and series for the report."""

from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

from dryserve.units import MS, NS, SECOND

# What keeps a queue from emptying.
COMPUTE: Final = 0  # prefills take all the time there is
MEMORY: Final = 1
SLOTS: Final = 2  # the limit on running requests

SERIES: Final = ("busy", "batch", "queued", "kv_usage")
STEP_FIELDS: Final = ("meter", "host_start_ns", "start_ns", "end_ns", "steps", "decodes", "prefills", "prefill_tokens")
_BUCKETS: Final = 1024
_MOST_STEPS: Final = 20_000


class Timeline:
    """Of all schedulers together. Its buckets double in width as the run gets longer."""

    def __init__(self) -> None:
        self.width: int = MS
        self._seconds = MS / SECOND
        self.sums = vec[float]([0.0] * (4 * _BUCKETS))  # for each bucket, each of SERIES integrated over seconds
        self.steps = vec[i64]()  # STEP_FIELDS of the first launches; one with several `steps` is a span of decodes
        self.meters: list[Meter] = []

    def add(self, start: int, end: int, busy: float, batch: float, queued: float, kv_usage: float) -> None:
        since, until = float(start) / SECOND, float(end) / SECOND
        while until >= self._seconds * (_BUCKETS - 1):
            self._widen()
        sums = self.sums
        bucket = i64(since / self._seconds)
        while since < until:
            edge = min(float(bucket + 1) * self._seconds, until)
            seconds = max(edge - since, 0.0)
            sums[4 * bucket] += seconds * busy
            sums[4 * bucket + 1] += seconds * batch
            sums[4 * bucket + 2] += seconds * queued
            sums[4 * bucket + 3] += seconds * kv_usage
            since = edge
            bucket += 1

    def _widen(self) -> None:
        sums = self.sums
        for at in range(len(sums)):
            source = at // 4 * 8 + at % 4
            sums[at] = sums[source] + sums[source + 4] if source < len(sums) else 0.0
        self.width += self.width
        self._seconds *= 2


class Meter:
    """Of one scheduler. Times are seconds, and those of requests are summed over requests."""

    def __init__(self, timeline: Timeline, replica: i64, prefills_only: bool) -> None:
        self.replica = replica
        self.rank: i64 = 0  # a replica that comes back from a failure has new meters for the same ranks
        self.prefills_only = prefills_only
        self.busy = 0.0
        self.prefill_busy = 0.0  # in steps with a prefill
        self.exposed_host = 0.0  # the GPU waited for the host
        self.steps: i64 = 0
        self.prefill_steps: i64 = 0
        self.decodes: i64 = 0  # tokens
        self.mixed_decodes: i64 = 0  # those in steps with a prefill
        self.decode_context = 0.0  # summed over those tokens
        self.prefill_tokens: i64 = 0
        self.decoding = 0.0  # of requests past their prefill
        self.stalled = 0.0  # the part of that in steps with a prefill
        self.queued = vec[float]([0.0, 0.0, 0.0])  # of waiting requests, by what kept them
        self.kv_usage = 0.0  # integrated over `busy` and `exposed_host`
        self.peak_kv_usage = 0.0
        self._timeline = timeline
        self._number: i64 = len(timeline.meters)
        self._kept_by: i64 = COMPUTE
        self._until = 0
        self._decoding = self._queued = self._kv_usage = 0.0
        self._at_limit = False
        timeline.meters.append(self)

    def state(self, decoding: i64, queued: i64, kv_usage: float, at_limit: bool) -> None:
        """As a pass leaves it. Call before `launch`."""
        self._decoding = float(decoding)
        self._queued = float(queued)
        self._kv_usage = kv_usage
        self._at_limit = at_limit

    def launch(
        self,
        host: i64,
        start: int,
        end: int,
        gpu: i64,
        steps: i64,
        decodes: i64,
        context: i64,
        prefills: i64,
        tokens: i64,
    ) -> None:
        """`gpu` is the part of start to end in which the GPU worked, and `tokens` are the prefills'."""
        since = max(self._until, start - int(host))  # a pipeline's steps overlap, and count from the last one's end
        self._until = max(since, end)
        seconds = float(self._until - since) / SECOND
        busy = min(float(gpu) / SECOND, seconds)
        self.busy += busy
        self.exposed_host += seconds - busy
        self.steps += steps
        self.decodes += steps * decodes
        self.decode_context += float(steps) * (float(context) + float(decodes * (steps - 1)) / 2)
        self.decoding += seconds * self._decoding
        if prefills:
            self.prefill_busy += busy
            self.prefill_steps += 1
            self.mixed_decodes += decodes
            self.prefill_tokens += tokens
            self.stalled += busy * self._decoding
        if self._queued == 0.0:
            self._kept_by = COMPUTE
        elif prefills == 0:  # so there was time for one; that holds until the queue is empty
            self._kept_by = SLOTS if self._at_limit else MEMORY
        self.queued[self._kept_by] += seconds * self._queued
        self.kv_usage += seconds * self._kv_usage
        self.peak_kv_usage = max(self.peak_kv_usage, self._kv_usage)
        timeline = self._timeline
        if seconds:
            timeline.add(since, end, busy / seconds, float(decodes + prefills), self._queued, self._kv_usage)
        if len(timeline.steps) < _MOST_STEPS * 8:
            log = append(append(timeline.steps, self._number), (start - int(host)) // NS)
            log = append(append(append(log, start // NS), end // NS), steps)
            timeline.steps = append(append(append(log, decodes), prefills), tokens)
