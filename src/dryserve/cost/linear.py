"""The cost that a scenario's `step_time` spells out."""

from mypy_extensions import i64

from dryserve.cost.base import UNBOUNDED, Batch, Cost


class LinearCost(Cost):
    """Each coefficient is in picoseconds."""

    def __init__(self, base: i64, token: i64, context: i64, host: i64) -> None:
        super().__init__()
        self._base = base
        self._token = token
        self._context = context
        self._host = host

    def gpu_time(self, batch: Batch) -> tuple[i64, i64, i64]:
        tokens = batch.decodes + batch.prefill_tokens
        context = batch.decode_context + batch.prefill_context
        return self._base + self._token * tokens + self._context * context, self._context * batch.decodes, UNBOUNDED

    def host_time(self, batch: Batch) -> i64:
        return self._host
