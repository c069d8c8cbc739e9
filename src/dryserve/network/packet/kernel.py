"""The packet model's event loop. It is one file because Numba's cache notices changes to no other."""

from collections.abc import Callable
from typing import Any, Final, TypeVar, cast

from numba import njit

from dryserve.network.packet.records import State

NEVER: Final = 1 << 62
MIN_SPARE: Final = 8  # more packets than one event can take
IDEAL, PFC, DCQCN, EXPLICIT_RATE = range(4)
# Lanes: data by the kind of link, then replies to a sender, then pause frames.
FROM_HOST, TO_HOST, BETWEEN_SWITCHES, NEAR_REPLY, FAR_REPLY, HOST_PAUSE, SWITCH_PAUSE, LANES = range(8)
_DATA, _NACK, _CNP, _PAUSE, _RESUME = range(5)
_SENT, _PACED, _TIMEOUT = range(3)

_GAIN: Final = 1 / 256
_ALPHA_PERIOD: Final = 55_000_000
_STAGE_BYTES: Final = 10_000_000
_FAST_STAGES: Final = 5
_MIN_RATE: Final = 0.1 / 8000
_GRANTED: Final = 0.9  # the share of its link that a receiver hands out

_Function = TypeVar("_Function", bound=Callable[..., Any])


# Nothing here allocates, and counting references to the arrays would take most of the time.
def _entry(function: _Function) -> _Function:
    return cast(_Function, njit(cache=True, _nrt=False, error_model="numpy")(function))


def _inner(function: _Function) -> _Function:
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(_Function, njit(**options)(function))


@_inner
def _set_timer(fabric: Any, timers: Any, time: int, code: int) -> None:
    at = fabric.timers
    fabric.timers += 1
    while at and timers[(at - 1) >> 1].time > time:
        timers[at] = timers[(at - 1) >> 1]
        at = (at - 1) >> 1
    timers[at].time = time
    timers[at].code = code


@_inner
def _pop_timer(fabric: Any, timers: Any) -> int:
    code: int = timers[0].code
    fabric.timers -= 1
    last, at = fabric.timers, 0
    while 2 * at + 1 < last:
        child = 2 * at + 1
        child += timers[child + 1].time < timers[child].time
        if timers[child].time >= timers[last].time:
            break
        timers[at] = timers[child]
        at = child
    timers[at] = timers[last]
    return code


@_inner
def _append(queue: Any, rows: Any, index: int) -> None:
    rows[index].next = 0
    if queue.head:
        rows[queue.tail].next = index
    else:
        queue.head = index
    queue.tail = index


@_inner
def _take(fabric: Any, packets: Any) -> int:
    index: int = fabric.free
    fabric.free = packets[index].next
    fabric.spare -= 1
    return index


@_inner
def _release(fabric: Any, packets: Any, index: int) -> None:
    packets[index].next = fabric.free
    fabric.free = index
    fabric.spare += 1


@_inner
def _launch(fabric: Any, lane: Any, packets: Any, index: int) -> None:
    packets[index].time = fabric.now + lane.delay
    if not lane.head:
        lane.time = packets[index].time
    _append(lane, packets, index)


@_inner
def _signal(fabric: Any, lane: Any, packets: Any, kind: int, subject: int, offset: int) -> None:
    """Control packets have priority and are small, so they take the cables' delay and no bandwidth."""
    index = _take(fabric, packets)
    packet = packets[index]
    packet.kind, packet.offset = kind, offset
    packet.flow = packet.port = subject
    _launch(fabric, lane, packets, index)


@_inner
def _increase(fabric: Any, pair: Any, line: float) -> None:
    if max(pair.timer_stage, pair.byte_stage) > _FAST_STAGES:
        hyper = max(min(pair.timer_stage, pair.byte_stage) - _FAST_STAGES, 0)
        pair.target_rate = min(pair.target_rate + fabric.increase_step * (1 + hyper), line)
    pair.rate = (pair.rate + pair.target_rate) / 2


