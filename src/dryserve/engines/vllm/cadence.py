"""`--prefill-schedule-interval`: while requests decode, prefills run only every so many steps."""

from mypy_extensions import i64


class Cadence:
    def __init__(self, interval: i64) -> None:
        self._interval = interval
        self._since_prefill = interval  # steps; nothing is held back before the first prefill
        self._backlog = False  # the last pass that could admit left requests waiting, which waives the interval

    def holds_back(self, ahead: i64 = 0) -> bool:
        return not self._backlog and self._since_prefill + ahead + 1 < self._interval

    def saw_queue(self, waiting: bool) -> None:
        self._backlog = waiting

    def decoded(self, steps: i64) -> None:
        self._since_prefill += steps

    def prefilled(self) -> None:
        self._since_prefill = 0
