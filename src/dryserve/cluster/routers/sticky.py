"""Keeps a program, a session or a prefix on one replica, with no table."""

from typing import Final
from zlib import crc32

from mypy_extensions import i64

from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Dice
from dryserve.engines.scramble import BITS, scramble
from dryserve.workload.request import Request

_STRIDE: Final = 0x3C6EF35F  # odd, so that a key's draws never come round again


class Sticky(Router):
    """Lamping and Veach's jump hash over all numbers so far, repeated until it gives a replica that serves.

    So a key moves only when its replica leaves, or to one that joins.
    """

    def __init__(self, prefix_tokens: i64, dice: Dice) -> None:
        super().__init__(False)
        self._prefix_tokens = prefix_tokens
        self._salt = dice.below(BITS)
        self._numbers: i64 = 0

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        state = scramble(self._key(request) ^ self._salt)
        while True:
            replica = self.by_number.get(_jump(scramble(state), self._numbers))
            if replica is not None:
                return replica
            state += _STRIDE

    def joined(self, replica: Replica) -> None:
        super().joined(replica)
        self._numbers = max(self._numbers, replica.number + 1)

    def _key(self, request: Request) -> i64:
        if request.program is not None:
            return request.program.number
        if request.routing_key:
            return crc32(request.routing_key.encode(errors="replace"))
        run = request.text.at(max(min(self._prefix_tokens, request.input_tokens) - 1, 0))
        if run.label < 0:
            run.label = request.index
        return run.label + (1 << 30)  # apart from the programs' numbers


def _jump(state: i64, numbers: i64) -> i64:
    """Follows the key from one to the next of the replicas that would take it over, as replicas are added."""
    number: i64 = 0
    while True:
        following = ((number + 1) << 31) // (scramble(state) + 1)
        if following >= numbers:
            return number
        number = following
        state += _STRIDE