@_inner
def _catch_up(fabric: Any, pair: Any, line: float) -> None:
    """DCQCN's timers, run when their result is needed, so that an idle pair costs nothing."""
    while pair.rate < line * 0.999999 and pair.increased_at + fabric.increase_period <= fabric.now:
        pair.increased_at += fabric.increase_period
        pair.timer_stage += 1
        _increase(fabric, pair, line)
    if pair.bytes >= _STAGE_BYTES:
        pair.bytes = 0
        pair.byte_stage += 1
        _increase(fabric, pair, line)


@_inner
def _cut_rate(fabric: Any, pair: Any, line: float) -> None:
    _catch_up(fabric, pair, line)
    if pair.alpha_at >= 0:
        pair.alpha *= (1 - _GAIN) ** float((fabric.now - pair.alpha_at) // _ALPHA_PERIOD)
    pair.target_rate = pair.rate
    pair.rate = max(pair.rate * (1 - pair.alpha / 2), min(_MIN_RATE, line))
    pair.alpha = (1 - _GAIN) * pair.alpha + _GAIN
    pair.alpha_at = pair.increased_at = fabric.now
    pair.timer_stage = pair.byte_stage = pair.bytes = 0


@_inner
def _book(fabric: Any, ports: Any, pair: Any, size: int) -> int:
    """Reserves the pair's next turn to send, and returns its time."""
    if fabric.transport == DCQCN:
        pair.bytes += size
        _catch_up(fabric, pair, ports[pair.source].rate)
    else:
        receiver = ports[fabric.hosts + pair.target]
        pair.rate = _GRANTED * min(receiver.rate * pair.flows / receiver.incoming, ports[pair.source].rate)
    turn: int = max(fabric.now, pair.next_send)
    pair.next_send = turn + int(size / pair.rate)
    return turn


@_inner
def _packet_of(fabric: Any, ports: Any, packets: Any, flow: Any, pair: Any, number: int) -> int:
    index: int = flow.lost_head
    if flow.resend:
        flow.lost_head = packets[index].next
        flow.resend -= 1
    else:
        index = _take(fabric, packets)
        packets[index].offset = flow.sent
        packets[index].payload = min(fabric.mtu, flow.size - flow.sent)
        flow.sent += packets[index].payload
    if fabric.sprays and flow.spine >= 0:
        first = 2 * fabric.hosts + pair.first_leaf * fabric.spines
        last = 2 * fabric.hosts + pair.last_leaf * fabric.spines
        while True:
            flow.spine = flow.spine + 1 if flow.spine + 1 < fabric.spines else 0
            if ports[first + flow.spine].rate > 0 and ports[last + flow.spine].rate > 0:
                break
    packet = packets[index]
    packet.kind, packet.flow, packet.spine, packet.marked = _DATA, number, flow.spine, 0
    fabric.packets += 1
    fabric.sent_bytes += packet.payload
    return index


@_inner
def _next_from_host(state: State, port: Any) -> int:
    """A host's flows take turns, a packet each."""
    fabric = state.fabric[0]
    while port.head:
        number = port.head
        flow = state.flows[number]
        pair = state.pairs[flow.pair]
        port.head = flow.next
        if flow.done or (flow.sent == flow.size and not flow.resend):
            flow.listed = 0
            continue
        if fabric.transport >= DCQCN and not flow.booked:
            payload = state.packets[flow.lost_head].payload if flow.resend else min(fabric.mtu, flow.size - flow.sent)
            turn = _book(fabric, state.ports, pair, payload + fabric.header)
            if turn > fabric.now:
                flow.booked = 1
                _set_timer(fabric, state.timers, turn, number * 4 + _PACED)
                continue
        flow.booked = 0
        _append(port, state.flows, number)
        return _packet_of(fabric, state.ports, state.packets, flow, pair, number)
    return 0


@_inner
def _next_from_switch(state: State, port: Any) -> int:
    fabric = state.fabric[0]
    index: int = port.head
    packet = state.packets[index]
    size = packet.payload + fabric.header
    port.head = packet.next
    port.queued -= size
    state.buffers[port.switch] -= size
    if fabric.transport == DCQCN and port.queued > fabric.ecn_min and not packet.marked:
        fabric.dice = fabric.dice * 48271 % 2147483647
        ramp = fabric.ecn_probability * (port.queued - fabric.ecn_min)
        if port.queued > fabric.ecn_max or fabric.dice / 2147483647 * (fabric.ecn_max - fabric.ecn_min) < ramp:
            packet.marked = 1
            fabric.marks += 1
    inlet = state.ports[packet.port]
    inlet.held -= size
    if inlet.pausing and inlet.held <= fabric.resume_at:
        inlet.pausing = 0
        lane = state.lanes[HOST_PAUSE if inlet.switch < 0 else SWITCH_PAUSE]
        _signal(fabric, lane, state.packets, _RESUME, packet.port, 0)
    return index


@_inner
def _transmit(state: State, link: int) -> None:
    fabric, port = state.fabric[0], state.ports[link]
    if port.head and not port.sending and not port.paused:
        port.sending = _next_from_host(state, port) if port.switch < 0 else _next_from_switch(state, port)
        if port.sending:
            packet = state.packets[port.sending]
            packet.port = link
            duration = max(int((packet.payload + fabric.header) / port.rate + 0.999), 1)
            _set_timer(fabric, state.timers, fabric.now + duration, link * 4 + _SENT)


@_inner
def _drop(state: State, index: int) -> None:
    """The sender's timer is set only now: without a loss it would never run out."""
    fabric, packet = state.fabric[0], state.packets[index]
    flow = state.flows[packet.flow]
    fabric.drops += 1
    fabric.dropped_bytes += packet.payload
    if not flow.timed:
        flow.timed = 1
        _set_timer(fabric, state.timers, fabric.now + fabric.retransmit, packet.flow * 4 + _TIMEOUT)
    if not fabric.sprays:
        _release(fabric, state.packets, index)
        return
    packet.next = 0
    if flow.lost_head:
        state.packets[flow.lost_tail].next = index
    else:
        flow.lost_head = index
    flow.lost_tail = index


@_inner
def _forward(state: State, index: int) -> int:
    """A packet reaches a switch. Like each handler below, this returns the link that may now send, or -1."""
    fabric, packet = state.fabric[0], state.packets[index]
    inlet, pair = state.ports[packet.port], state.pairs[state.flows[packet.flow].pair]
    switch, size = inlet.far_switch, packet.payload + fabric.header
    if state.buffers[switch] + size > fabric.buffer:
        _drop(state, index)
        return -1
    link: int = fabric.hosts + pair.target
    if switch != pair.last_leaf:
        row = pair.first_leaf * fabric.spines if inlet.switch < 0 else fabric.uplinks + pair.last_leaf * fabric.spines
        link = 2 * fabric.hosts + row + packet.spine
    port = state.ports[link]
    _append(port, state.packets, index)
    port.queued += size
    inlet.held += size
    state.buffers[switch] += size
    fabric.max_queue_bytes = max(fabric.max_queue_bytes, port.queued)
    fabric.max_buffer_bytes = max(fabric.max_buffer_bytes, state.buffers[switch])
    if inlet.held > fabric.pause_at and not inlet.pausing:
        inlet.pausing = 1
        fabric.pauses += 1
        lane = state.lanes[HOST_PAUSE if inlet.switch < 0 else SWITCH_PAUSE]
        _signal(fabric, lane, state.packets, _PAUSE, packet.port, 0)
    return link


@_inner
def _receive(state: State, packet: Any) -> None:
    fabric, flow = state.fabric[0], state.flows[packet.flow]
    pair = state.pairs[flow.pair]
    back = state.lanes[NEAR_REPLY if pair.spine < 0 else FAR_REPLY]
    if packet.marked and pair.noticed_at + fabric.notice_gap <= fabric.now:
        pair.noticed_at = fabric.now
        _signal(fabric, back, state.packets, _CNP, packet.flow, 0)
    if not fabric.sprays and packet.offset != flow.received:
        fabric.discarded_bytes += packet.payload
        if packet.offset > flow.received and not flow.refused:
            flow.refused = 1
            _signal(fabric, back, state.packets, _NACK, packet.flow, flow.received)
        return
    flow.received += packet.payload
    flow.refused, flow.progress_at = 0, fabric.now
    fabric.delivered_bytes += packet.payload
    if flow.received == flow.size:
        flow.done = 1
        pair.flows -= 1
        state.ports[fabric.hosts + pair.target].incoming -= 1
        state.ended[fabric.ended] = packet.flow
        fabric.ended += 1


@_inner
def _recover(state: State, number: int, offset: int) -> int:
    """Go back to `offset`, or where packets are taken in any order, send just the lost ones again."""
    fabric, flow = state.fabric[0], state.flows[number]
    pair = state.pairs[flow.pair]
    link: int = pair.source
    if fabric.sprays:
        flow.resend, lost = 0, flow.lost_head
        while lost:
            flow.resend, lost = flow.resend + 1, state.packets[lost].next
    else:
        flow.sent = offset
    if fabric.transport == DCQCN:
        _cut_rate(fabric, pair, state.ports[link].rate)
    if not flow.listed:
        flow.listed = 1
        _append(state.ports[link], state.flows, number)
    return link


@_inner
def _arrive(state: State, index: int) -> int:
    fabric, packet = state.fabric[0], state.packets[index]
    link = -1
    if packet.kind == _DATA:
        if state.ports[packet.port].far_switch >= 0:
            return _forward(state, index)
        _receive(state, packet)
    elif packet.kind == _NACK:
        link = _recover(state, packet.flow, packet.offset)
    elif packet.kind == _CNP:
        pair = state.pairs[state.flows[packet.flow].pair]
        _cut_rate(fabric, pair, state.ports[pair.source].rate)
    else:
        link = packet.port
        port = state.ports[link]
        if port.paused:
            fabric.paused_ps += fabric.now - port.paused_at
        port.paused, port.paused_at = packet.kind == _PAUSE, fabric.now
    _release(fabric, state.packets, index)
    return link


@_inner
def _expire(state: State, code: int) -> int:
    fabric, subject = state.fabric[0], code >> 2
    if code & 3 == _SENT:
        port = state.ports[subject]
        _launch(fabric, state.lanes[port.lane], state.packets, port.sending)
        port.sending = 0
        return subject
    flow = state.flows[subject]
    if code & 3 == _PACED:
        link: int = state.pairs[flow.pair].source
        _append(state.ports[link], state.flows, subject)
        return link
    if flow.done:
        return -1
    # Acknowledged progress restarts the timer of go-back-N, whereas a sprayed packet times out by itself.
    if not fabric.sprays and flow.progress_at + fabric.retransmit > fabric.now:
        _set_timer(fabric, state.timers, flow.progress_at + fabric.retransmit, code)
        return -1
    flow.timed = 0
    fabric.timeouts += 1
    return _recover(state, subject, flow.received)


@_entry
def run(state: State, joining: int, flows: int, limit: int, budget: int) -> int:
    """Starts the flows from `joining` up to `flows`, and handles events until one ends or `limit` is passed.

    Also stops after `budget` events, or for want of spare packets. Returns the time of the next event.
    """
    fabric = state.fabric[0]
    for number in range(joining, flows):
        state.flows[number].listed = 1
        _set_timer(fabric, state.timers, fabric.now, number * 4 + _PACED)
    while True:
        time, first = NEVER, 0
        for each in range(LANES):
            if state.lanes[each].time < time:
                time, first = state.lanes[each].time, each
        if fabric.timers and state.timers[0].time < time:
            time, first = state.timers[0].time, LANES
        if time > limit or (fabric.ended and time > fabric.now) or not budget or fabric.spare < MIN_SPARE:
            return time
        budget -= 1
        fabric.now = time
        if first == LANES:
            link = _expire(state, _pop_timer(fabric, state.timers))
        else:
            lane = state.lanes[first]
            index = lane.head
            lane.head = state.packets[index].next
            lane.time = state.packets[lane.head].time if lane.head else NEVER
            link = _arrive(state, index)
        if link >= 0:
            _transmit(state, link)
