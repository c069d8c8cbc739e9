"""llm-d's endpoint picker with its default scorers: prefix, queue and KV use."""

from mypy_extensions import i64

from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Cheapest, Dice
from dryserve.cluster.routers.history import History
from dryserve.cluster.routers.settings import LlmDSettings
from dryserve.units import SECOND
from dryserve.workload.request import Request


class LlmD(Router):
    def __init__(self, settings: LlmDSettings, block_size: int, kv_tokens: int, dice: Dice) -> None:
        super().__init__(False, round(settings.refresh_metrics_ms * SECOND / 1000))
        self._dice = dice
        self._prefix_weight = float(settings.prefix_weight)
        self._queue_weight = float(settings.queue_weight)
        self._kv_weight = float(settings.kv_weight)
        block_size = settings.block_size_tokens or block_size
        self._block_size: i64 = block_size
        self._most_blocks: i64 = settings.max_prefix_blocks_to_match
        self._capacity: i64 = (settings.lru_capacity_per_server or kv_tokens // block_size) * block_size
        self._history = History()

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        shortest: i64 = 1 << 62
        longest: i64 = 0
        for replica in replicas:
            replica.poll(now)
            shortest = min(shortest, replica.polled_queue)
            longest = max(longest, replica.polled_queue)
        blocks = min(request.input_tokens // self._block_size, self._most_blocks)
        runs = request.text.lineage()
        matches = self._history.matches(runs, blocks * self._block_size)
        best = Cheapest()
        for replica in replicas:
            matched: i64 = matches.get(replica.number, 0)
            prefix = float(matched // self._block_size) / float(blocks) if matched else 0.0
            queue = float(longest - replica.polled_queue) / float(longest - shortest) if longest > shortest else 1.0
            free = 1.0 - replica.polled_kv_usage
            best.offer(replica, -(self._prefix_weight * prefix + self._queue_weight * queue + self._kv_weight * free))
        chosen = self._dice.among(best.replicas)
        self._history.record(runs, blocks * self._block_size, chosen.number, now)
        self._history.trim(chosen.number, self._capacity)
        return chosen

    def left(self, replica: Replica) -> None:
        self._history.trim(replica.number, 0)
