"""A job's exchanges on the flow or packet model."""

from dryserve.catalog.hardware import Node
from dryserve.errors import InputError
from dryserve.network.build import build_network
from dryserve.network.collectives.exchange import Exchange, Inside, Phase, Use
from dryserve.network.collectives.wired_node import WiredNode
from dryserve.network.keys.fabric import MAX_HOSTS, Fabric
from dryserve.network.keys.scale_up import resolve
from dryserve.network.shared.domains import DomainWire
from dryserve.network.shared.fabric import SharedFabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER, SECOND

_SAMPLE_ROUNDS = 3
_LEAST_FLOW_BYTES = 4 << 20  # enough to fill a switch's buffer
_PACKET_BYTES = 32 << 30  # of all groups together, up to which the packet model runs an exchange whole


class _Sample(Exchange):
    """The first rounds of an exchange, with no flow over `most_bytes`. It `stands_for` so many times its bytes."""

    def __init__(self, whole: Exchange, most_bytes: float) -> None:
        self.name, self.ranks, self.kind, self.crosses_nodes = whole.name, whole.ranks, whole.kind, whole.crosses_nodes
        self._whole = whole
        self._phases = phases = whole.phases(0)
        if whole.crosses_nodes:
            self._phases = [_shortened(phase, most_bytes) for phase in phases]
            self.stands_for = _flowing(phases) / _flowing(self._phases)
        else:
            flows, seconds = whole.inside()
            self.stands_for = max([1, *(size / most_bytes for _, _, size in flows)])
            self._phases = [Phase(whole.seconds - seconds + seconds / self.stands_for)]
        self.seconds = sum(phase.repeat * (phase.wait + phase.floor) for phase in self._phases)

    def phases(self, draw: int) -> list[Phase]:
        return self._phases

    def inside(self) -> Inside:
        flows, seconds = self._whole.inside()
        part = 1 / self.stands_for
        return Inside([(source, target, size * part) for source, target, size in flows], seconds * part)


def _shortened(phase: Phase, most_bytes: float) -> Phase:
    part = min(1, most_bytes / max(phase.sizes, default=1))
    sizes = [size * part for size in phase.sizes]
    return phase._replace(sizes=sizes, floor=phase.floor * part, repeat=min(phase.repeat, _SAMPLE_ROUNDS))


def _flowing(phases: list[Phase]) -> float:
    return sum(phase.repeat * phase.floor for phase in phases)


class JobFabric:
    def __init__(self, keys: Fabric, node: Node, gpus: int) -> None:
        self._keys, self._node = keys, node
        used = -(-gpus // node.gpus) * max(node.nics, 1)
        needed = max([used, *(max(flow.source, flow.target) + 1 for flow in keys.background)])
        if needed > (most := keys.hosts or MAX_HOSTS):
            raise InputError(
                f"network: the job needs {needed:,} hosts, one for each NIC, but the fabric can have {most:,}. "
                f"{'Raise hosts' if keys.hosts else 'Use model: analytic'}."
            )
        self._topology = Topology(keys, needed)
        self._wiring = None
        if keys.scale_up is not None and isinstance(node, WiredNode):
            self._wiring = resolve(keys.scale_up, node.preset, node.gpus)

    def seconds(self, exchange: Exchange, ranks: list[int]) -> float:
        """Until the last group ends, when all start together. `ranks` are those of each group in turn."""
        if not exchange.crosses_nodes:
            if self._wiring is None:
                return exchange.seconds
            ranks = [rank for rank in ranks if rank // self._node.gpus == ranks[0] // self._node.gpus]  # of one node
        packets, phases = self._keys.chosen_model == "packet", exchange.phases(0)
        allowed = _PACKET_BYTES * exchange.ranks / len(ranks)
        small = exchange.crosses_nodes and sum(phase.repeat * sum(phase.sizes) for phase in phases) <= allowed
        if not self._keys.reuse or (packets and small):
            return self._simulate(exchange, ranks)
        flows = sum(min(phase.repeat, _SAMPLE_ROUNDS) * len(phase.sizes) for phase in phases)
        longest = max(allowed / flows if flows else 0, _LEAST_FLOW_BYTES)
        sample = _Sample(exchange, longest if packets else float("inf"))
        return exchange.seconds + (self._simulate(sample, ranks) - sample.seconds) * sample.stands_for

    def _simulate(self, exchange: Exchange, ranks: list[int]) -> float:
        keys, node, wiring = self._keys, self._node, self._wiring
        fabric = SharedFabric(keys, self._topology, build_network(keys, self._topology))
        if wiring is not None:
            fabric.wire = DomainWire(fabric.wire.network, keys, lambda _: wiring)
        hosts, nodes = [rank * node.nics // node.gpus for rank in ranks], [rank // node.gpus for rank in ranks]
        use = Use(exchange, 1, len(ranks) // exchange.ranks)
        gpus = [[rank % node.gpus for rank in ranks]] if wiring else None
        fabric.start_step(
            fabric.add_pipeline([hosts], [nodes], gpus, wiring), 1, [use], round(exchange.seconds * SECOND), 0
        )
        return fabric.run_until(NEVER)[0] / SECOND
