"""Structured output: when each grammar is compiled, and the time of a step's masks."""

from collections import OrderedDict
from typing import Final

from mypy_extensions import i64

from dryserve.cost.base import Batch, Cost
from dryserve.engines.features.holding import Threads
from dryserve.engines.features.tally import Tally
from dryserve.metrics.results import Outcome
from dryserve.workload.request import Extras

_CACHED_SCHEMAS: Final = 1 << 16
# vLLM fills the masks of a large batch in parts, on several threads.
_SERIAL_MASKS: Final = 128
_PART: Final = 16
_MASK_THREADS: Final = 8


class GrammarTimes:
    """Picoseconds: the host's for a schema and for a mask, then the GPU's for a step with masks and for each."""

    def __init__(self, compile: int, mask: i64, step: i64 = 0, row: i64 = 0) -> None:
        self.compile = compile
        self.mask = mask
        self.step = step
        self.row = row


class GrammarTally(Tally):
    """`forward` prices the pass behind which masks are filled. It is None where all the host's work overlaps."""

    def __init__(self, times: GrammarTimes, threads: int, verified: i64, parallel: bool, forward: Cost | None) -> None:
        super().__init__()
        self._times = times
        self._threads = Threads(threads)
        self._verified = verified
        self._parallel = parallel
        self._forward = forward
        self._ready_at: OrderedDict[str, int] = OrderedDict()
        self._masks: i64 = 0
        self._riders: i64 = 0

    def accept(self, outcome: Outcome, now: int) -> None:
        extras = outcome.request.extras
        if extras is None or not extras.schema:
            return
        ready_at = self._ready_at.pop(extras.schema, -1)
        if ready_at < 0:
            ready_at = self._threads.run(now, self._times.compile)
            self.count("grammars_compiled")
            if len(self._ready_at) == _CACHED_SCHEMAS:
                self._ready_at.popitem(last=False)
        self._ready_at[extras.schema] = ready_at
        outcome.grammar_at = max(now, ready_at)

    def add(self, outcome: Outcome, tokens: i64, context: i64) -> None:
        request = outcome.request
        extras = request.extras
        if extras is not None and extras.schema and context >= request.input_tokens:
            # Each draft has a mask of its own.
            self._masks += tokens if tokens <= self._verified and context - tokens >= request.input_tokens else 1

    def board(self, extras: Extras, riders: i64) -> None:
        if extras.schema:
            self._riders += riders

    def ride(self) -> None:
        self._masks += self._riders

    def repeat(self, batch: Batch) -> bool:
        """What a pass leaves of the masks' time shrinks from step to step."""
        host = batch.extra_host
        self.ride()
        self.close(batch)
        return self._forward is None or batch.extra_host == host

    def close(self, batch: Batch) -> None:
        masks, times = self._masks, self._times
        if masks == 0:
            return
        self._masks = 0
        in_turn = masks
        if self._parallel and masks > _SERIAL_MASKS:
            in_turn = _PART * ((masks - 1) // (_PART * _MASK_THREADS) + 1)
        filling = in_turn * times.mask
        if self._forward is None:
            batch.extra_host += filling
        elif filling:
            batch.extra_host += max(0, filling - self._forward.gpu_time(batch)[0] - batch.extra_gpu)
        batch.extra_gpu += times.step + masks * times.row
