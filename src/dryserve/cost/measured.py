"""Costs whose GPU times come from tables. The host's times stay those of the physical model."""

from bisect import bisect_right

from dryserve.cost.base import LONGEST_STEP, Batch, Cost
from dryserve.errors import InputError
from dryserve.units import MS

# Mean contexts at which decodes are looked up, two to a doubling. No context is longer than the last.
_GRID = sorted({round(2 ** (half / 2)) for half in range(81)})


class MeasuredCost(Cost):
    """A batch of decodes is priced on straight lines between knots of its total context, so that spans stay exact."""

    def __init__(self, physical: Cost) -> None:
        super().__init__(physical.window, physical.host_rates)
        self.physical = physical
        self._knots: dict[int, list[int]] = {}
        self._times: dict[tuple[int, int], int] = {}

    def decode_ms(self, decodes: int, context: int) -> float:
        """At a knot. `context` is the batch's total."""
        raise NotImplementedError

    def prefill_ms(self, batch: Batch) -> float:
        """For a batch with prefills, and perhaps decodes too."""
        raise NotImplementedError

    def knots(self, decodes: int) -> list[int]:
        return [decodes * context for context in _GRID]

    def gpu_time(self, batch: Batch) -> tuple[int, int, int]:
        if batch.prefills:
            return _picoseconds(self.prefill_ms(batch)), 0, 1
        if not (decodes := batch.decodes):
            return self.physical.gpu_time(batch)
        if decodes not in self._knots:
            self._knots[decodes] = self.knots(decodes)
        knots, context = self._knots[decodes], batch.decode_context
        at = bisect_right(knots, context)
        low, high = knots[at - 1], knots[at]
        start = self._time(decodes, low)
        slope = (self._time(decodes, high) - start) // (high - low)
        first = start + slope * (context - low)
        if slope < 0:  # measurements are noisy, and a span cannot speed up
            return max(first, 1), 0, 1
        return first, slope * decodes, (high - context - 1) // decodes + 1

    def _time(self, decodes: int, context: int) -> int:
        if (decodes, context) not in self._times:
            self._times[decodes, context] = _picoseconds(self.decode_ms(decodes, context))
        return self._times[decodes, context]


def _picoseconds(milliseconds: float) -> int:
    if not 0 <= milliseconds * MS <= LONGEST_STEP:
        raise InputError(
            f"predictor: it gives a step {milliseconds:,.0f} ms, and the limit is 1,000 s. Check its units."
        )
    return max(1, round(milliseconds * MS))
