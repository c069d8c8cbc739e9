"""The packet model's event loop."""

from typing import Any, Final

from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.parts import (
    earliest,
    end_transfer,
    give_back,
    lacks,
    lacks_transfer,
    open_transfer,
    pop,
    push,
    refusal,
)
from dryserve.network.kernels.records import HORIZON, NO_ROOM
from dryserve.network.packet import records
from dryserve.network.packet.frames import CNP, DATA, LEAVING, NACK, PACED, PAUSE, SENT, WAKE, append, launch, let_go
from dryserve.network.packet.hosts import next_from_host, open_flow, receive, recover
from dryserve.network.packet.paths import link_of, ready_queue
from dryserve.network.packet.rates import cut_rate
from dryserve.network.packet.records import DCQCN
from dryserve.network.packet.switches import forward, next_from_switch

STATE, DRAGONFLY_STATE = records.STATE, records.DRAGONFLY_STATE
_SPARE_FRAMES: Final = 8  # more than one event can take
_BUDGET: Final = 4_000_000  # events between chances to interrupt


@compiled
def _transmit(state: Any, link: int) -> None:
    port = at(state.links, link)
    number = ready_queue(state, link)
    queue = at(state.links, number)
    if not queue.head or port.sending or queue.paused:
        return
    index = port.sending = next_from_host(state, port) if port.switch < 0 else next_from_switch(state, port, queue)
    if not index:
        return
    packet = at(state.frames, index)
    packet.kind, packet.port = LEAVING, number
    if packet.payload == state.mtu and port.send_lane >= 0:
        launch(state, port.send_lane, index)
    else:
        duration = max(int((packet.payload + state.header) / port.rate + 0.999), 1)
        push(state.timers, state.now + duration, link * 4 + SENT)


@compiled
def _sent(state: Any, link: int) -> int:
    """The last byte of a packet has left. Like each handler below, this returns the link that may now send, or -1."""
    port = at(state.links, link)
    packet = at(state.frames, port.sending)
    packet.kind = DATA
    port.carried += packet.payload + state.header
    launch(state, port.lane, port.sending)
    port.sending = 0
    return link


@compiled
def _arrive(state: Any, index: int) -> int:
    packet = at(state.frames, index)
    link = -1
    if packet.kind == LEAVING:
        return _sent(state, link_of(state, packet.port))
    if packet.kind == DATA:
        if packet.port != packet.last:
            return forward(state, index)
        receive(state, packet)
    elif packet.kind == NACK:
        link = recover(state, packet.flow, packet.offset)
    elif packet.kind == CNP:
        cut_rate(state, at(state.pairs, at(state.flows, packet.flow).pair))
    else:
        link, port = link_of(state, packet.port), at(state.links, packet.port)
        if port.paused:
            state.paused_ps += state.now - port.paused_at
        port.paused, port.paused_at = packet.kind == PAUSE, state.now
    if packet.kind < PAUSE:
        let_go(state, packet.flow)
    give_back(state.frames, index)
    return link


@compiled
def _expire(state: Any, code: int) -> int:
    subject, link = code >> 2, -1
    if code & 3 == SENT:
        return _sent(state, subject)
    if code & 3 == WAKE:
        return subject
    flow = at(state.flows, subject)
    if code & 3 == PACED:
        append(at(state.links, flow.source), state.flows, subject)
        return int(flow.source)
    if not flow.done:
        # Acknowledged progress restarts the timer of go-back-N, whereas a sprayed packet times out by itself.
        if not state.sprays and flow.progress_at + state.retransmit > state.now:
            push(state.timers, flow.progress_at + state.retransmit, code)
            return -1
        state.timeouts += 1
        link = recover(state, subject, flow.received)
    flow.timed = 0
    let_go(state, subject)
    return link


def start(state: Any, sources: Any, targets: Any, sizes: Any, count: int, now: int) -> int:
    refused = refusal(state, sources, targets, sizes, count)
    if refused:
        return refused
    flows, pairs = state.flows.used + count, state.pairs.used + (count if state.transport >= DCQCN else 0)
    # A port has at most one timer, and a flow three.
    short = lacks(state.flows, flows) | lacks(state.timers, state.links.room + 3 * flows)
    if short | lacks(state.pairs, pairs) | lacks_transfer(state):
        return NO_ROOM
    state.now = now
    transfer = open_transfer(state, count)
    for one in range(count):
        open_flow(state, transfer, sources[one], targets[one], sizes[one])
    if not count:
        end_transfer(state, transfer)
    return int(state.started)


def run(state: Any, limit: int) -> int:
    """Handles events until a transfer ends or `limit` is passed."""
    budget, time, first = _BUDGET, HORIZON, -1
    while True:
        if first < 0 or at(state.lanes, first).time > time:  # events come in runs
            time, first = earliest(state.timers), -1
            for each in range(state.lanes.room):
                if at(state.lanes, each).time < time:
                    time, first = at(state.lanes, each).time, each
        if time > limit or (state.ended.used and time > state.now) or not budget:
            return time
        if lacks(state.frames, state.frames.used + _SPARE_FRAMES):
            return NO_ROOM
        budget -= 1
        state.now = time
        if first < 0:
            link = _expire(state, pop(state.timers))
        else:
            lane = at(state.lanes, first)
            index = lane.head
            packet = at(state.frames, index)
            lane.head, lane.time = packet.next, packet.next_time
            link = _arrive(state, index)
        if link >= 0:
            _transmit(state, link)
