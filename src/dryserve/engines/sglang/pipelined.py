"""SGLang under pipeline parallelism: a running batch for each stage, which take turns and share the queue and cache."""

from mypy_extensions import i64

from dryserve.cost.base import Cost
from dryserve.engines.sequence import Sequence
from dryserve.engines.sglang.budget import PrefillBudget
from dryserve.engines.sglang.scheduler import SglangEngine
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.metrics.results import Results


class _MicroBatch:
    """What the scheduler keeps of a running batch, while it is another's turn."""

    def __init__(self, budget: PrefillBudget) -> None:
        self.running: list[Sequence] = []
        self.solo: list[Sequence] = []
        self.budget = budget
        self.full = False
        self.mixed = False
        self.tokens_per_decode: i64 = 0


class PipelinedSglang(SglangEngine):
    def __init__(self, replica: i64, results: Results, cost: Cost, settings: SglangSettings, seed: int) -> None:
        super().__init__(replica, results, cost, settings, seed, False)
        self._others = [_MicroBatch(PrefillBudget(self.cache, settings)) for _ in range(settings.pp_size - 1)]
        self._micro_batch_size: i64 = max(settings.max_running_requests // settings.pp_size, 1)

    def _slots(self) -> i64:
        holding: i64 = self._present - self._waiting.size - len(self._preempted)
        return min(self._micro_batch_size - len(self.running) - len(self._budget.batch), self._max_running - holding)

    def _next_step(self) -> None:
        super()._next_step()
        other = self._others.pop(0)
        self.running, other.running = other.running, self.running
        self.solo, other.solo = other.solo, self.solo
        self._budget, other.budget = other.budget, self._budget
        self._full, other.full = other.full, self._full
        self._mixed, other.mixed = other.mixed, self._mixed
        waiting = self._waiting
        waiting.tokens_per_decode, other.tokens_per_decode = other.tokens_per_decode, waiting.tokens_per_decode
        self._others.append(other)
