"""The links that a flow crosses, and how much of it each carries, on either topology."""

from typing import Any

from dryserve.network.flow import splitting
from dryserve.network.kernels.compiler import at, by_topology, compiled
from dryserve.network.kernels.parts import hashed_spine, joins, live_spines, uplink


@compiled
def _row_hop(state: Any, index: int, hop: int) -> Any:
    return at(state.hops, index * state.width + hop)


@compiled
def _cross_spines(state: Any, index: int, source: int, target: int) -> None:
    flow = at(state.flows, index)
    first, last = at(state.leaf_of, source).value, at(state.leaf_of, target).value
    _row_hop(state, index, 0).value, _row_hop(state, index, 1).value = source, state.hosts + target
    flow.hops, flow.weight = 2, 1.0
    if first == last:
        return
    if state.sprays:
        flow.weight = 1 / live_spines(state, first, last)
    for choice in range(state.sprayed.room if state.sprays else 1):
        spine = at(state.sprayed, choice).value if state.sprays else hashed_spine(state, source, target)
        if joins(state, first, last, spine):
            _row_hop(state, index, flow.hops).value = uplink(state, first, spine)
            _row_hop(state, index, flow.hops + 1).value = uplink(state, last, spine) + state.uplinks
            flow.hops += 2


@compiled
def _even_weight(state: Any, index: int, hop: int) -> float:
    return float(at(state.flows, index).weight) if hop > 1 else 1.0


@compiled
def _clos_delay(state: Any, flow: Any) -> int:
    return int(state.far_delay if flow.hops > 2 else state.near_delay)


@compiled
def _own_delay(state: Any, flow: Any) -> int:
    return int(flow.delay)


@compiled
def _keep_routes(state: Any) -> None:
    pass


@compiled
def _keep_route(state: Any, index: int) -> None:
    pass


hop_of = by_topology(_row_hop, splitting.own_hop)
route = by_topology(_cross_spines, splitting.join_hosts)
weight_of = by_topology(_even_weight, splitting.weight_of)
delay_of = by_topology(_clos_delay, _own_delay)
route_alone = by_topology(_keep_route, splitting.route_alone)
leave_route = by_topology(_keep_route, splitting.leave_route)
leave_routes = by_topology(_keep_routes, splitting.leave_routes)
take_routes = by_topology(_keep_routes, splitting.take_routes)
