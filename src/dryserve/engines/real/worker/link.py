"""A replica's end of the connection, and its virtual clock."""

from multiprocessing.connection import Connection
from operator import sub

from msgspec import json

from .protocol import Call, Cancel, End, Go, Launch, Parked, Price, Tokens


class UnsupportedError(Exception):
    """Something that the user can mend, such as a hook that did not apply or a flag that the engine refuses."""


class Link:
    """Raises EOFError once the simulation has no more use for the replica."""

    def __init__(self, connection: Connection) -> None:
        self.now = 0
        self._until = 0
        self._connection = connection
        self._events: list[Tokens | End] = []
        self._encode = json.Encoder().encode
        self._gpu_free_at = 0
        self._price = Price(0, 0, 0, 0)
        self._rows: list[int] = []  # of the last step
        self._totals: list[int] = []  # of the last tokens

    def receive(self, idle: bool) -> list[Call | Cancel]:
        """Call wherever the scheduler reads its input. If it is `idle`, time jumps to the next message."""
        if self.now < self._until and not idle:
            return []
        go = json.decode(self._ask(Parked(self.now, self._events, idle)), type=Go)
        self.now, self._until = go.now, go.until
        return go.messages

    def launch(self, rows: list[int]) -> int:
        """Spend the host's time on a step that is not empty, and return when its result will be ready."""
        price = self._price
        if price.repeats and _decodes_on(self._rows, rows):
            price.repeats -= 1
            price.gpu += price.slope
        else:
            launch = Launch(self.now, self._events, rows)
            price = self._price = json.decode(self._ask(launch), type=Price)
        self._rows = rows
        self.now += price.host
        self._gpu_free_at = price.end or max(self.now, self._gpu_free_at) + price.gpu
        return self._gpu_free_at

    def wait(self, until: int) -> None:
        if until > self.now:
            self.now = until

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

    def _ask(self, message: Launch | Parked) -> bytes:
        self._connection.send_bytes(self._encode(message))
        self._events.clear()
        return self._connection.recv_bytes()


def _decodes_on(before: list[int], rows: list[int]) -> bool:
    """Whether a step has the requests of the decode before it, each with one more token."""
    same = rows[::3] == before[::3] and rows[1::3] == before[1::3]
    return same and sum(rows) == sum(before) + len(rows) // 3
