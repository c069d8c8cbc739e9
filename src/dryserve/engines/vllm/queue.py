"""vLLM's waiting queue under `--scheduling-policy`, which also says who is preempted."""

from collections import deque
from heapq import heapify, heappop, heappush

from dryserve.engines.sequence import Sequence


class FcfsQueue:
    def __init__(self) -> None:
        self._sequences: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self._sequences.append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._sequences.appendleft(sequence)

    def head(self) -> Sequence:
        return self._sequences[0]

    def remove(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)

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

    def head(self) -> Sequence:
        return self._heap[0][3]

    def remove(self, sequence: Sequence) -> None:
        if self.head() is sequence:
            heappop(self._heap)
        else:
            self._heap = [entry for entry in self._heap if entry[3] is not sequence]
            heapify(self._heap)

    def victim(self, running: list[Sequence]) -> Sequence:
        return max(running, key=lambda sequence: (sequence.request.priority, sequence.arrived_at))
