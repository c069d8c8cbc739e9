"""The SGLang Model Gateway's `cache_aware` policy."""

from typing import Final

from mypy_extensions import i64

from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.history import History
from dryserve.cluster.routers.load import least_loaded
from dryserve.cluster.routers.settings import CacheAwareSettings
from dryserve.units import SECOND
from dryserve.workload.request import Request

CHARACTERS_A_TOKEN: Final = 4  # the gateway keeps text, which traces lack


class CacheAware(Router):
    def __init__(self, settings: CacheAwareSettings, dice: Dice) -> None:
        super().__init__(True)
        self._dice = dice
        self._threshold = float(settings.cache_threshold)
        self._lead: i64 = settings.balance_abs_threshold
        self._ratio = float(settings.balance_rel_threshold)
        self._tree_tokens: i64 = settings.max_tree_size // CHARACTERS_A_TOKEN
        self._trim_period: int = round(settings.eviction_interval_secs * SECOND)
        self._trim_at = self._trim_period
        self._history = History()

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        if now >= self._trim_at:
            self._trim_at = now - now % self._trim_period + self._trim_period
            for replica in replicas:
                self._history.trim(replica.number, self._tree_tokens)
        runs = request.text.lineage()
        matched, owner = self._history.longest(runs, request.input_tokens)
        if float(matched) <= self._threshold * float(request.input_tokens) or self._imbalanced(replicas):
            chosen = least_loaded(replicas, self._dice)
        else:
            chosen = _numbered(replicas, owner)
        self._history.record(runs, request.input_tokens, chosen.number, now)
        return chosen

    def left(self, replica: Replica) -> None:
        self._history.trim(replica.number, 0)

    def _imbalanced(self, replicas: list[Replica]) -> bool:
        least = replicas[0].load
        most = least
        for replica in replicas:
            least = min(least, replica.load)
            most = max(most, replica.load)
        return most - least > self._lead and float(most) > self._ratio * float(least)


def _numbered(replicas: list[Replica], number: i64) -> Replica:
    for replica in replicas:
        if replica.number == number:
            return replica
    raise AssertionError("a replica that has left is still in the tree")
