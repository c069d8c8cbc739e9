"""Step times from the kernel tables of NVIDIA's AIConfigurator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dryserve.cost.base import Batch, Cost
from dryserve.cost.measured import MeasuredCost
from dryserve.errors import InputError

_ONE_STEP = 2  # its output length counts the prefill's token
_SHARED, _DECODE_ATTENTION = 1, 3  # places in its breakdown of a mixed step


@contextmanager
def refusals() -> Iterator[None]:
    """It has many kinds of error for what its tables lack, and no common base for them."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"predictor: AIConfigurator cannot price this ({cause}). Remove the key predictor.") from None


class AiconfiguratorCost(MeasuredCost):
    """Its tables are for batches of equal requests, so each batch is priced as the even one with the same totals."""

    def __init__(self, physical: Cost, handle: Any) -> None:
        super().__init__(physical)
        self._handle = handle

    def decode_ms(self, decodes: int, context: int) -> float:
        with refusals():
            return float(self._handle.predict_decode_latency(decodes, _before(decodes, context), _ONE_STEP))

    def prefill_ms(self, batch: Batch) -> float:
        tokens, decodes = int(batch.prefill_tokens), int(batch.decodes)
        new = round(tokens / int(batch.prefills))
        # The prefix that gives as many pairs of query and key: uneven prefills attend more than their mean does.
        cached = max(0, round(int(batch.prefill_pairs) / tokens - (new + 1) / 2))
        parts = self._handle.mixed_step_breakdown
        with refusals():
            time = self._handle.predict_prefill_latency(batch.prefills, new + cached, cached)
            if decodes:  # its own mixed step assumes that the decodes are as long as the prefills
                time += parts(tokens, decodes, new, _ONE_STEP)[_SHARED] - parts(tokens, 0, new, _ONE_STEP)[_SHARED]
                time += parts(0, decodes, _before(decodes, batch.decode_context), _ONE_STEP)[_DECODE_ATTENTION]
        return float(time)


def _before(decodes: int, context: int) -> int:
    """The mean context without the new token."""
    return max(1, round(context / decodes) - 1)
