"""The SGLang Model Gateway's `cache_aware` policy."""

from typing import Final

from mypy_extensions import i64

from dryserve.cluster.routers.base import Replica
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.history import History
from dryserve.cluster.routers.load import LeastLoaded
from dryserve.cluster.routers.settings import CacheAwareSettings
from dryserve.units import SECOND
from dryserve.workload.request import Request

CHARACTERS_A_TOKEN: Final = 4  # the gateway keeps text, which traces lack


class CacheAware(LeastLoaded):
    def __init__(self, settings: CacheAwareSettings, dice: Dice) -> None:
        super().__init__(dice)
        self._threshold = float(settings.cache_threshold)
        self._lead = float(settings.balance_abs_threshold)
        self._ratio = float(settings.balance_rel_threshold)
        self._tree_tokens: i64 = settings.max_tree_size // CHARACTERS_A_TOKEN
        self._trim_period: int = round(settings.eviction_interval_secs * SECOND)
        self._trim_at = self._trim_period
        self._history = History()
        self._grown: dict[int, None] = {}  # the replicas that were sent anything since the last trim

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        if now >= self._trim_at:
            self._trim_at = now - now % self._trim_period + self._trim_period
            for grown in self._grown:
                self._history.trim(grown, self._tree_tokens)
            self._grown.clear()
        runs = request.text.lineage()
        matched, number = self._history.longest(runs, request.input_tokens)
        if float(matched) <= self._threshold * float(request.input_tokens) or self._imbalanced():
            number = self._least_loaded()
        self._history.record(runs, request.input_tokens, number, now)
        self._grown[number] = None
        return self._take(number)

    def left(self, replica: Replica) -> None:
        super().left(replica)
        self._history.trim(replica.number, 0)

    def _imbalanced(self) -> bool:
        least, most = self._loads.costs[0], self._loads.costs[-1]
        return most - least > self._lead and most > self._ratio * least
