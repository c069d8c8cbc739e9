"""vLLM's waiting queue under `--scheduling-policy`, which also says who is preempted."""

from collections import deque
from heapq import heappop, heappush

from dryserve.engines.sequence import ENDED, Sequence


class FcfsQueue:
    """A request that ends while it waits stays in the queue until it reaches the head."""

    def __init__(self) -> None:
        self._sequences: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self._sequences.append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._sequences.appendleft(sequence)

    def head(self) -> Sequence:
        while self._first().state == ENDED:
            self.pop()
        return self._first()

    def pop(self) -> None:
        self._sequences.popleft()

    def _first(self) -> Sequence:
        return self._sequences[0]

    def victim(self, running: list[Sequence]) -> Sequence:
        return running[-1]


class PriorityQueue(FcfsQueue):
    """Lower values come first."""

    def __init__(self) -> None:
        super().__init__()
        self._heap: list[tuple[int, int, int, Sequence]] = []

    def add(self, sequence: Sequence) -> None:
        heappush(
            self._heap, (int(sequence.request.priority), sequence.arrived_at, int(sequence.request.index), sequence)
        )

    def put_back(self, sequence: Sequence) -> None:
        self.add(sequence)

    def pop(self) -> None:
        heappop(self._heap)

    def _first(self) -> Sequence:
        return self._heap[0][3]

    def victim(self, running: list[Sequence]) -> Sequence:
        return max(running, key=lambda sequence: (sequence.request.priority, sequence.arrived_at))
