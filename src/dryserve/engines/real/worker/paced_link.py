"""A link whose clock is the wall's, for a scheduler behind the engine's own HTTP server."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection

from .link import Link, describe
from .protocol import SECOND, Arrival, Failure, Report, Serving

_ENDLESS = 1 << 200
_REPORTED_TOKENS = 32  # about how many of an unfinished answer a shutdown may leave uncounted


class PacedLink(Link):
    """What the real host spends on a step counts towards the host's time in its price."""

    def __init__(self, connection: Connection, serving: Serving) -> None:
        super().__init__(connection)
        self.serving = serving
        self._until = _ENDLESS  # nobody is waiting for events, so all may be sent together
        self._origin_ns = time.monotonic_ns()
        self._arrivals = 0
        self._unfinished = 0

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """For the scheduler's process: the API server would say only that it has died."""
        try:
            yield
        except Exception as error:
            self._connection.send_bytes(self._encode(Failure(describe(error))))
            raise

    def arrive(self, input_tokens: int) -> int:
        """Returns the request's id."""
        now = self._clock()
        if not self._unfinished:
            self.now = now
        self._report(Arrival(now, self._arrivals, input_tokens))
        self._arrivals += 1
        self._unfinished += 1
        return self._arrivals - 1

    def length(self, id: int, limited: bool, least: int) -> int:
        """After how many tokens EOS ends an answer, if it counts. The first `least` cannot be EOS."""
        lengths = self.serving.lengths
        return max(
            lengths[id % len(lengths)] if lengths else _ENDLESS if limited else self.serving.open_answer, least + 1
        )

    def token(self, id: int, context: int) -> int:
        """The filler differs between requests, as sampled text would."""
        filler = self.serving.filler
        return filler[hash((id, context)) % len(filler)]

    def launch(self, rows: list[int], verifying: Sequence[int] = (), encoding: Sequence[tuple[int, int]] = ()) -> int:
        super().launch(rows, verifying, encoding)
        self.wait(self.now)
        self._gpu_free_at = max(self._gpu_free_at, self.now + self._price.gpu)
        return self._gpu_free_at

    def wait(self, until: int) -> None:
        if (early := until - self._clock()) > 0:
            time.sleep(early / self.serving.time_scale / SECOND)
        self.now = self._clock()

    def tokens(self, ids: list[int], totals: list[int]) -> None:
        super().tokens(ids, totals)
        if 1 in totals or totals[0] % _REPORTED_TOKENS == 0:
            self._report()

    def end(self, id: int, status: str, preemptions: int, host_tokens: int = 0, storage_tokens: int = 0) -> None:
        self.now = self._clock()
        self._unfinished -= 1
        super().end(id, status, preemptions)
        self._report()

    def _report(self, *arrivals: Arrival) -> None:
        self._connection.send_bytes(self._encode(Report([*self._events, *arrivals])))
        self._events.clear()

    def _clock(self) -> int:
        return round((time.monotonic_ns() - self._origin_ns) * 1000 * self.serving.time_scale)
