"""The step cost that the engines call. It only looks up and adds what `roofline` works out."""

from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from dryserve.cost.base import UNBOUNDED, Batch, Cost

_REMEMBERED: Final = 1 << 16
_KNOT_BITS: Final = 4  # eight knots for each doubling


class Curve:
    """A slow function of a count, evaluated at knots, interpolated between them and remembered."""

    def __init__(self, picoseconds: Callable[[int], int]) -> None:
        self._picoseconds = picoseconds
        self._knots: dict[int, int] = {}
        self._values: list[int] = []

    def at(self, count: i64) -> i64:
        if count < len(self._values):
            value: i64 = self._values[count]
            if value:
                return value
        return self._learn(count)

    def _learn(self, count: int) -> int:
        spacing = 1 << max(0, count.bit_length() - _KNOT_BITS)
        past = count % spacing
        value = self._knot(count - past)
        if past:
            value += (self._knot(count - past + spacing) - value) * past // spacing
        if count < _REMEMBERED:
            self._values.extend([0] * (count + 1 - len(self._values)))
            self._values[count] = value
        return value

    def _knot(self, count: int) -> int:
        if count not in self._knots:
            self._knots[count] = self._picoseconds(count)
        return self._knots[count]


class AttentionRates:
    """Picoseconds over all the layers that see the whole context, or all that have a window."""

    def __init__(self, decode_key: i64, prefill_key: i64, prefill_pair: i64) -> None:
        self.decode_key = decode_key
        self.prefill_key = prefill_key
        self.prefill_pair = prefill_pair


class PhysicalCost(Cost):
    """`layers` is a function of a step's tokens, and `sampling` of its requests."""

    def __init__(
        self,
        layers: Curve,
        sampling: Curve,
        full: AttentionRates,
        windowed: AttentionRates,
        window: i64,
        host_step: i64,
        host_request: i64,
    ) -> None:
        super().__init__(window)
        self._layers = layers
        self._sampling = sampling
        self._full = full
        self._windowed = windowed
        self._host_step = host_step
        self._host_request = host_request

    def gpu_time(self, batch: Batch) -> tuple[i64, i64, i64]:
        full = self._full
        windowed = self._windowed
        first = self._layers.at(batch.decodes + batch.prefill_tokens)
        first += self._sampling.at(batch.decodes + batch.prefills)
        first += full.decode_key * batch.decode_context + windowed.decode_key * batch.decode_windowed
        if batch.prefills:
            first += full.prefill_key * batch.prefill_context + windowed.prefill_key * batch.prefill_windowed
            first += full.prefill_pair * batch.prefill_pairs + windowed.prefill_pair * batch.prefill_windowed_pairs
        return first, full.decode_key * batch.decodes + windowed.decode_key * batch.decodes_in_window, UNBOUNDED

    def host_time(self, batch: Batch) -> i64:
        return self._host_step + self._host_request * (batch.decodes + batch.prefills)
