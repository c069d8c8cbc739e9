"""Adaptive routing on a dragonfly, as a fluid: each flow is dealt over its routes in pieces.

A flow offers its even share of its hosts' links. A piece stays on the home route until that is full, and then takes the
route that is least overloaded. Here a link's `queued` is the rate offered to it, or for a host's the number of flows.
"""

from typing import Any, Final

from dryserve.network.flow.records import PIECES
from dryserve.network.kernels.compiler import at, compiled
from dryserve.network.kernels.dragonfly import best_route, home_route, trace
from dryserve.network.kernels.records import MAX_HOPS

_FIRST_DICE: Final = 123_456_789


@compiled
def own_hop(state: Any, index: int, hop: int) -> Any:
    """Few flows need the full width, so each has only as many rows as its pieces can fill."""
    return at(state.hops, at(state.flows, index).hops_at + hop)


@compiled
def join_hosts(state: Any, index: int, source: int, target: int) -> None:
    flow = at(state.flows, index)
    flow.hops_at, flow.hops = state.hops.used, 2
    state.hops.used += 2
    own_hop(state, index, 0).value, own_hop(state, index, 1).value = source, state.hosts + target


@compiled
def weight_of(state: Any, index: int, hop: int) -> float:
    return float(own_hop(state, index, hop).weight) if hop > 1 else 1.0


@compiled
def leave_routes(state: Any) -> None:
    """Counts what the flows have sent so far, and takes them off all links but their hosts'."""
    for place in range(state.busy.used):
        at(state.links, at(state.busy, place).value).queued = 0.0
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        if flow.transfer:
            for hop in range(flow.hops):
                link = at(state.links, own_hop(state, index, hop).value)
                link.carried += (flow.size - flow.left) * weight_of(state, index, hop)
                link.queued += hop < 2
            flow.size, flow.hops = flow.left, 2


@compiled
def _deal(state: Any, index: int) -> None:
    flow = at(state.flows, index)
    route = best_route(state, flow.first, flow.last, flow.home, flow.piece) if state.sprays else flow.home
    trace(state, flow.first, flow.last, route)
    delay = state.near_delay
    for step in range(state.path.used):
        number, hop = at(state.path, step).value, 2
        while hop < flow.hops and own_hop(state, index, hop).value != number:
            hop += 1
        entry, link = own_hop(state, index, hop), at(state.links, number)
        if hop == flow.hops:
            entry.value, entry.weight = number, 0.0
            flow.hops += 1
        entry.weight += 1 / flow.pieces
        link.queued += flow.piece
        delay += link.delay
    flow.delay = max(flow.delay, delay)


@compiled
def _cut(state: Any, index: int, source: int, target: int) -> None:
    """Into pieces, with rows for them after those of its hosts' links."""
    flow = at(state.flows, index)
    flow.first, flow.last = at(state.leaf_of, source).value, at(state.leaf_of, target).value
    flow.pieces, flow.delay = 0, state.near_delay
    if flow.first != flow.last:
        up, down = at(state.links, source), at(state.links, state.hosts + target)
        flow.home = home_route(state, source, target)
        flow.pieces = 1 + int((PIECES - 1) / min(up.queued, down.queued)) if state.sprays else 1
        flow.piece = min(up.rate / up.queued, down.rate / down.queued) / flow.pieces
        state.hops.used += MAX_HOPS * flow.pieces


@compiled
def route_alone(state: Any, index: int) -> None:
    """For the flow that has just joined its hosts, while the others keep their routes."""
    source, down = own_hop(state, index, 0).value, own_hop(state, index, 1).value
    at(state.links, source).queued += 1
    at(state.links, down).queued += 1
    _cut(state, index, source, down - state.hosts)
    for _ in range(at(state.flows, index).pieces):
        _deal(state, index)


@compiled
def leave_route(state: Any, index: int) -> None:
    flow = at(state.flows, index)
    for hop in range(flow.hops):
        offered = flow.piece * flow.pieces * own_hop(state, index, hop).weight if hop > 1 else 1.0
        at(state.links, own_hop(state, index, hop).value).queued -= offered


@compiled
def take_routes(state: Any) -> None:
    state.dice = _FIRST_DICE + state.seed % _FIRST_DICE
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        flow.first, flow.last = own_hop(state, index, 0).value, own_hop(state, index, 1).value - state.hosts
    rounds = state.hops.used = 0
    for index in range(state.flows.used):
        flow = at(state.flows, index)
        source, target = flow.first, flow.last
        join_hosts(state, index, source, target)
        _cut(state, index, source, target)
        rounds = max(rounds, flow.pieces)
    for dealt in range(rounds):
        for index in range(state.flows.used):
            if dealt < at(state.flows, index).pieces:
                _deal(state, index)
