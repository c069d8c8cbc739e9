"""Replays a table of measured steps."""

from collections import defaultdict

import numpy as np

from dryserve.cost.base import Batch, Cost
from dryserve.cost.measured import MeasuredCost
from dryserve.cost.steps import Shape, shape_of
from dryserve.units import MS

_NEIGHBOURS = 4
_CELL = 0.1  # rows whose totals are within about a tenth of each other count as one neighbour
_CONTEXT_WEIGHT = 0.5  # contexts bear less on the physical model's error than counts of tokens do


class ReplayCost(MeasuredCost):
    """A shape that the table lacks takes the physical model's time, corrected as the nearest rows correct it.

    Between two rows with as many decodes and no prefill, the time is on the straight line.
    """

    def __init__(self, physical: Cost, table: dict[Shape, float]) -> None:
        super().__init__(physical)
        self._table = table
        self._contexts: dict[int, list[int]] = defaultdict(list)
        for shape in table:
            if not shape.prefills:
                self._contexts[shape.decodes].append(shape.decode_context)
        self._places, self._ratios = self._corrections()

    def knots(self, decodes: int) -> list[int]:
        grid = super().knots(decodes)
        if not (rows := sorted(self._contexts.get(decodes, ()))):
            return grid
        return [knot for knot in grid if knot < rows[0]] + rows + [knot for knot in grid if knot > rows[-1]]

    def decode_ms(self, decodes: int, context: int) -> float:
        shape = Shape(decodes, context, 0, 0, 0)
        return self._table.get(shape) or self._estimate(shape, self._even_batch(shape))

    def prefill_ms(self, batch: Batch) -> float:
        shape = shape_of(batch)
        return self._table.get(shape) or self._estimate(shape, batch)

    def _estimate(self, shape: Shape, batch: Batch) -> float:
        distances = ((self._places - _places(np.array([shape]))) ** 2).sum(axis=1)
        nearest = np.argsort(distances, kind="stable")[:_NEIGHBOURS]
        ratio = np.average(self._ratios[nearest], weights=1 / (distances[nearest] + 1e-6))
        return float(ratio) * self._modelled_ms(batch)

    def _corrections(self) -> tuple[np.ndarray, np.ndarray]:
        """For each cell's mean row: where it lies, and its measured time over the physical model's."""
        rows = np.array([(*shape, ms) for shape, ms in self._table.items()])
        cells = np.unique(np.round(_places(rows[:, :-1]) / _CELL), axis=0, return_inverse=True)[1].ravel()
        means = np.column_stack([np.bincount(cells, column) / np.bincount(cells) for column in rows.T])
        shapes = means[:, :-1].round().astype(int)
        modelled = [self._modelled_ms(self._even_batch(Shape(*shape))) for shape in shapes.tolist()]
        return _places(shapes), means[:, -1] / modelled

    def _modelled_ms(self, batch: Batch) -> float:
        return int(self.physical.gpu_time(batch)[0]) / MS

    def _even_batch(self, shape: Shape) -> Batch:
        """Requests of like size that have these totals."""
        batch = Batch(self.window)
        for at in range(shape.decodes):
            batch.add(1, (shape.decode_context + at) // shape.decodes)
        for at in range(shape.prefills):
            batch.add((shape.prefill_tokens + at) // shape.prefills, (shape.prefill_context + at) // shape.prefills)
        return batch


def _places(shapes: np.ndarray) -> np.ndarray:
    decodes, decode_context, _, prefill_tokens, prefill_context = shapes.T
    contexts = _CONTEXT_WEIGHT * np.log1p([decode_context, prefill_context])
    return np.column_stack([np.log1p(decodes), np.log1p(prefill_tokens), *contexts])
