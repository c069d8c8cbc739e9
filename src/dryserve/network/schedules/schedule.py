"""Operations that wait for one another, as a GOAL file or a connection matrix gives them."""

from typing import Literal

from msgspec import Struct

ANY = -1  # as the source or tag of a receive


class Operation(Struct):
    """A `gate` ends as it starts. A `multishot` starts one more of `after_end` each time that it is reached."""

    kind: Literal["calc", "send", "recv", "gate", "multishot"]
    line: int
    rank: int = 0
    peer: int = 0
    amount: int = 0  # bytes, or the picoseconds of a calc
    tag: int = 0
    cpu: int = 0
    earliest: int = 0
    waits: int = 0
    after_start: list[int] = []
    after_end: list[int] = []


class Schedule(Struct):
    path: str
    hosts: int
    operations: list[Operation]
