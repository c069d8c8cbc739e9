"""What senders and receivers do with their flows."""

from math import ceil
from typing import Any

from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.parts import (
    end_transfer,
    push,
    take,
)
from dryserve.network.packet.frames import (
    CNP,
    NACK,
    PACED,
    WAKE,
    append,
    let_go,
    signal,
)
from dryserve.network.packet.paths import address, own_route
from dryserve.network.packet.rates import book, cut_rate, find_pair
from dryserve.network.packet.records import DCQCN


@compiled
def open_flow(state: Any, transfer: int, source: int, target: int, size: float) -> None:
    number = take(state.flows)
    flow = at(state.flows, number)
    flow.transfer, flow.source, flow.target = transfer, source, target
    flow.first_leaf, flow.last_leaf = at(state.leaf_of, source).value, at(state.leaf_of, target).value
    flow.spine = -1 if flow.first_leaf == flow.last_leaf else own_route(state, source, target)
    flow.size = max(ceil(size), 1)  # an empty message still takes a packet
    flow.sent = flow.received = flow.progress_at = flow.booked = flow.refused = flow.done = 0
    flow.timed = flow.lost_head = flow.resend = 0
    flow.holds, flow.listed = 2, 1
    flow.pair = find_pair(state, source, target) if state.transport >= DCQCN else 0
    at(state.pairs, flow.pair).flows += 1
    at(state.links, state.hosts + target).incoming += 1
    port = at(state.links, source)
    if not port.head:
        push(state.timers, state.now, source * 4 + WAKE)
    append(port, state.flows, number)


@compiled
def _packet_of(state: Any, number: int) -> int:
    flow = at(state.flows, number)
    index: int = flow.lost_head if flow.resend else take(state.frames)
    packet = at(state.frames, index)
    if flow.resend:
        flow.lost_head = packet.next
        flow.resend -= 1
    else:
        packet.offset, packet.payload = flow.sent, min(state.mtu, flow.size - flow.sent)
        flow.sent += packet.payload
        flow.holds += 1
    packet.flow, packet.marked, packet.up, packet.last = number, 0, 0, state.hosts + flow.target
    address(state, flow, packet)
    state.packets += 1
    state.sent_bytes += packet.payload
    return index


@compiled
def next_from_host(state: Any, port: Any) -> int:
    """A host's flows take turns, a packet each."""
    while port.head:
        number: int = port.head
        flow = at(state.flows, number)
        port.head = flow.next
        if flow.done or (flow.sent == flow.size and not flow.resend):
            flow.listed = 0
            let_go(state, number)
            continue
        if flow.pair and not flow.booked:
            payload = at(state.frames, flow.lost_head).payload if flow.resend else min(state.mtu, flow.size - flow.sent)
            turn = book(state, at(state.pairs, flow.pair), payload + state.header)
            if turn > state.now:
                flow.booked = 1
                push(state.timers, turn, number * 4 + PACED)
                continue
        flow.booked = 0
        append(port, state.flows, number)
        return _packet_of(state, number)
    return 0


@compiled
def _reply(state: Any, number: int, kind: int) -> None:
    flow = at(state.flows, number)
    flow.holds += 1
    signal(state, state.near_lane if flow.spine < 0 else state.far_lane, kind, number, flow.received)


@compiled
def receive(state: Any, packet: Any) -> None:
    flow = at(state.flows, packet.flow)
    pair = at(state.pairs, flow.pair)
    if packet.marked and pair.noticed_at + state.notice_gap <= state.now:
        pair.noticed_at = state.now
        _reply(state, packet.flow, CNP)
    if not state.sprays and packet.offset != flow.received:
        state.discarded_bytes += packet.payload
        if packet.offset > flow.received and not flow.refused:
            flow.refused = 1
            _reply(state, packet.flow, NACK)
        return
    flow.received += packet.payload
    flow.refused, flow.progress_at = 0, state.now
    state.delivered_bytes += packet.payload
    if flow.received == flow.size:
        flow.done = 1
        flow.holds -= 1
        pair.flows -= 1
        at(state.links, packet.last).incoming -= 1
        transfer = at(state.transfers, flow.transfer)
        transfer.flows -= 1
        if not transfer.flows:
            end_transfer(state, flow.transfer)


@compiled
def recover(state: Any, number: int, offset: int) -> int:
    """Go back to `offset`, or where packets are taken in any order, send just the lost ones again."""
    flow = at(state.flows, number)
    if state.sprays:
        flow.resend, lost = 0, flow.lost_head
        while lost:
            flow.resend, lost = flow.resend + 1, at(state.frames, lost).next
    else:
        flow.sent = offset
    if state.transport == DCQCN:
        cut_rate(state, at(state.pairs, flow.pair))
    if not flow.listed:
        flow.listed = 1
        flow.holds += 1
        append(at(state.links, flow.source), state.flows, number)
    return int(flow.source)
