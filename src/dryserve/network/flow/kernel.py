"""The flow model's kernel, which chooses when and how rates are shared out.

Among few flows, everything is shared at each start and end. Among many flows of few transfers, that is done once a
batch of them has ended. In a crowd of transfers, each of whose ends matters, only the links that change are shared.
"""

from typing import Any, Final

from dryserve.network.flow import levels, records
from dryserve.network.flow.paths import hop_of, route, weight_of
from dryserve.network.flow.sharing import batch_end, share_all
from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.parts import (
    earliest,
    end_transfer,
    lacks,
    lacks_transfer,
    open_transfer,
    pop,
    push,
    refusal,
)
from dryserve.network.kernels.records import HORIZON, NO_ROOM

STATE, DRAGONFLY_STATE = records.STATE, records.DRAGONFLY_STATE
_BUDGET: Final = 2_000_000  # flows given a rate between chances to interrupt


@compiled
def _share(state: Any) -> None:
    first = share_all(state)
    state.alarms.used = state.changes = 0
    state.crowded = min(state.sending, state.transfers.used) > state.exact_flows
    if state.crowded:
        state.share_at = state.now + int(min(state.lifetime * levels.enter(state) + 1, float(HORIZON - state.now)))
    else:
        state.share_at = batch_end(state, first) if state.sending > state.exact_flows and first < HORIZON else first


@compiled
def _renew_if_due(state: Any) -> None:
    if state.changes > state.renewal * state.sending or state.sending <= state.exact_flows:
        state.crowded, state.share_at = 0, state.now


@compiled
def _least_time(state: Any, count: int) -> int:
    """What the busiest link needs for the last `count` flows."""
    least, first = 0.0, state.flows.used - count
    for index in range(first, state.flows.used):
        for hop in range(at(state.flows, index).hops):
            at(state.links, hop_of(state, index, hop).value).rising = 0.0
    for index in range(first, state.flows.used):
        flow = at(state.flows, index)
        for hop in range(flow.hops):
            link = at(state.links, hop_of(state, index, hop).value)
            link.rising += flow.size * weight_of(state, index, hop) / link.rate
            least = max(least, link.rising)
    return int(min(least, float(HORIZON)))


@compiled
def _lacks_room(state: Any, count: int) -> bool:
    rows = state.flows.used + count
    members = levels.members_needed(state, count) if state.crowded else rows * state.width
    short = lacks(state.flows, rows) | lacks(state.hops, rows * state.width) | lacks(state.members, members)
    short |= lacks(state.limits, rows) | lacks(state.alarms, state.alarms.used + rows)
    return short | lacks_transfer(state) | lacks(state.timers, state.transfers.used + 1)


def start(state: Any, sources: Any, targets: Any, sizes: Any, count: int, now: int) -> int:
    refused = refusal(state, sources, targets, sizes, count)
    if refused:
        return refused
    if _lacks_room(state, count):
        return NO_ROOM
    state.now = now
    state.changes += count
    if state.crowded:
        _renew_if_due(state)
    number = open_transfer(state, count)
    for one in range(count):
        index = state.flows.used + one
        flow = at(state.flows, index)
        flow.transfer, flow.since, flow.end, flow.rate = number, now, HORIZON, 0.0
        flow.size = flow.left = sizes[one]
        route(state, index, sources[one], targets[one])
        if state.crowded:
            levels.join(state, index)
    if not count:
        push(state.timers, now, number)
    state.flows.used += count
    transfer = at(state.transfers, number)
    transfer.start, transfer.end, transfer.least = now, now, _least_time(state, count)
    if not state.crowded:
        # Among many flows, it waits for its rate for a sliver of its least duration, so that starts gather as ends do.
        wait = int(state.patience / 2 * (transfer.least + state.near_delay)) if state.sending > state.exact_flows else 0
        state.share_at = min(state.share_at, now + wait)
    state.sending += count
    state.joined = 1
    return int(state.started)


def run(state: Any, limit: int) -> int:
    budget = _BUDGET
    while True:
        time: int = (
            state.now if state.offers.used else min(state.share_at, earliest(state.alarms), earliest(state.timers))
        )
        if time > limit or (state.ended.used and time > state.now) or budget < 0:
            return time
        if lacks(state.alarms, state.alarms.used + state.flows.used):
            return NO_ROOM
        state.now = time
        if time == state.share_at:
            budget -= state.flows.used
            _share(state)
        elif time == earliest(state.alarms):
            levels.ring(state)
            _renew_if_due(state)
        elif state.offers.used:
            budget -= 1 + levels.settle_link(state)
        else:
            end_transfer(state, pop(state.timers))
