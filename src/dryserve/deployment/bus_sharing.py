"""Tells the PCIe links under cache tiers what the NICs carry, and learns how much their copies hold that up."""

from collections import Counter
from collections.abc import Hashable

from dryserve.cache.bus import Bus
from dryserve.cluster.disaggregated import Place
from dryserve.deployment.deploy import Deployment
from dryserve.engines.base import Engine
from dryserve.engines.data_parallel import DataParallel
from dryserve.engines.server import Server
from dryserve.network.collectives.exchange import Exchange, Use
from dryserve.network.devices.box import build_box, copies_cross_pcie
from dryserve.units import SECOND


class BusSharing:
    """For the replicas of one pool, with `network.pcie`."""

    def __init__(self, side: Deployment) -> None:
        gpu = side.replica.gpu
        self._ports = build_box("gpu", side.fabric, gpu, side.node).ports
        self._shared = copies_cross_pcie(gpu) and "wire" in self._ports
        self._buses: dict[tuple[int, int | None], list[Bus]] = {}
        self._last_steps: dict[tuple[int, int | None], tuple[int, int]] = {}  # end and duration
        self._rates: dict[Hashable, float] = {}

    def attach(self, replica: int, engine: Engine) -> None:
        ranks = engine.ranks if isinstance(engine, DataParallel) else [engine]
        buses = [rank.bus for rank in ranks if isinstance(rank, Server) and rank.bus and self._shared]
        self._buses[replica, None] = buses
        self._buses.update({(replica, rank): [bus] for rank, bus in enumerate(buses)})

    def step(
        self, group: tuple[int, int | None], nodes: list[list[int]], uses: list[Use], duration: int, ready_at: int
    ) -> int:
        """What copies add to a step of a replica or of one rank. `nodes` are those of its GPUs, stage by stage."""
        if not (buses := self._buses.get(group)):
            return 0
        stages = len(nodes)
        size = sum(use.count * self._bytes(use.exchange, nodes) for use in uses if use.exchange.crosses_nodes) / stages
        last_end, last_duration = self._last_steps.get(group, (0, 0))
        start, duration = max(ready_at, min(last_end, ready_at + last_duration)), max(duration // stages, 1)
        added = max(self._carry(bus, into, size, start, duration, True) for bus in buses for into in (False, True))
        self._last_steps[group] = start + duration + added, duration + added
        return added * stages

    def transfer(self, place: Place, into: bool, size: float, start: int) -> int:
        """The earliest end of a KV transfer of `size` bytes for each GPU, if copies hold it up."""
        duration = max(round(size / self._ports["wire"][into] * SECOND), 1) if self._shared else 1
        added = sum(self._carry(bus, into, size, start, duration, False) for bus in self._buses.get(place, ()))
        return start + duration + added if added else start

    def _carry(self, bus: Bus, into: bool, size: float, start: int, duration: int, is_step: bool) -> int:
        link_time, nic_time = (size / self._ports[name][into] * SECOND for name in ("host", "wire"))
        return (bus.into if into else bus.out).carry(start, duration, link_time, nic_time, is_step)

    def _bytes(self, exchange: Exchange, nodes: list[list[int]]) -> float:
        """What its busiest GPU sends to other nodes. Exchanges of a kind send at about one rate."""
        if exchange.kind not in self._rates:
            homes = [node for stage in nodes for node in stage]
            sent: Counter[int] = Counter()
            for phase in exchange.phases(0):
                for source, target, size in zip(phase.sources, phase.targets, phase.sizes, strict=True):
                    sent[source] += round(size * phase.repeat) * (homes[source] != homes[target])
            self._rates[exchange.kind] = max(sent.values(), default=0) / exchange.seconds
        return self._rates[exchange.kind] * exchange.seconds
