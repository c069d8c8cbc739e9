"""Running a schedule on a network, open loop."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush

from msgspec import Struct

from dryserve.errors import InputError
from dryserve.network.base import Network
from dryserve.network.kernels.records import HORIZON
from dryserve.network.schedules.schedule import ANY, Schedule
from dryserve.units import NEVER


class Flow(Struct):
    source: int
    target: int
    size: int
    start: int
    end: int


class _Mailbox:
    """One rank's messages that no receive has taken, and its receives that no message has met, oldest first."""

    def __init__(self) -> None:
        self._messages: defaultdict[tuple[int, int], deque[int]] = defaultdict(deque)
        self._unread: set[int] = set()
        self._receives: defaultdict[tuple[int, int], deque[tuple[int, int]]] = defaultdict(deque)
        self._count = 0

    def post(self, source: int, tag: int, receive: int) -> bool:
        """Whether a message was waiting."""
        messages = self._messages[source, tag]
        while messages:
            if (message := messages.popleft()) in self._unread:
                self._unread.remove(message)
                return True
        self._count += 1
        self._receives[source, tag].append((self._count, receive))
        return False

    def deliver(self, source: int, tag: int) -> int | None:
        """The receive that was waiting, if any."""
        patterns = (source, tag), (source, ANY), (ANY, tag), (ANY, ANY)
        if waiting := [queue for pattern in patterns if (queue := self._receives.get(pattern))]:
            return min(waiting, key=lambda queue: queue[0]).popleft()[1]
        self._count += 1
        self._unread.add(self._count)
        for pattern in patterns:
            self._messages[pattern].append(self._count)
        return None


class Playback:
    def __init__(self, schedule: Schedule, network: Network) -> None:
        self.flows: list[Flow] = []
        self.now = 0
        self._path = schedule.path
        self._operations = schedule.operations
        self._network = network
        self._waits = [operation.waits for operation in self._operations]
        self._unfinished = {at for at, one in enumerate(self._operations) if one.kind in ("calc", "send", "recv")}
        self._timed: list[tuple[int, bool, int]] = []  # when, whether it ends rather than starts, and which
        self._sending: dict[int, tuple[int, int]] = {}
        self._mailboxes = {rank: _Mailbox() for rank in {one.rank for one in self._operations if one.kind == "recv"}}
        self._cpu_free: dict[tuple[int, int], int] = {}
        self._shots: Counter[int] = Counter()
        for at, operation in enumerate(self._operations):
            if not operation.waits:
                heappush(self._timed, (operation.earliest, False, at))

    def run(self, progress: Callable[[float], None] | None = None) -> None:
        total = len(self._unfinished)
        while self._unfinished:
            if not self._timed and not self._sending:
                raise InputError(
                    f"{self._path}:{self._operations[min(self._unfinished)].line}: this never happens, since it waits "
                    "for a message, trigger or operation that never comes. Check for a missing send or a cycle."
                )
            self.now, ended = self._network.run_until(self._timed[0][0] if self._timed else NEVER)
            if self.now >= HORIZON:
                raise InputError(f"{self._path}: lasts longer than can be simulated. Send less, or on faster links.")
            for number in ended:
                self._delivered(*self._sending.pop(number))
            while self._timed and self._timed[0][0] <= self.now:
                _, ends, at = heappop(self._timed)
                (self._end if ends else self._start)(at)
            if progress:
                progress(1 - len(self._unfinished) / total)

    def _start(self, at: int) -> None:
        operation = self._operations[at]
        self._release(operation.after_start)
        if operation.kind == "send":
            number = self._network.start(operation.rank, operation.peer, operation.amount, self.now)
            self._sending[number] = at, self.now
        elif operation.kind == "calc":
            cpu = operation.rank, operation.cpu
            self._cpu_free[cpu] = max(self._cpu_free.get(cpu, 0), self.now) + operation.amount
            heappush(self._timed, (self._cpu_free[cpu], True, at))
        elif operation.kind == "multishot":
            self._release(operation.after_end[self._shots[at] : self._shots[at] + 1])
            self._shots[at] += 1
        elif operation.kind == "gate" or self._mailboxes[operation.rank].post(operation.peer, operation.tag, at):
            self._end(at)

    def _delivered(self, at: int, start: int) -> None:
        send = self._operations[at]
        self.flows.append(Flow(send.rank, send.peer, send.amount, start, self.now))
        self._end(at)
        mailbox = self._mailboxes.get(send.peer)
        if mailbox is not None and (receive := mailbox.deliver(send.rank, send.tag)) is not None:
            self._end(receive)

    def _end(self, at: int) -> None:
        self._unfinished.discard(at)
        self._release(self._operations[at].after_end)

    def _release(self, waiting: list[int]) -> None:
        for at in waiting:
            self._waits[at] -= 1
            if self._waits[at] == 0 or self._operations[at].kind == "multishot":
                heappush(self._timed, (max(self.now, self._operations[at].earliest), False, at))
