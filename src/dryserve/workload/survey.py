"""A first pass over a trace. It checks every record, so that a malformed one stops a run before it starts.

A survey never changes, so any number of runs can replay one.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Generic, TypeVar

from dryserve.errors import InputError
from dryserve.workload.asked import Asked
from dryserve.workload.limits import KEPT_CELLS, MAX_CLASSES, MAX_TOKENS
from dryserve.workload.reader import Batch, Reader
from dryserve.workload.scripts import Script

T = TypeVar("T")


class Kept(Generic[T]):
    """What `read` gives, any number of times: from memory once it has proved to fit `room` cells, or else read anew."""

    def __init__(self, read: Callable[[], Iterator[T]], cells: Callable[[T], int], room: int = KEPT_CELLS) -> None:
        self._read = read
        self._cells = cells
        self._room = room

    def __iter__(self) -> Iterator[T]:
        return self._keeping() if self._room > 0 else self._read()

    def _keeping(self) -> Iterator[T]:
        items, room, self._room = [], self._room, 0
        reading = self._read()
        for item in reading:
            yield item
            items.append(item)
            room -= self._cells(item)
            if room < 0:
                items.clear()
                yield from reading
                return
        self._read = items.__iter__


class Survey:
    def __init__(self, path: str) -> None:
        self.path = path
        self.count = 0
        self.notes: list[str] = []
        self.classes: dict[str, None] = {}
        self.asks = False  # whether any row has an adapter, images, a schema or samples
        self.changes_text = False  # whether any has one of the first two, which the deployment must support
        self.names_images = False
        # From the last batch or program to the first, the earliest time in it or in any later one.
        self.floors: list[int] = []
        self.latest = 0

    def _note(self, asked: Iterable[Asked], classes: Iterable[str]) -> None:
        for one in asked:
            self.asks = True
            self.changes_text = self.changes_text or one.changes_text
            self.names_images = self.names_images or one.names_images
        self.classes.update(dict.fromkeys(classes))
        if len(self.classes) > MAX_CLASSES:
            raise InputError(f"{self.path}: over {MAX_CLASSES} classes. Check workload.columns.class.")


class RowSurvey(Survey):
    """Of requests that do not wait on one another."""

    def __init__(self, reader: Reader, room: int = KEPT_CELLS) -> None:
        super().__init__(reader.path)
        self.batches = Kept(reader.batches, Batch.cells, room)
        self.ordered = True
        has_sessions = False
        earliest: list[int] = []
        for batch in self.batches:
            self.count += len(batch.inputs)
            self._note(batch.asked, batch.classes)
            has_sessions = has_sessions or any(batch.sessions)
            if in_order := sorted(batch.times):
                latest = self.latest if earliest else in_order[0]
                self.ordered = self.ordered and latest <= in_order[0] and in_order == batch.times
                self.latest = max(latest, in_order[-1])
                earliest.append(in_order[0])
        reader.check_complete(self.count)
        self.floors = list(accumulate(reversed(earliest), min))
        self.notes = list(reader.notes.values())
        self.block_size = reader.block_size
        self.has_cached = "cached" in reader.format.columns
        self.knows_prefixes = bool(self.block_size or self.has_cached or has_sessions or self.names_images)


class ProgramSurvey(Survey):
    """`read` gives all the scripts anew each time."""

    def __init__(self, path: str, read: Callable[[], Iterator[Script]], room: int = KEPT_CELLS) -> None:
        super().__init__(path)
        self.scripts = Kept(read, Script.cells, room)
        self.longest_ns = 0  # of the waits, and of the times from a program's start to a call's
        starts: list[int] = []
        for script in self.scripts:
            starts.append(start := script.calls[0].start)
            for call in script.calls:
                self.longest_ns = max(self.longest_ns, call.delay or 0, call.start - start)
                if call.prompt > MAX_TOKENS:
                    raise InputError(f"{path}: a prompt of {script.name[:60]} has over {MAX_TOKENS} tokens.")
                if call.asked or call.label:
                    self._note([call.asked] if call.asked else [], [call.label] if call.label else [])
        self.count = len(starts)
        self.floors = list(accumulate(reversed(starts), min))
        self.latest = max(starts, default=0)
