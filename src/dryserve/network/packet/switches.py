"""What a switch does with a packet: queue, mark, pause or drop."""

from typing import Any

from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.parts import (
    give_back,
    push,
)
from dryserve.network.packet.frames import PAUSE, RESUME, TIMEOUT, append, let_go, signal
from dryserve.network.packet.paths import link_of, next_queue
from dryserve.network.packet.records import DCQCN


@compiled
def next_from_switch(state: Any, port: Any, queue: Any) -> int:
    index: int = queue.head
    packet = at(state.frames, index)
    size = packet.payload + state.header
    queue.head = packet.next
    port.queued -= size
    at(state.buffers, port.switch).held -= size
    if state.transport == DCQCN and port.queued > state.ecn_min and not packet.marked:
        state.dice = state.dice * 48271 % 2147483647
        ramp = state.ecn_probability * (port.queued - state.ecn_min)
        if port.queued > state.ecn_max or state.dice / 2147483647 * (state.ecn_max - state.ecn_min) < ramp:
            packet.marked = 1
            state.marks += 1
    inlet = at(state.links, packet.port)
    inlet.held -= size
    if inlet.pausing and inlet.held <= state.resume_at:
        inlet.pausing = 0
        signal(state, inlet.pause_lane, RESUME, packet.port, 0)
    return index


@compiled
def _drop(state: Any, index: int) -> None:
    """The sender's timer is set only now: without a loss it would never run out."""
    packet = at(state.frames, index)
    flow = at(state.flows, packet.flow)
    state.drops += 1
    state.dropped_bytes += packet.payload
    if not flow.timed:
        flow.timed = 1
        flow.holds += 1
        push(state.timers, state.now + state.retransmit, packet.flow * 4 + TIMEOUT)
    if not state.sprays:
        let_go(state, packet.flow)
        give_back(state.frames, index)
        return
    packet.next = 0
    if flow.lost_head:
        at(state.frames, flow.lost_tail).next = index
    else:
        flow.lost_head = index
    flow.lost_tail = index


@compiled
def forward(state: Any, index: int) -> int:
    packet = at(state.frames, index)
    inlet = at(state.links, packet.port)
    buffer, size = at(state.buffers, inlet.far_switch), packet.payload + state.header
    if buffer.held + size > state.buffer:
        _drop(state, index)
        return -1
    queue = next_queue(state, packet)
    link = link_of(state, queue)
    port = at(state.links, link)
    append(at(state.links, queue), state.frames, index)
    port.queued += size
    inlet.held += size
    buffer.held += size
    state.max_queue_bytes = max(state.max_queue_bytes, port.queued)
    state.max_buffer_bytes = max(state.max_buffer_bytes, buffer.held)
    if inlet.held > state.pause_at and not inlet.pausing:
        inlet.pausing = 1
        state.pauses += 1
        signal(state, inlet.pause_lane, PAUSE, packet.port, 0)
    return link
