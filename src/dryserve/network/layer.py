"""What networks that stand on another share."""

from array import array
from collections.abc import Sequence
from typing import Any

from dryserve.network.base import Network

Flows = tuple[Sequence[int], Sequence[int], Sequence[float]]  # sources, targets and sizes
Packed = tuple[bytes, bytes, bytes]


class Layer(Network):
    """It passes on whatever it does not change."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def start(self, source: int, target: int, size: float, now: int) -> int:
        return self.start_many([source], [target], [size], now)

    def next_event(self) -> int:
        return self._network.next_event()

    def advance(self, until: int) -> list[int]:
        return self.run_until(until)[1]

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        return self._network.run_until(limit)

    def counters(self) -> dict[str, int]:
        return self._network.counters()

    def carried(self) -> list[float]:
        return self._network.carried()


def pack(sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float]) -> Packed:
    """As C arrays, from lists or from NumPy's."""
    return _bytes(sources, "q"), _bytes(targets, "q"), _bytes(sizes, "d")


def _bytes(values: Any, code: str) -> bytes:
    packed: bytes = (values.astype(code, copy=False) if hasattr(values, "astype") else array(code, values)).tobytes()
    return packed
