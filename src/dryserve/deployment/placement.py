"""Where each rank runs: its node, and its NIC, which is a host of the fabric."""

from math import ceil

from dryserve.catalog.hardware import Node
from dryserve.deployment.deploy import Deployment
from dryserve.deployment.node import machine
from dryserve.deployment.placement_file import Seat, read_placement
from dryserve.deployment.replica import Layout
from dryserve.errors import InputError
from dryserve.network.keys.fabric import MAX_HOSTS, Fabric
from dryserve.scenario.schema import Scenario

_MAX_RANKS = 1 << 20

Seats = dict[bool, list[list[Seat]]]  # by whether the pool prefills, then by replica and the engine's global rank


class Placement:
    def __init__(self, seats: Seats, layouts: dict[bool, Layout], nics: int, fabric: Fabric) -> None:
        self._seats = seats
        self._layouts = layouts
        self._nics = nics
        taken = [seat for pool in seats.values() for replica in pool for seat in replica]
        self.hosts = _hosts(fabric, max(map(self._host, taken)) + 1, (max(seat.node for seat in taken) + 1) * nics)
        self.decode_nodes = {seat.node for replica in seats[False] for seat in replica}
        self.leaf_of = None if taken[0].leaf is None else self._leaves(taken, fabric.hosts_per_leaf or 8)

    def nics(self, prefills: bool, replica: int) -> list[list[int]]:
        """For each pipeline stage, the host of each rank, in the order dp * TP + tp."""
        return [[self._host(seat) for seat in stage] for stage in self._stages(prefills, replica)]

    def nodes(self, prefills: bool, replica: int) -> list[list[int]]:
        return [[seat.node for seat in stage] for stage in self._stages(prefills, replica)]

    def gpus(self, prefills: bool, replica: int) -> list[list[int]]:
        """Each rank's GPU, as its node numbers them."""
        return [[seat.gpu for seat in stage] for stage in self._stages(prefills, replica)]

    def _stages(self, prefills: bool, replica: int) -> list[list[Seat]]:
        """Both engines number ranks by data-parallel group, then by stage, then within the tensor-parallel group."""
        layout, seats = self._layouts[prefills], self._seats[prefills][replica]
        groups = [seats[first : first + layout.tp] for first in range(0, layout.gpus, layout.tp)]
        return [[seat for group in groups[stage :: layout.pp] for seat in group] for stage in range(layout.pp)]

    def _host(self, seat: Seat) -> int:
        return seat.node * self._nics + seat.nic

    def _leaves(self, taken: list[Seat], per_leaf: int) -> list[int]:
        """A NIC that no rank uses is on the leaf of its node's first rank. Other nodes fill leaves of their own."""
        of_host = {self._host(seat): seat.leaf or 0 for seat in taken}
        of_node = {seat.node: seat.leaf or 0 for seat in reversed(taken)}
        others = [host for host in range(self.hosts) if host // self._nics not in of_node]
        first = max(of_host.values()) + 1
        of_host |= {host: first + at // per_leaf for at, host in enumerate(others)}
        return [of_host[host] if host in of_host else of_node[host // self._nics] for host in range(self.hosts)]


def place(scenario: Scenario, decode: Deployment, prefill: Deployment | None, replicas: int) -> Placement:
    """`replicas` counts every decode replica that will ever exist."""
    pools = {False: (decode, replicas)}
    if prefill is not None and scenario.prefill is not None:
        pools = {True: (prefill, scenario.prefill.replicas), **pools}
    if sum(side.gpus * count for side, count in pools.values()) > _MAX_RANKS:
        raise InputError(f"network: over {_MAX_RANKS:,} GPUs are too many for a fabric. Use model: analytic.")
    machines = {prefills: whole_node(scenario, side) for prefills, (side, _) in pools.items()}
    if decode.fabric.placement is None:
        seats = _in_order(pools, machines)
    else:
        table = read_placement(decode.fabric.placement)
        seats = {pool: table.seats(pool, count, side.gpus, machines[pool]) for pool, (side, count) in pools.items()}
    layouts = {prefills: side.replica.layout for prefills, (side, _) in pools.items()}
    return Placement(seats, layouts, max(1, *(node.nics for node in machines.values())), decode.fabric)


def whole_node(scenario: Scenario, side: Deployment) -> Node:
    """`side.node` may be only the part that one replica has."""
    return machine(side.replica.gpu, scenario.node, side.fabric)


def _in_order(pools: dict[bool, tuple[Deployment, int]], machines: dict[bool, Node]) -> Seats:
    """A replica starts a new node unless it fits in what is left of the last, which must have its kind of GPU."""
    seats: Seats = {}
    node = used = 0
    kind = None
    for prefills, (side, count) in pools.items():
        whole = machines[prefills]
        seats[prefills] = []
        for _ in range(count):
            if used and (used + side.gpus > whole.gpus or kind != side.replica.gpu):
                node, used = node + 1, 0
            kind = side.replica.gpu
            places = [divmod(used + rank, whole.gpus) for rank in range(side.gpus)]
            seats[prefills].append([Seat(node + on, gpu * whole.nics // whole.gpus, gpu=gpu) for on, gpu in places])
            filled = ceil((used + side.gpus) / whole.gpus) - 1
            node, used = node + filled, used + side.gpus - filled * whole.gpus
    return seats


def _hosts(fabric: Fabric, used: int, in_nodes: int) -> int:
    needed = max(used, *(max(flow.source, flow.target) + 1 for flow in fabric.background), 1)
    if needed > (fabric.hosts or MAX_HOSTS):
        remedy = "Raise hosts" if fabric.hosts else "Use fewer nodes, or model: analytic"
        raise InputError(
            f"network: the ranks and the background traffic need {needed:,} hosts, one for each NIC, "
            f"but the fabric can have {fabric.hosts or MAX_HOSTS:,}. {remedy}."
        )
    return fabric.hosts or min(max(needed, in_nodes), MAX_HOSTS)
