"""The timing of consecutive steps that each take a fixed amount longer than the last."""

from typing import Final

from mypy_extensions import i64

_LONGEST: Final = 2048  # keeps a span's duration within 64 bits


class Span:
    """Results come back at marks: the first is `origin`, and the others follow a period apart.

    With overlap the host prepares a step while the one before runs, and a mark is where a step starts on the GPU.
    Without, the two take turns, and a mark is where the host starts on a step.
    """

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self.origin = 0
        self.period: i64 = 0
        self.slope: i64 = 0
        self.steps: i64 = 0
        self.host: i64 = 0
        self._gpu: i64 = 0
        self._gpu_slope: i64 = 0

    def plan(self, now: int, gpu_free_at: int, host: i64, gpu: i64, slope: i64, steps: i64) -> None:
        self.host = host
        self._gpu = gpu
        self._gpu_slope = self.slope = slope
        self.steps = min(steps, _LONGEST)
        if not self._overlap:
            self.origin = now
            self.period = host + gpu
            return
        self.origin = max(now + int(host), gpu_free_at)
        self.period = max(host, gpu)
        if gpu < host and slope:
            self.steps = min(self.steps, (host - gpu) // slope + 1)
            self.slope = 0

    def cut(self, until: int) -> None:
        """Keep the steps that are scheduled before `until`. The first always is."""
        if self.steps == 1 or self.last_scheduled_at() < until:
            return
        if until <= self.origin:
            self.steps = 1
            return
        room: i64 = until - self.origin - 1
        periods = min(room // self.period, self.steps) if self.period else self.steps
        excess = self._elapsed(periods) - room
        while excess > 0:
            periods -= (excess - 1) // (self.period + self.slope * (periods - 1)) + 1
            excess = self._elapsed(periods) - room
        self.steps = periods + (2 if self._overlap else 1)

    def last_scheduled_at(self) -> int:
        """For a span of two steps or more."""
        return self.mark(self.steps - (2 if self._overlap else 1))

    def mark(self, step: i64) -> int:
        return self.origin + int(self._elapsed(step))

    def start(self, step: i64) -> int:
        return self.mark(step) if self._overlap else self.mark(step) + int(self.host)

    def end(self, step: i64) -> int:
        return self.start(step) + int(self._gpu + self._gpu_slope * step)

    def gpu_time(self) -> i64:
        return self.steps * self._gpu + self._gpu_slope * (self.steps * (self.steps - 1) >> 1)

    def _elapsed(self, periods: i64) -> i64:
        return periods * self.period + self.slope * (periods * (periods - 1) >> 1)
