"""llm-d's endpoint picker with its default scorers: prefix, queue and KV use."""

from mypy_extensions import i64

from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.history import History
from dryserve.cluster.routers.ranking import Cheapest, Ranking, only
from dryserve.cluster.routers.settings import LlmDSettings
from dryserve.units import SECOND
from dryserve.workload.request import Request


class LlmD(Router):
    """A cost is a score with its sign changed. Those of queue and KV use hold from one poll to the next."""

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
        self._watched: dict[Replica, None] = {}  # all that may not be at rest
        self._ranking = Ranking()  # of those that were not, at the last poll
        self._ranked = 0  # their set
        self._ranked_until = 0

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        if now >= self._ranked_until:
            self._poll(now)
        blocks = min(request.input_tokens // self._block_size, self._most_blocks)
        runs = request.text.lineage()
        best = Cheapest()
        for tokens, holders in self._history.matches(runs, blocks * self._block_size, self.serving):
            prefix = self._prefix_weight * (float(tokens // self._block_size) / float(blocks)) if tokens else 0.0
            busy = holders & self._ranked
            cheapest = self._ranking.cheapest(busy)
            best.offer(cheapest.replicas, cheapest.cost - prefix)
            best.offer(holders ^ busy, self._cost(1.0, 0.0) - prefix)
        chosen = self.by_number[self._dice.number_in(best.replicas)]
        self._watched[chosen] = None
        self._history.record(runs, blocks * self._block_size, chosen.number, now)
        self._history.trim(chosen.number, self._capacity)
        return chosen

    def joined(self, replica: Replica) -> None:
        super().joined(replica)
        self._ranked_until = 0

    def left(self, replica: Replica) -> None:
        super().left(replica)
        self._ranked_until = 0
        self._watched.pop(replica, None)
        self._history.trim(replica.number, 0)

    def _poll(self, now: int) -> None:
        for replica in self._watched:
            replica.poll(now)
        self._watched = {replica: None for replica in self._watched if not replica.at_rest}
        queues = [int(replica.polled_queue) for replica in self._watched]
        if len(queues) < len(self.by_number):
            queues.append(0)
        shortest, longest = min(queues), max(queues)
        self._ranking, self._ranked = Ranking(), 0
        for replica in self._watched:
            queue = (longest - int(replica.polled_queue)) / (longest - shortest) if longest > shortest else 1.0
            self._ranking.place(replica.number, self._cost(queue, replica.polled_kv_usage))
            self._ranked |= only(replica.number)
        self._ranked_until = now - now % self.poll_period + self.poll_period

    def _cost(self, queue_score: float, kv_usage: float) -> float:
        return -(self._queue_weight * queue_score + self._kv_weight * (1.0 - kv_usage))
