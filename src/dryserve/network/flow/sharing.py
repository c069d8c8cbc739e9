"""Sharing out every link at once, and how long the rates may then stand."""

from math import sqrt
from typing import Any, Final

import numpy as np

from dryserve.network.flow.paths import delay_of, hop_of, leave_route, leave_routes, take_routes, weight_of
from dryserve.network.flow.records import BINS, NO_LOAD, NOT_FULL
from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.parts import earliest, pop, push
from dryserve.network.kernels.records import HORIZON

_TIE: Final = 1 << 20  # shares that differ by so few last places are equal
_COSTLY_FLOWS: Final = 150  # a link with fewer is cheap to share, and is kept closer to full


@compiled
def retire(state: Any, index: int) -> None:
    """The flow's last byte has left."""
    flow = at(state.flows, index)
    for hop in range(flow.hops):
        link, weight = at(state.links, hop_of(state, index, hop).value), weight_of(state, index, hop)
        link.load -= weight
        link.carried += weight * flow.size
    leave_route(state, index)
    transfer = at(state.transfers, flow.transfer)
    transfer.end = max(transfer.end, flow.end + delay_of(state, flow))
    transfer.flows -= 1
    if not transfer.flows:
        push(state.timers, transfer.end, flow.transfer)
    flow.transfer, flow.rate = 0, -1.0
    state.sending -= 1


@compiled
def _drain(state: Any) -> None:
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        if flow.transfer and flow.end <= state.now:
            retire(state, index)
        elif flow.transfer:
            flow.left -= flow.rate * float(state.now - flow.since)
            flow.since, flow.rate = state.now, 0.0
            at(state.transfers, flow.transfer).sent = 0


@compiled
def _compact(state: Any) -> None:
    kept = 0
    for index in range(state.flows.used):
        flow, new = at(state.flows, index), at(state.flows, kept)
        if flow.transfer and kept < index:
            new.transfer, new.hops, new.weight = flow.transfer, flow.hops, flow.weight
            new.size, new.left, new.rate, new.since = flow.size, flow.left, flow.rate, flow.since
            for hop in range(flow.hops):
                hop_of(state, kept, hop).value = hop_of(state, index, hop).value
        kept += flow.transfer != 0
    state.flows.used = kept


@compiled
def _list_members(state: Any) -> None:
    """Finds the busy links, and the flows of each."""
    for place in range(state.busy.used):
        link = at(state.links, at(state.busy, place).value)
        link.first, link.last, link.end, link.load = 0, 0, 0, 0.0
    state.busy.used = 0
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        for hop in range(flow.hops):
            link = at(state.links, hop_of(state, index, hop).value)
            if not link.last:
                at(state.busy, state.busy.used).value = hop_of(state, index, hop).value
                state.busy.used += 1
            link.last += 1
            link.load += weight_of(state, index, hop)
    state.members.used = 0
    for place in range(state.busy.used):
        link = at(state.links, at(state.busy, place).value)
        link.end = state.members.used + link.last
        link.first = link.last = state.members.used
        state.members.used = link.end
    for index in range(state.flows.used):
        for hop in range(at(state.flows, index).hops):
            link = at(state.links, hop_of(state, index, hop).value)
            at(state.members, link.last).value = index
            link.last += 1


@compiled
def in_order(rate: float) -> int:
    """Its bits, which sort as it does."""
    return int(np.float64(rate).view(np.int64))


@compiled
def _offer(link: Any) -> int:
    return in_order(link.spare / link.rising)


@compiled
def set_level(state: Any, link: Any, level: float, shared: float) -> None:
    """The flows that it holds back have `shared` together. The less that is, the more a drift changes their rates."""
    tolerance = state.tolerance * min(max((link.last - link.first) / _COSTLY_FLOWS, 0.3), 1.0)
    link.level, link.slack = level, tolerance * sqrt(max(shared, 0.0) * link.rate)


@compiled
def _settle(state: Any, bottleneck: Any) -> None:
    rate = max(bottleneck.spare / bottleneck.rising, 1e-300)
    set_level(state, bottleneck, rate, bottleneck.spare)
    for place in range(bottleneck.first, bottleneck.last):
        index = at(state.members, place).value
        flow = at(state.flows, index)
        if flow.rate == 0:
            flow.rate = rate
            for hop in range(flow.hops):
                link, weight = at(state.links, hop_of(state, index, hop).value), weight_of(state, index, hop)
                link.spare -= weight * rate
                link.rising -= weight


@compiled
def _fill(state: Any) -> None:
    """Water filling. A link's offer only rises, so an old one is renewed when it comes to the top."""
    state.offers.used = 0
    for place in range(state.busy.used):
        number = at(state.busy, place).value
        link = at(state.links, number)
        link.spare, link.rising = link.rate, link.load
        link.level, link.slack, link.unsettled = NOT_FULL, 0.0, 0
        if link.load > NO_LOAD:
            push(state.offers, _offer(link), number)
    while state.offers.used:
        number = pop(state.offers)
        link = at(state.links, number)
        if link.rising > NO_LOAD:
            if state.offers.used and _offer(link) - _TIE > earliest(state.offers):
                push(state.offers, _offer(link), number)
            else:
                _settle(state, link)


@compiled
def end_at_rate(state: Any, flow: Any) -> int:
    """Rounded up to a picosecond, but not for the rounding of floats."""
    return int(state.now + int(min(max(flow.left / flow.rate + 0.999, 0.0), float(HORIZON - state.now))))


@compiled
def _time_flows(state: Any) -> int:
    first = HORIZON
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        if flow.transfer:
            flow.end = end_at_rate(state, flow)
            first = min(first, flow.end)
            transfer = at(state.transfers, flow.transfer)
            transfer.sent = max(transfer.sent, flow.end)
    return first


@compiled
def batch_end(state: Any, first: int) -> int:
    """Until when the rates may stand, though what the flows that end from `first` on leave free lies idle."""
    latest = HORIZON
    for index in range(1, state.transfers.top + 1):
        transfer = at(state.transfers, index)
        if transfer.flows:
            # A small transfer is not among the flows that fill a batch, so only this limit protects it.
            patience = state.patience if transfer.flows > state.exact_flows else state.patience / 4
            wait = int(patience * max(transfer.least, first - transfer.start))
            latest = min(latest, first + wait, transfer.sent + state.near_delay)
    step = (latest - first) // BINS + 1
    for place in range(BINS):
        at(state.bins, place).value = 0
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        if flow.transfer and flow.end <= latest:
            at(state.bins, (flow.end - first) // step).value += 1
    ended = 0
    for place in range(BINS):
        ended += at(state.bins, place).value
        if ended > state.batch * state.sending:
            # At least one bin, or flows that end almost together would each cost a sharing.
            return int(min(first + max(place, 1) * step, latest))
    return latest


@compiled
def share_all(state: Any) -> int:
    """Returns when the first flow ends."""
    _drain(state)
    if state.joined or 4 * state.sending < 3 * state.flows.used:
        state.joined = 0
        leave_routes(state)
        _compact(state)
        take_routes(state)
        _list_members(state)
    _fill(state)
    return _time_flows(state)
