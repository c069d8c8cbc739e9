"""Sharing one link at a time, for a crowd of transfers, where sharing everything at each start and end costs too much.

A full link has a level, and a flow goes at the lowest level on its way. When what flows on a link has drifted from
its rate, the link finds the level that fills it again, which may unsettle the other links of its flows. Once none is
unsettled, the rates are max-min fair. Each flow has an alarm, which rings at its end or before.
"""

from typing import Any, Final

from dryserve.network.flow.paths import hop_of, route_alone, weight_of
from dryserve.network.flow.records import NO_LOAD, NOT_FULL
from dryserve.network.flow.sharing import end_at_rate, in_order, retire, set_level
from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.parts import pop, push
from dryserve.network.kernels.records import HORIZON

_LEAST_MEMBERS: Final = 4


@compiled
def enter(state: Any) -> float:
    """Once everything has been shared out. Returns the flows' mean duration at those rates."""
    total = 0.0
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        if flow.transfer:
            flow.alarm = flow.end
            push(state.alarms, flow.end, index)
            total += flow.end - at(state.transfers, flow.transfer).start
    return float(total / state.sending)


@compiled
def _shift(state: Any, index: int, change: float) -> None:
    """The flow's rate changes by this much."""
    for hop in range(at(state.flows, index).hops):
        number = hop_of(state, index, hop).value
        link = at(state.links, number)
        link.spare -= weight_of(state, index, hop) * change
        drift = -link.spare if link.level == NOT_FULL else abs(link.spare)
        if drift > link.slack and not link.unsettled:
            link.unsettled = 1
            push(state.offers, in_order(min(link.level, at(state.flows, index).rate)), number)


@compiled
def _set_rate(state: Any, index: int, rate: float) -> None:
    flow = at(state.flows, index)
    change = rate - flow.rate
    flow.left -= flow.rate * float(state.now - flow.since)
    flow.since, flow.rate = state.now, rate
    flow.end = end_at_rate(state, flow)
    if flow.end < flow.alarm:  # early, so that a rate that keeps rising seldom needs another
        flow.alarm = flow.end - (flow.end - state.now) // 4
        push(state.alarms, flow.alarm, index)
    _shift(state, index, change)


@compiled
def _enlist(state: Any, number: int, index: int) -> None:
    link = at(state.links, number)
    if not link.end:
        at(state.busy, state.busy.used).value = number
        state.busy.used += 1
        link.spare, link.level, link.slack, link.unsettled = link.rate, NOT_FULL, 0.0, 0
    if link.last == link.end:  # its list moves to where it has room to double
        first, count = state.members.used, link.last - link.first
        for place in range(count):
            at(state.members, first + place).value = at(state.members, link.first + place).value
        link.first, link.last = first, first + count
        link.end = state.members.used = first + max(2 * count, _LEAST_MEMBERS)
    at(state.members, link.last).value = index
    link.last += 1


@compiled
def members_needed(state: Any, count: int) -> int:
    """The most rows that so many more flows can need, with every list moving."""
    return int(state.members.used + 4 * (state.flows.used + count) * state.width)


@compiled
def join(state: Any, index: int) -> None:
    flow = at(state.flows, index)
    route_alone(state, index)
    rate = at(state.links, hop_of(state, index, 0).value).rate
    for hop in range(flow.hops):
        _enlist(state, hop_of(state, index, hop).value, index)
        link = at(state.links, hop_of(state, index, hop).value)
        link.load += weight_of(state, index, hop)
        rate = min(rate, link.level)
    flow.alarm = HORIZON
    _set_rate(state, index, rate)


@compiled
def ring(state: Any) -> None:
    """The first alarm, unless its flow has set another since."""
    index = pop(state.alarms)
    flow = at(state.flows, index)
    if not flow.transfer or flow.alarm != state.now:
        return
    if flow.end > state.now:
        flow.alarm = flow.end
        push(state.alarms, flow.end, index)
    else:
        _shift(state, index, -flow.rate)
        retire(state, index)
        state.changes += 1


@compiled
def _list_limits(state: Any, number: int) -> int:
    """What their other links allow each of the link's flows. Those that have left are taken off its list."""
    link, count = at(state.links, number), 0
    for place in range(link.first, link.last):
        index = at(state.members, place).value
        flow = at(state.flows, index)
        if flow.transfer:
            at(state.members, link.first + count).value = index
            most, weight = NOT_FULL, 1.0
            for hop in range(flow.hops):
                other = hop_of(state, index, hop).value
                if other == number:
                    weight = weight_of(state, index, hop)
                else:
                    most = min(most, at(state.links, other).level)
            limit = at(state.limits, count)
            limit.rate, limit.weight = most, weight
            count += 1
    link.last = link.first + count
    return count


@compiled
def _find_level(state: Any, link: Any, count: int) -> None:
    """Flows that are held lower elsewhere leave more to the rest, which may then be held elsewhere too."""
    level = link.rate / max(link.load, NO_LOAD)
    while True:
        spare, rising = link.rate, 0.0
        for place in range(count):
            limit = at(state.limits, place)
            held = limit.rate < level
            spare -= limit.weight * limit.rate if held else 0.0
            rising += 0.0 if held else limit.weight
        if not rising:
            link.level, link.slack = NOT_FULL, 0.0
            return
        if spare / rising <= level:
            set_level(state, link, level, spare)
            return
        level = spare / rising


@compiled
def settle_link(state: Any) -> int:
    """The unsettled link with the lowest level, which the higher ones depend on. Returns how many flows it has."""
    number = pop(state.offers)
    link = at(state.links, number)
    count = _list_limits(state, number)
    _find_level(state, link, count)
    for place in range(count):
        index = at(state.members, link.first + place).value
        rate = min(link.level, at(state.limits, place).rate)
        if rate != at(state.flows, index).rate:
            _set_rate(state, index, rate)
    link.unsettled = 0
    return count
