"""`--max-loras`: the running requests may have only so many adapters among them."""

from mypy_extensions import i64

from dryserve.engines.vllm.queue import FcfsQueue, Reason
from dryserve.engines.vllm.sequence import VllmSequence


class Adapters:
    def __init__(self, slots: i64, waiting: FcfsQueue) -> None:
        self._slots = slots
        self._waiting = waiting
        self._users: dict[str, int] = {}  # running requests
        self._no_slot = Reason()
        self._absent: dict[str, Reason] = {}

    def admits(self, adapter: str) -> bool:
        return not adapter or len(self._users) < self._slots or adapter in self._users

    def skip(self, head: VllmSequence) -> None:
        if head.adapter not in self._absent:
            self._absent[head.adapter] = Reason()
        self._waiting.skip(head, [self._no_slot, self._absent[head.adapter]])

    def join(self, adapter: str) -> None:
        users = self._users.get(adapter, 0)
        self._users[adapter] = users + 1
        if users == 0 and adapter in self._absent:
            self._waiting.lift(self._absent[adapter])

    def leave(self, adapter: str) -> None:
        self._users[adapter] -= 1
        if self._users[adapter] == 0:
            del self._users[adapter]
            self._waiting.lift(self._no_slot)
