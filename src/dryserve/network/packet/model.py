"""The packet kernel behind the Network seam."""

from dryserve.errors import InputError
from dryserve.network.kernels.model import KernelNetwork
from dryserve.network.kernels.records import HORIZON, MAX_HOPS
from dryserve.network.keys.fabric import Fabric
from dryserve.network.packet.records import COUNTERS, DCQCN, DRAGONFLY_STATE, STATE
from dryserve.network.packet.settings import kernel_settings
from dryserve.network.topologies.clos import Topology

MAX_HELD_PACKETS = 1 << 23
_MAX_BUCKETS = (1 << 20) + 7  # a prime


class PacketNetwork(KernelNetwork):
    def __init__(self, fabric: Fabric, topology: Topology) -> None:
        state = (DRAGONFLY_STATE if topology.grouped else STATE)(**kernel_settings(fabric, topology))
        if topology.grouped:
            # Two detours and a second minimal route. Queues of up to two packets count alike, and a detour's double.
            state.draws, state.detour_penalty = 3, 2
            state.least_score = 2 * (state.mtu + state.header) / topology.line_rate
        super().__init__("packet", state, topology)
        self._delays: list[int] = []
        self._wire()
        state.near_lane, state.far_lane = self._lane(topology.near_delay), self._lane(topology.far_delay)
        self._fill("lanes", delay=self._delays, time=[HORIZON] * len(self._delays))
        self._resize("buffers", topology.leaves + topology.spines)
        self._resize("buckets", min(topology.hosts**2, _MAX_BUCKETS) if state.transport >= DCQCN else 1)

    def counters(self) -> dict[str, int]:
        return {name: getattr(self._state, name) for name in COUNTERS.split()}

    def carried(self) -> list[float]:
        """With headers, and with what was sent again."""
        return [float(port.carried) for port in self._rows["links"][: len(self._topology.rates)]]

    def _grow(self) -> None:
        if self._state.frames.need > MAX_HELD_PACKETS:
            raise InputError(
                f"Over {MAX_HELD_PACKETS:,} packets are queued or lost at once. Use transport: pfc or model: flow."
            )
        super()._grow()

    def _lane(self, delay: int) -> int:
        if delay not in self._delays:
            self._delays.append(delay)
        return self._delays.index(delay)

    def _wire(self) -> None:
        topology, whole = self._topology, self._state.mtu + self._state.header
        hosts = [-1] * topology.hosts
        copies = 1 + MAX_HOPS * topology.grouped  # a dragonfly's links are followed by their virtual channels
        between = topology.switch_links() * copies
        rates = topology.rates + topology.rates[2 * topology.hosts :] * (copies - 1)
        far_switches = topology.leaf_of + hosts + [far for _, far, _ in between]
        cables = [topology.host_delay] * (2 * topology.hosts) + [delay for *_, delay in between]
        crossings = [
            cable + topology.switch_delay * (far >= 0) for cable, far in zip(cables, far_switches, strict=True)
        ]
        # Each lane costs every event a little, so slow links share the heap.
        usual = {rate for rate in (topology.line_rate, topology.uplink_rate) if rate in topology.rates}
        sending = {rate: self._lane(max(int(whole / rate + 0.999), 1)) for rate in sorted(usual)}
        self._fill(
            "links",
            rate=rates,
            switch=hosts + topology.leaf_of + [near for near, *_ in between],
            far_switch=far_switches,
            lane=[self._lane(delay) for delay in crossings],
            pause_lane=[self._lane(delay) for delay in cables],
            send_lane=[sending.get(rate, -1) for rate in rates],
        )
