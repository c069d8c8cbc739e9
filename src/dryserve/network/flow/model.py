"""The flow kernel behind the Network seam."""

from dryserve.network.flow.records import BINS, DRAGONFLY_STATE, PIECES, STATE
from dryserve.network.kernels.model import KernelNetwork
from dryserve.network.kernels.records import HORIZON, MAX_HOPS
from dryserve.network.topologies.clos import Topology

EXACT_FLOWS = 128
# With more in flight, rates stand until this share of the flows has ended,
_BATCH = 0.04
# but after the first of them for no more than this share of the duration of any transfer.
_PATIENCE = 0.008
_TOLERANCE = 0.018  # in a crowd, the most by which a link may be over or under full until it is shared again
# All links are, once this share of the flows has started or ended: sooner where that also lets routes adapt.
_RENEWAL, _REROUTING = 0.25, 0.08
_LIFETIME = 0.02  # and after this share of their mean duration, so that no small error lasts
_DRAWS = 12  # routes that a piece of a flow may choose among on a dragonfly, besides its home
_DETOUR_PENALTY = 1.1  # small, since a flow goes at the pace of its most loaded link


class FlowNetwork(KernelNetwork):
    def __init__(self, topology: Topology, exact_flows: int = EXACT_FLOWS) -> None:
        kind = DRAGONFLY_STATE if topology.grouped else STATE
        state = kind(near_delay=topology.near_delay, far_delay=topology.far_delay, share_at=HORIZON)
        state.exact_flows, state.batch, state.patience = exact_flows, _BATCH, _PATIENCE
        state.tolerance, state.renewal = _TOLERANCE, _REROUTING if topology.grouped and topology.sprays else _RENEWAL
        state.lifetime = _LIFETIME
        super().__init__("flow", state, topology)
        self._stand_ins = _stand_ins(topology)
        rates = list(topology.rates)
        for link, stand_in in enumerate(self._stand_ins):
            rates[stand_in] = min(rates[stand_in], rates[link])
        spines = [one for one in range(topology.spines) if self._stand_ins[topology.up(0, one)] == topology.up(0, one)]
        state.width = 2 + 2 * (len(spines) if topology.sprays else 1)
        if topology.grouped:
            self._wire_dragonfly()
        else:
            self._fill("links", rate=rates)
        self._fill("sprayed", value=spines)
        for name, room in (("busy", len(rates)), ("offers", len(rates)), ("bins", BINS)):
            self._resize(name, room)

    def _wire_dragonfly(self) -> None:
        state, topology = self._state, self._topology
        state.width = 2 + MAX_HOPS * (PIECES if topology.sprays else 1)
        state.draws, state.detour_penalty, state.least_score = _DRAWS, _DETOUR_PENALTY, 1 + 1e-9
        _, far_switches, cables = zip(*[(0, 0, 0)] * (2 * topology.hosts), *topology.switch_links(), strict=True)
        delays = [cable + topology.switch_delay for cable in cables]
        self._fill("links", rate=topology.rates, far_switch=far_switches, delay=delays)

    def carried(self) -> list[float]:
        state = self._state
        carried = [link.carried for link in self._rows["links"]]
        for index in range(state.flows.used):
            flow = self._rows["flows"][index]
            if flow.transfer:
                sent = min(flow.size - flow.left + flow.rate * (state.now - flow.since), flow.size)
                for hop in range(flow.hops):
                    entry = self._rows["hops"][getattr(flow, "hops_at", index * state.width) + hop]
                    carried[entry.value] += sent * (getattr(entry, "weight", flow.weight) if hop > 1 else 1)
        return [carried[link] for link in self._stand_ins]


def _stand_ins(topology: Topology) -> list[int]:
    """Spraying loads a leaf's links to the spines with no failed link alike, so one of them stands for all."""
    links, leaves = list(range(len(topology.rates))), range(topology.leaves)
    if topology.sprays:
        whole = [one for one in range(topology.spines) if all(topology.rates[topology.up(at, one)] for at in leaves)]
        for leaf in leaves:
            for spine in whole:
                links[topology.up(leaf, spine)] = topology.up(leaf, whole[0])
                links[topology.down(leaf, spine)] = topology.down(leaf, whole[0])
    return links
