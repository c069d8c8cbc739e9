"""A replica's end of the connection, and its virtual clock."""

from multiprocessing.connection import Connection

from msgspec import json

from .protocol import Call, Cancel, End, Go, Launch, Parked, Tokens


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
        self._decode = json.Decoder(tuple[int, int]).decode

    def receive(self, idle: bool) -> list[Call | Cancel]:
        """Call wherever the scheduler reads its input. If it is `idle`, time jumps to the next message."""
        if self.now < self._until and not idle:
            return []
        go = json.decode(self._ask(Parked(self.now, self._events, idle)), type=Go)
        self.now, self._until = go.now, go.until
        return go.messages

    def launch(self, rows: list[int]) -> int:
        """Spend the host's time on a step that is not empty, and return when its result will be ready."""
        self.now, end = self._decode(self._ask(Launch(self.now, self._events, rows)))
        return end

    def wait(self, until: int) -> None:
        if until > self.now:
            self.now = until

    def tokens(self, ids: list[int], totals: list[int]) -> None:
        self._events.append(Tokens(self.now, ids, totals))

    def end(self, id: int, status: str, preemptions: int) -> None:
        """After its last tokens. The status is `completed`, `cancelled`, `queue-full` or `pool-too-small`."""
        self._events.append(End(self.now, id, status, preemptions))

    def _ask(self, message: Launch | Parked) -> bytes:
        self._connection.send_bytes(self._encode(message))
        self._events.clear()
        return self._connection.recv_bytes()
