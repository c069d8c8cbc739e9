"""A table that says where each rank runs, and what it makes of a replica's node."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, groupby
from typing import NamedTuple

from msgspec import structs

from dryserve.catalog.hardware import Node
from dryserve.deployment.replica import Replica
from dryserve.errors import InputError
from dryserve.network.keys.fabric import MAX_HOSTS, Fabric
from dryserve.scenario.schema import Scenario
from dryserve.workload.cells import label
from dryserve.workload.files import Page, plain, read_pages

_NAMES = ("pool", "replica", "rank", "node", "gpu", "nic", "leaf")
_COLUMNS = "The columns are rank and node and, where needed, pool, replica, gpu, nic and leaf."
_POOLS = {"": False, "decode": False, "prefill": True}
_MAX_ROWS = 1 << 20


class Seat(NamedTuple):
    node: int
    nic: int
    leaf: int | None = None
    gpu: int = 0


class Row(NamedTuple):
    prefills: bool
    replica: int
    rank: int
    node: str
    gpu: int | None
    nic: int | None
    leaf: int | None
    where: str  # the file and line


class Table:
    def __init__(self, path: str, rows: list[Row]) -> None:
        self.path = path
        self.has_leaves = any(row.leaf is not None for row in rows)
        names = list(dict.fromkeys(row.node for row in rows))
        numbered = all(_index(name) >= 0 for name in names)
        self._nodes = {name: _index(name) if numbered else at for at, name in enumerate(names)}
        self.nodes = len(names)
        self._replicas: dict[tuple[bool, int], dict[int, Row]] = {}
        for row in _with_gpus(sorted(rows, key=lambda row: (not row.prefills, row.replica, row.rank))):
            if self._replicas.setdefault((row.prefills, row.replica), {}).setdefault(row.rank, row) is not row:
                raise InputError(f"{row.where}: rank {row.rank} of {_name(*row[:2])} is placed twice. Keep one row.")
            if self.has_leaves and row.leaf is None:
                raise InputError(f"{row.where}: leaf is missing. Give it in every row, or in none.")

    def seats(self, prefills: bool, replicas: int, ranks: int, machine: Node) -> list[list[Seat]]:
        """For each replica of a pool, by rank. Rows for further replicas are left unused."""
        leaves: dict[tuple[int, int], int | None] = {}
        return [
            [self._seat(row, machine, leaves) for row in self._rows(prefills, replica, ranks)]
            for replica in range(replicas)
        ]

    def hosts_per_leaf(self, machine: Node) -> int:
        rows = [row for replica in self._replicas.values() for row in replica.values()]
        hosts = {(row.node, _nic(row, machine)): row.leaf for row in rows}
        return max(Counter(hosts.values()).values())

    def _rows(self, prefills: bool, replica: int, ranks: int) -> list[Row]:
        rows, name = self._replicas.get((prefills, replica), {}), _name(prefills, replica)
        if (missing := next(rank for rank in count() if rank not in rows)) < ranks:
            raise InputError(f"{self.path}: has no row for rank {missing} of {name}. Its ranks are 0 to {ranks - 1}.")
        if len(rows) > ranks:
            raise InputError(f"{rows[max(rows)].where}: {name} has no rank {max(rows)}. They are 0 to {ranks - 1}.")
        return [rows[rank] for rank in range(ranks)]

    def _seat(self, row: Row, machine: Node, leaves: dict[tuple[int, int], int | None]) -> Seat:
        for name, index, most in (("gpu", row.gpu, machine.gpus), ("nic", row.nic, machine.nics)):
            if index is not None and index >= most:
                raise InputError(
                    f"{row.where}: node {row.node} has no {name} {index}: a node has {most}, numbered from 0. "
                    f"Correct the row, or raise node.{name}s."
                )
        seat = Seat(self._nodes[row.node], _nic(row, machine), row.leaf, row.gpu or 0)
        if leaves.setdefault(seat[:2], row.leaf) != row.leaf:
            raise InputError(f"{row.where}: NIC {seat.nic} of node {row.node} is on two leaves. Give it one.")
        return seat


def read_placement(path: str) -> Table:
    rows: list[Row] = []
    for page in read_pages(path, None):
        rows += _page_rows(page)
        if len(rows) > _MAX_ROWS:
            raise InputError(f"{path}: has over {_MAX_ROWS:,} rows. Give one for each rank.")
    if not rows:
        raise InputError(f"{path}: places no ranks. {_COLUMNS}")
    return Table(path, rows)


def as_placed(scenario: Scenario, replica: Replica, node: Node, fabric: Fabric, prefills: bool) -> tuple[Node, Fabric]:
    """The part of a node that one replica has, and the fabric with the file's leaves."""
    assert fabric.placement is not None
    table = read_placement(fabric.placement)
    replicas = scenario.replicas + sum(event.join or 0 for event in scenario.events)
    if prefills and scenario.prefill is not None:
        replicas = scenario.prefill.replicas
    seats = table.seats(prefills, replicas, replica.layout.gpus, node)
    shapes = [_shape(table.path, _name(prefills, at), one) for at, one in enumerate(seats)]
    if other := next((at for at, shape in enumerate(shapes) if shape != shapes[0]), 0):
        raise InputError(
            f"{table.path}: {_name(prefills, 0)} has {shapes[0][0]} GPUs and {shapes[0][1]} NICs in a node, but "
            f"{_name(prefills, other)} has {shapes[other][0]} and {shapes[other][1]}. Place a pool's replicas alike."
        )
    if table.has_leaves and fabric.model == "analytic":
        replica.notes.append("The analytic network has no leaves, so the placement's go unused. Try model: flow.")
    elif table.has_leaves:
        fabric = _with_leaves(fabric, table.path, table.hosts_per_leaf(node))
    if table.nodes > 1:
        node = structs.replace(node, gpus=shapes[0][0], nics=min(shapes[0][1], node.nics))
    return node, fabric


