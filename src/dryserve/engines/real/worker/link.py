"""A replica's end of the connection, and its virtual clock."""

import os
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from operator import sub
from typing import Any

from msgspec import json

from .probes import Probes
from .protocol import Call, Cancel, End, Go, Launch, Parked, Price, Probe, Reading, Tokens, Transfer, Waiting, token_ids


class UnsupportedError(Exception):
    """Something that the user can mend, such as a hook that did not apply or a flag that the engine refuses."""


def describe(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    traceback.print_exc()
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (in {os.path.basename(place.filename)}, line {place.lineno})"


class Link:
    """Raises EOFError once the simulation has no more use for the replica."""

    def __init__(self, connection: Connection) -> None:
        self.now = 0
        self.asks_to_decode = False
        self.probes: Probes | None = None  # set by the driver
        self._load_before: tuple[int, float] | None = None  # a result that lies past `_until`
        self._until = 0
        self._connection = connection
        self._events: list[Tokens | End] = []
        self._encode = json.Encoder().encode
        self._decode = json.Decoder(Go | Price | Probe).decode
        self._gpu_free_at = 0
        self._waited_for = 0  # the last forecast end that was asked about
        self._price = Price(0, 0, 0, 0)
        self._rows: list[int] = []  # of the last step
        self._totals: list[int] = []  # of the last tokens

    def receive(self, idle: bool, wake_at: int = 0) -> list[Call | Cancel]:
        """Call wherever the scheduler reads its input. If it is `idle`, time jumps to the next message or `wake_at`."""
        if self.now < self._until and not idle:
            return []
        go: Go = self._ask(Parked(self.now, self._events, idle, wake_at))
        self._load_before = None
        self.now, self._until = go.now, go.until
        self.asks_to_decode = not go.decodes
        return go.messages

    def may_decode(self) -> bool:
        """In a pass that has found nothing to prefill."""
        return not self.asks_to_decode or bool(self._ask(Parked(self.now, self._events, False, 0, True)).decodes)

    def launch(self, rows: list[int], verifying: Sequence[int] = (), encoding: Sequence[tuple[int, int]] = ()) -> int:
        """Spend the host's time on a step that is not empty, and return when its result will be ready."""
        price = self._price
        if price.repeats and _decodes_on(self._rows, rows):
            price.repeats -= 1
            price.gpu += price.slope
        else:
            launch = Launch(self.now, self._events, rows, list(verifying), list(encoding))
            price = self._price = self._ask(launch)
        self._rows = rows
        self.now += price.host
        self._gpu_free_at = price.end or max(self.now, self._gpu_free_at) + price.gpu
        return self._gpu_free_at

    def transfer(self, what: str, *numbers: int) -> int:
        self._connection.send_bytes(self._encode(Transfer(self.now, what, list(numbers))))
        return int(self._connection.recv_bytes())

    def wait(self, until: int) -> None:
        if self._price.forecast:
            asks, self._waited_for = until > self._waited_for, max(until, self._waited_for)
            until = self._ask(Waiting(self.now, self._events, until)).end if asks else 0
        if until > self.now:
            self.now = until
        if self.now > self._until and self.probes is not None:
            self._load_before = self.probes.load()

    def tokens(self, ids: list[int], totals: list[int]) -> None:
        last = self._events[-1] if self._events and self.now <= self._until else None
        if isinstance(last, Tokens) and last.ids == ids and {*map(sub, totals, self._totals)} == {1}:
            last.later.append(self.now)
        else:
            self._events.append(Tokens(self.now, ids, totals, []))
        self._totals = totals

    def end(self, id: int, status: str, preemptions: int, host_tokens: int = 0, storage_tokens: int = 0) -> None:
        """After its last tokens. The status is `completed`, `cancelled`, `queue-full` or `pool-too-small`."""
        self._events.append(End(self.now, id, status, preemptions, host_tokens, storage_tokens))

    def _ask(self, message: Launch | Parked | Waiting) -> Any:
        self._connection.send_bytes(self._encode(message))
        self._events.clear()
        while isinstance(answer := self._decode(self._connection.recv_bytes()), Probe):
            self._connection.send_bytes(self._encode(self._read(answer)))
        return answer

    def _read(self, probe: Probe) -> Reading:
        """The scheduler has already taken the result of its last step, which a router must not see early."""
        assert self.probes is not None
        load = self._load_before if self._load_before and probe.at < self.now else self.probes.load()
        gpu, host = self.probes.cached(token_ids(probe.prompt)) if probe.prompt else (0, 0)
        return Reading(*load, gpu, host)


def _decodes_on(before: list[int], rows: list[int]) -> bool:
    """Whether a step has the requests of the decode before it, each with one more token."""
    same = rows[::3] == before[::3] and rows[1::3] == before[1::3]
    return same and sum(rows) == sum(before) + len(rows) // 3
