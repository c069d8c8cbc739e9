"""Frames in queues and on their way, and the kinds of event."""

from typing import Any

from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.parts import (
    give_back,
    take,
)
from dryserve.network.kernels.records import HORIZON

LEAVING, DATA, NACK, CNP, PAUSE, RESUME = range(6)  # frames
SENT, WAKE, PACED, TIMEOUT = range(4)  # timers


@compiled
def append(queue: Any, rows: Any, index: int) -> None:
    at(rows, index).next = 0
    if queue.head:
        at(rows, queue.tail).next = index
    else:
        queue.head = index
    queue.tail = index


@compiled
def launch(state: Any, number: int, index: int) -> None:
    lane = at(state.lanes, number)
    packet = at(state.frames, index)
    packet.next, packet.next_time = 0, HORIZON
    if lane.head:
        ahead = at(state.frames, lane.tail)
        ahead.next, ahead.next_time = index, state.now + lane.delay
    else:
        lane.head, lane.time = index, state.now + lane.delay
    lane.tail = index


@compiled
def signal(state: Any, lane: int, kind: int, subject: int, offset: int) -> None:
    """Control packets have priority and are small, so they take the cables' delay and no bandwidth."""
    index = take(state.frames)
    packet = at(state.frames, index)
    packet.kind, packet.offset = kind, offset
    packet.flow = packet.port = subject
    launch(state, lane, index)


@compiled
def let_go(state: Any, number: int) -> None:
    flow = at(state.flows, number)
    flow.holds -= 1
    if not flow.holds:
        give_back(state.flows, number)
