"""Keeps a program, a session or a prefix on one replica, with no table."""

from typing import Final
from zlib import crc32

from mypy_extensions import i64

from dryserve.cluster.routers.base import Replica, Router
from dryserve.cluster.routers.dice import Dice
from dryserve.workload.request import Request

_BITS: Final = (1 << 31) - 1  # so that a product fits 64 bits


class Sticky(Router):
    """Rendezvous hashing: a key moves only when its replica leaves, or to one that joins."""

    def __init__(self, prefix_tokens: i64, dice: Dice) -> None:
        super().__init__(False)
        self._prefix_tokens = prefix_tokens
        self._salt = dice.below(_BITS)

    def route(self, request: Request, replicas: list[Replica], now: int) -> Replica:
        key = _mix(self._key(request) ^ self._salt)
        chosen = replicas[0]
        highest: i64 = -1
        for replica in replicas:
            score = _mix(key ^ _mix(replica.number + 1))
            if score > highest:
                chosen = replica
                highest = score
        return chosen

    def _key(self, request: Request) -> i64:
        if request.program is not None:
            return request.program.number
        if request.routing_key:
            return crc32(request.routing_key.encode(errors="replace"))
        run = request.text.at(max(min(self._prefix_tokens, request.input_tokens) - 1, 0))
        if run.label < 0:
            run.label = request.index
        return run.label + (1 << 30)  # apart from the programs' numbers


def _mix(value: i64) -> i64:
    value &= _BITS
    value = ((value ^ (value >> 16)) * 0x45D9F3B) & _BITS
    value = ((value ^ (value >> 15)) * 0x2C1B3C6D) & _BITS
    return value ^ (value >> 16)
