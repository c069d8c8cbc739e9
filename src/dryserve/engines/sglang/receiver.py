"""`--scheduler-recv-interval`: the scheduler reads its input only after so many passes."""

from typing import Final

from mypy_extensions import i64

_PREFILL_WEIGHT: Final = 1000  # a pass after a prefill counts as this many


class Receiver:
    def __init__(self, interval: i64) -> None:
        self._interval = interval
        self._count = interval

    def reads(self, after_prefill: bool) -> bool:
        self._count += _PREFILL_WEIGHT if after_prefill else 1
        if self._count < self._interval:
            return False
        self._count = 0
        return True

    def passes_before_reading(self) -> i64:
        return self._interval - self._count - 1

    def decoded(self, steps: i64) -> None:
        if self._interval > 1:
            self._count = (self._count + steps) % self._interval

    def idled(self) -> None:
        """Idle passes take no time, so the next request is read as it arrives."""
        self._count = self._interval
