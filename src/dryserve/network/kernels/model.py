"""A kernel behind the Network seam. This side owns the memory, and grows it."""

from array import array
from collections.abc import Sequence
from ctypes import Structure, addressof, c_void_p, memmove, sizeof
from struct import Struct
from typing import Any

from dryserve.errors import InputError
from dryserve.network.base import Network
from dryserve.network.kernels.native import load_kernel
from dryserve.network.kernels.records import HORIZON, MAX_HOPS, NO_PATH, NO_ROOM
from dryserve.network.layer import pack
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER

_INTEGER, _REAL = Struct("q").pack, Struct("d").pack


class KernelNetwork(Network):
    """A kernel's `start` returns the transfer's number, and its `run` the time of the next event."""

    def __init__(self, model: str, state: Any, topology: Topology) -> None:
        self._topology = topology
        self._kernel = load_kernel(model, topology.grouped)
        self._state, self._address, self._ended = state, c_void_p(addressof(state)), state.ended
        self._tables = {name: getattr(state, name) for name, kind in state._fields_ if issubclass(kind, Structure)}
        self._rows: dict[str, Any] = {}
        self._next = HORIZON
        state.hosts, state.spines, state.uplinks = topology.hosts, topology.spines, topology.uplinks
        state.sprays, state.seed, state.failures = topology.sprays, topology.seed, 0 in topology.rates
        self._fill("leaf_of", value=topology.leaf_of)
        if topology.grouped:
            for name in ("groups", "group_size", "parallel", "first_global"):
                setattr(state, name, getattr(topology, name))
            self._resize("path", MAX_HOPS)

    def start(self, source: int, target: int, size: float, now: int) -> int:
        return self._start(_INTEGER(source), _INTEGER(target), _REAL(size), now)

    def start_many(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float], now: int) -> int:
        if not len(sources) == len(targets) == len(sizes):
            raise ValueError("each flow needs a source, a target and a size")
        return self._start(*pack(sources, targets, sizes), now)

    def next_event(self) -> int:
        return NEVER if self._next >= HORIZON else self._next

    def advance(self, until: int) -> list[int]:
        return self.run_until(until)[1]

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        state, ended = self._state, self._ended
        last = limit if limit < HORIZON else HORIZON - 1
        # The kernel also returns every so often, so that it can be interrupted.
        while self._next <= (state.now if ended.used else last):
            reached = self._kernel.run(self._address, last)
            if reached == NO_ROOM:
                self._grow()
            else:
                self._next = reached
        if not ended.used:
            if limit < HORIZON:
                state.now = limit
            return limit, []
        rows, count = self._rows["ended"], ended.used
        ended.used = 0
        return state.now, [rows[0].value] if count == 1 else [row.value for row in rows[:count]]

    def _start(self, sources: bytes, targets: bytes, sizes: bytes, now: int) -> int:
        if now >= HORIZON:
            raise InputError("The flow and packet models reach 53 days. Simulate less, or use model: analytic.")
        while (number := self._kernel.start(self._address, sources, targets, sizes, len(sizes) >> 3, now)) < 0:
            if number == NO_ROOM:
                self._grow()
                continue
            if number == NO_PATH:
                source, target = (array("q", hosts)[self._state.refused] for hosts in (sources, targets))
                raise InputError(f"failed_links: no path is left from host {source} to host {target}. Restore a link.")
            raise ValueError("a flow has no such host, or no such size")
        self._next = now
        return number

    def _grow(self) -> None:
        for name, table in self._tables.items():
            if table.need > table.room:
                self._resize(name, max(table.need, 2 * table.room, 64))

    def _resize(self, name: str, room: int) -> None:
        table = self._tables[name]
        rows = (type(table.blank) * room)()
        if table.room:
            memmove(rows, self._rows[name], sizeof(self._rows[name]))
        self._rows[name], table.address, table.room = rows, addressof(rows), room

    def _fill(self, name: str, **columns: Sequence[float]) -> None:
        self._resize(name, max(map(len, columns.values())))
        for field, values in columns.items():
            for row, value in zip(self._rows[name], values, strict=True):
                setattr(row, field, value)
