"""The packet kernel behind the Network seam. This side owns the arrays, and grows them."""

import sys
from math import ceil
from typing import Any

import numpy as np
from numba.core.event import Listener, install_listener

from dryserve.errors import InputError
from dryserve.network.base import NO_EVENT, Network
from dryserve.network.fabric import Fabric
from dryserve.network.packet import kernel, records
from dryserve.network.packet.settings import kernel_settings
from dryserve.network.topology import Topology

MAX_HELD_PACKETS = 1 << 23
_BUDGET = 2_000_000  # events between chances to interrupt


class _CompileNotice(Listener):  # type: ignore[misc]
    said = False

    def on_start(self, event: object) -> None:
        if not self.said and sys.stderr.isatty():
            print("Compiling the packet model. This takes under half a minute, once.", file=sys.stderr)
        self.said = True

    def on_end(self, event: object) -> None:
        """Numba requires it."""


class PacketNetwork(Network):
    def __init__(self, fabric: Fabric, topology: Topology) -> None:
        self._topology = topology
        settings = np.zeros(1, records.FABRIC)
        for name, value in kernel_settings(fabric, topology).items():
            settings[name] = value
        self._fabric = settings[0]
        self._state = records.State(
            fabric=settings,
            ports=_ports(topology),
            buffers=np.zeros(topology.leaves + topology.spines, np.int64),
            lanes=_lanes(topology),
            packets=np.zeros(1, records.PACKET),
            flows=np.zeros(1, records.FLOW),
            pairs=np.zeros(1, records.PAIR),
            timers=np.zeros(len(topology.rates), records.TIMER),
            ended=np.zeros(1, np.int64),
        )
        self._pairs: dict[tuple[int, int], int] = {}
        self._flows = self._joining = 1
        self._next = kernel.NEVER
        with install_listener("numba:compile", _CompileNotice()):
            self._run(0)

    def start(self, source: int, target: int, size: float, now: int) -> int:
        if now > self._fabric["now"] and self._joining < self._flows:
            self._run(int(self._fabric["now"]))
        number, pair = self._flows, self._pair(source, target)
        self._flows += 1
        state = self._state
        if number == len(state.flows):
            # A port has at most one timer, and a flow two.
            timers = _grown(state.timers, 2 * number)
            state = self._state = state._replace(flows=_grown(state.flows), ended=_grown(state.ended), timers=timers)
        flow = state.flows[number]
        # An empty message still takes a packet.
        flow["pair"], flow["size"], flow["spine"] = pair, max(ceil(size), 1), state.pairs[pair]["spine"]
        state.pairs[pair]["flows"] += 1
        state.ports[self._topology.hosts + target]["incoming"] += 1
        self._fabric["now"] = self._next = now
        return number

    def next_event(self) -> int:
        return NO_EVENT if self._next == kernel.NEVER else self._next

    def advance(self, until: int) -> list[int]:
        return self.run_until(until)[1]

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        fabric, last = self._fabric, min(limit, kernel.NEVER - 1)
        while self._next <= (fabric["now"] if fabric["ended"] else last):
            self._run(last)
        ended = self._state.ended[: fabric["ended"]].tolist()
        fabric["ended"] = 0
        return int(fabric["now"]) if ended else limit, ended

    def counters(self) -> dict[str, int]:
        return {name: int(self._fabric[name]) for name in records.COUNTERS.split()}

    def _run(self, limit: int) -> None:
        fabric = self._fabric
        if fabric["spare"] < kernel.MIN_SPARE:
            old = len(self._state.packets)
            if old > MAX_HELD_PACKETS:
                raise InputError(
                    f"Over {MAX_HELD_PACKETS:,} packets are queued or lost at once. Use transport: pfc or model: flow."
                )
            packets = _grown(self._state.packets, max(old, 256))
            packets["next"][old:] = np.arange(old + 1, len(packets) + 1)
            packets["next"][-1] = fabric["free"]
            fabric["free"], fabric["spare"] = old, fabric["spare"] + len(packets) - old
            self._state = self._state._replace(packets=packets)
        self._next = kernel.run(self._state, self._joining, self._flows, limit, _BUDGET)
        self._joining = self._flows

    def _pair(self, source: int, target: int) -> int:
        if (source, target) not in self._pairs:
            topology, number = self._topology, len(self._pairs)
            if number == len(self._state.pairs):
                self._state = self._state._replace(pairs=_grown(self._state.pairs))
            pair = self._state.pairs[number]
            pair["source"], pair["target"], pair["spine"] = source, target, topology.hashed_spine(source, target)
            pair["first_leaf"], pair["last_leaf"] = topology.leaf_of[source], topology.leaf_of[target]
            pair["rate"] = pair["target_rate"] = topology.rates[source]
            pair["alpha"], pair["alpha_at"], pair["noticed_at"] = 1, -1, -kernel.NEVER
            self._pairs[source, target] = number
        return self._pairs[source, target]


def _grown(array: Any, more: int | None = None) -> Any:
    grown = np.zeros(len(array) + (more or len(array)), array.dtype)
    grown[: len(array)] = array
    return grown


def _ports(topology: Topology) -> Any:
    hosts = [-1] * topology.hosts
    leaves = [leaf for leaf in range(topology.leaves) for _ in range(topology.spines)]
    spines = [topology.leaves + spine for spine in range(topology.spines)] * topology.leaves
    ports = np.zeros(len(topology.rates), records.PORT)
    ports["rate"] = topology.rates
    ports["switch"] = hosts + topology.leaf_of + leaves + spines
    ports["far_switch"] = topology.leaf_of + hosts + spines + leaves
    ports["lane"] = np.repeat(
        [kernel.FROM_HOST, kernel.TO_HOST, kernel.BETWEEN_SWITCHES], [len(hosts), len(hosts), 2 * topology.uplinks]
    )
    return ports


def _lanes(topology: Topology) -> Any:
    lanes = np.zeros(kernel.LANES, records.LANE)
    lanes["time"] = kernel.NEVER
    delay = lanes["delay"]
    delay[kernel.FROM_HOST] = topology.host_delay + topology.switch_delay
    delay[kernel.BETWEEN_SWITCHES] = topology.uplink_delay + topology.switch_delay
    delay[kernel.TO_HOST] = delay[kernel.HOST_PAUSE] = topology.host_delay
    delay[kernel.SWITCH_PAUSE] = topology.uplink_delay
    delay[kernel.NEAR_REPLY], delay[kernel.FAR_REPLY] = topology.near_delay, topology.far_delay
    return lanes
