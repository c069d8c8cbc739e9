"""The cost that a scenario's `step_time` spells out."""

from mypy_extensions import i64

from dryserve.cost.base import LONGEST_STEP, UNBOUNDED, Batch, Cost, HostRates
from dryserve.errors import InputError


class LinearCost(Cost):
    """Each coefficient is in picoseconds."""

    def __init__(self, base: i64, token: i64, context: i64, host: i64) -> None:
        super().__init__(0, HostRates(host))
        self._base = base
        self._token = token
        self._context = context

    def gpu_time(self, batch: Batch) -> tuple[i64, i64, i64]:
        tokens = batch.tokens()
        context = batch.decode_context + batch.prefill_context
        if float(self._token) * float(tokens) + float(self._context) * float(context) > float(LONGEST_STEP):
            raise InputError("step_time: tokens and contexts add over 1,000 s to a step. Its figures are microseconds.")
        varying = self._token * tokens + self._context * context
        slope = self._context * batch.decodes
        return self._base + varying, slope, (LONGEST_STEP - varying) // slope + 1 if slope else UNBOUNDED
