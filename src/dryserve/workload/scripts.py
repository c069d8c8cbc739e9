"""Programs as a trace records them, before they become requests."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from typing import TypeVar

from dryserve.workload.asked import Asked
from dryserve.workload.request import Run

Row = TypeVar("Row")
_CELLS_A_CALL = 16


class Call:
    """Times are nanoseconds on the trace's clock."""

    def __init__(self, prompt: int, answer: int, start: int = 0, end: int = 0) -> None:
        self.prompt = prompt
        self.answer = answer
        self.start = start
        self.end = end
        self.after: list[Call] = []
        self.delay: int | None = None  # None where only `start` is known, and not when the calls before it ended
        # What its prompt shares: so many tokens of an earlier call's text, or else what its block ids say.
        self.base: Call | None = None
        self.shared = 0
        self.ids: list[int] = []
        self.declared = (0, 0)  # the tokens of tools and of system prompt that other programs have too
        self.text: Run | None = None  # in place of all these, where the reader has worked it out
        self.cached = 0
        self.cap = 0
        self.priority = 0
        self.timeout = 0
        self.key = ""
        self.label = ""
        self.asked: Asked | None = None

    def continues(self, last: "Call", delay: int | None) -> None:
        """Make this the next turn, whose `prompt` so far counted only the new tokens."""
        self.after, self.delay = [last], delay
        self.base, self.shared = last, last.prompt + last.answer
        self.prompt += self.shared


class Script:
    """Each call comes after those that it waits for."""

    def __init__(self, name: str, calls: list[Call], block_size: int = 0) -> None:
        self.name = name
        self.calls = calls
        self.block_size = block_size
        self.ids_cover_answers = False  # whether later turns have ids for their whole prompt
        self.ids_are_local = False

    def cells(self) -> int:
        return sum([_CELLS_A_CALL + len(call.ids) for call in self.calls])


def link_by_time(calls: list[Call]) -> None:
    """Calls, in order of start, also wait for ended ones that nothing else awaits, or else for the last that ended."""
    awaited = {earlier for call in calls for earlier in call.after}
    running: list[tuple[int, int]] = []
    latest: list[Call] = []
    for at, call in enumerate(calls):
        while running and running[0][0] <= call.start:
            latest = [calls[heappop(running)[1]]]
            if latest[0] not in awaited:
                call.after.append(latest[0])
        call.after = call.after or list(latest)
        call.delay = max(0, call.start - max([earlier.end for earlier in call.after], default=call.start))
        heappush(running, (call.end, at))


def grouped(rows: Iterable[tuple[str, Row]], sizes: Counter[str]) -> Iterator[tuple[str, list[Row]]]:
    """Rows by program, in order of first row. Each goes as soon as it has its size; a row with no name goes alone."""
    queue: deque[tuple[str, list[Row]]] = deque()
    begun: dict[str, list[Row]] = {}
    for name, row in rows:
        if name in begun:
            begun[name].append(row)
        else:
            queue.append((name, [row]))
            if name:
                begun[name] = queue[-1][1]
        while queue and (not queue[0][0] or len(queue[0][1]) >= sizes[queue[0][0]]):
            begun.pop(queue[0][0], None)
            yield queue.popleft()
    yield from queue
