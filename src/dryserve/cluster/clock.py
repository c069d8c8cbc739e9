"""The virtual clock, and what waits on it."""

from typing import Final

from mypy_extensions import i64

from dryserve.units import NEVER

# The order at one instant. Engines schedule last of all, since they do so only when advanced past it.
COMPLETIONS: Final = 0
CHANGES: Final = 1
ARRIVALS: Final = 2
NETWORK: Final = 3


class Actor:
    """It has at most one wake-up pending. Within a phase, actors wake by `order` and then as they were set."""

    def __init__(self, phase: i64, order: i64 = 0) -> None:
        self.rank: i64 = phase << 60 | order << 40
        self.due = NEVER
        self.turn: i64 = 0  # its rank, and when it was set
        self.place: i64 = -1  # in the clock's heap

    def precedes(self, other: "Actor") -> bool:
        return self.due < other.due or (self.due == other.due and self.turn < other.turn)

    def wake(self, now: int) -> None:
        raise NotImplementedError


class Clock:
    """Most wake-ups are moved before they come. `heapq` cannot move an entry, and took a sixth of an agents' run."""

    def __init__(self) -> None:
        self.now = 0
        self._heap: list[Actor] = []
        self._vacant = False  # whether the top is that of the actor being woken, which most often takes it again
        self._count: i64 = 0
        self._until = NEVER

    def set(self, actor: Actor, due: int) -> None:
        if due == actor.due:
            return
        if due >= NEVER:
            self._remove(actor)
            return
        if actor.place >= 0:
            self._fill()
        elif self._vacant:
            self._vacant, actor.place = False, 0
        else:
            actor.place = len(self._heap)
            self._heap.append(actor)
        self._count += 1
        actor.due, actor.turn = due, actor.rank | self._count
        self._settle(actor, actor.place)

    def skip_to(self, time: int) -> bool:
        """Move on to `time` if nothing else is due by then, which spares an actor its turn through the heap."""
        self._fill()
        if self._heap and self._heap[0].due <= time:
            return False
        self.now = time
        return True

    def next_due(self) -> int:
        self._fill()
        return self._heap[0].due if self._heap else NEVER

    def run(self, until: int = NEVER) -> None:
        """Afterwards the time is that of the last event, or `until` if that is given."""
        heap, endless = self._heap, until >= NEVER
        self._until = until
        self._fill()
        while heap and (endless or heap[0].due <= until):
            actor = heap[0]
            self.now = max(self.now, actor.due)
            actor.due, actor.place, self._vacant = NEVER, -1, True
            actor.wake(self.now)
            self._fill()
        if not endless:
            self.now = until

    def horizon(self) -> int:
        """Up to when nothing can happen that is not already under way."""
        return min(self.next_due(), self._until)

    def _remove(self, actor: Actor) -> None:
        self._fill()
        place = actor.place
        actor.due, actor.place = NEVER, -1
        if place >= 0:
            self._close(place)

    def _fill(self) -> None:
        if self._vacant:
            self._vacant = False
            self._close(0)

    def _close(self, place: i64) -> None:
        last = self._heap.pop()
        if place < len(self._heap):
            self._settle(last, place)

    def _settle(self, actor: Actor, place: i64) -> None:
        """Put it in the heap, up or down from a place that is free."""
        heap = self._heap
        while place and actor.precedes(heap[(place - 1) >> 1]):
            place = self._move((place - 1) >> 1, place)
        while 2 * place + 1 < len(heap):
            child = 2 * place + 1
            if child + 1 < len(heap) and heap[child + 1].precedes(heap[child]):
                child += 1
            if not heap[child].precedes(actor):
                break
            place = self._move(child, place)
        heap[place] = actor
        actor.place = place

    def _move(self, source: i64, target: i64) -> i64:
        actor = self._heap[source]
        self._heap[target] = actor
        actor.place = target
        return source