def _shape(path: str, name: str, seats: list[Seat]) -> tuple[int, int]:
    """The GPUs and NICs that a replica uses in each node but its last."""
    runs = [list(run) for _, run in groupby(seats, lambda seat: seat.node)]
    gpus = len(runs[0])
    even = all(len(run) == gpus for run in runs[:-1]) and len(runs[-1]) <= gpus
    if not even or len({run[0].node for run in runs}) < len(runs):
        raise InputError(
            f"{path}: the ranks of {name} must fill one node before the next, with as many on each "
            f"({gpus} on the first), as the engines place them. Renumber or move them."
        )
    return gpus, min(len({seat.nic for seat in run}) for run in runs if len(run) == gpus)


def _with_leaves(fabric: Fabric, path: str, most: int) -> Fabric:
    if fabric.topology == "star" or fabric.chosen_topology == "dragonfly" or fabric.rails is not None:
        key = "rails" if fabric.rails else f"topology: {fabric.chosen_topology}"
        raise InputError(f"{path}: its column leaf contradicts the network's {key}. Remove one of the two.")
    if most > (fabric.hosts_per_leaf or most):
        raise InputError(f"{path}: puts {most} NICs on one leaf. Raise the network's hosts_per_leaf, or move some.")
    return structs.replace(fabric, topology="clos", hosts_per_leaf=fabric.hosts_per_leaf or most)


def _page_rows(page: Page) -> Iterator[Row]:
    if not page.records:
        return
    for name in ("rank", "node"):
        if name not in map(plain, page.names()):
            raise InputError(f"{page.path}: has no column {name}. {_COLUMNS}")
    for at, values in enumerate(zip(*map(page.column, _NAMES), strict=True)):
        cells = dict(zip(_NAMES, (label(value).lower() for value in values), strict=True))
        for name, text in cells.items():
            if not text and name in ("rank", "node"):
                raise page.error(at, f"{name} is missing. Correct or remove the row.")
            if text and name not in ("pool", "node") and _index(text) < 0:
                raise page.error(at, f"{name} is {text[:60]!r}. Give a whole number from 0 to {MAX_HOSTS - 1}.")
        if cells["pool"] not in _POOLS:
            raise page.error(at, f"pool is {cells['pool'][:60]!r}. Give prefill or decode.")
        gpu, nic, leaf = (_index(cells[name]) if cells[name] else None for name in ("gpu", "nic", "leaf"))
        node = cells["node"] if _index(cells["node"]) < 0 else str(_index(cells["node"]))
        where = f"{page.path}, {page.noun} {page.numbers[at]}"
        yield Row(
            _POOLS[cells["pool"]], _index(cells["replica"] or "0"), _index(cells["rank"]), node, gpu, nic, leaf, where
        )


def _index(text: str) -> int:
    """The whole number that a cell spells, or -1."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return -1
    return int(number) if number.is_integer() and 0 <= number < MAX_HOSTS else -1


def _with_gpus(rows: list[Row]) -> Iterator[Row]:
    """A row that names no GPU takes its node's first free one."""
    taken: set[tuple[str, int]] = set()
    for row in rows:
        if row.gpu is not None:
            if (row.node, row.gpu) in taken:
                raise InputError(
                    f"{row.where}: GPU {row.gpu} of node {row.node} already has a rank. Give each its own."
                )
            taken.add((row.node, row.gpu))
    following: Counter[str] = Counter()
    for row in rows:
        while row.gpu is None:
            gpu = following[row.node]
            following[row.node] += 1
            if (row.node, gpu) not in taken:
                row = row._replace(gpu=gpu)
        yield row


def _nic(row: Row, machine: Node) -> int:
    return (row.gpu or 0) * machine.nics // machine.gpus if row.nic is None else row.nic


def _name(prefills: bool, replica: int) -> str:
    return f"{'prefill ' * prefills}replica {replica}"
