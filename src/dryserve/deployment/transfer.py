"""What moves from a prefill replica to a decode replica, and over which links."""

from collections.abc import Callable
from math import inf

from dryserve.catalog.hardware import NO_LINK
from dryserve.cluster.disaggregated import Place
from dryserve.deployment.deploy import Deployment
from dryserve.errors import InputError
from dryserve.network.collectives.analytic import nic_rate
from dryserve.network.ports import SharedPorts
from dryserve.scenario.schema import Scenario
from dryserve.units import MS, SECOND

_HANDSHAKE = MS  # posting the transfer, and polling for its end


def kv_bytes(decode: Deployment) -> Callable[[int], float]:
    """For so many tokens, over all the ranks of one decode scheduler."""
    model, ranks = decode.replica.model, decode.replica.layout.attention_tp
    full, windowed, state = model.kv_bytes(ranks, False), model.kv_bytes(ranks, True), model.state_bytes(ranks)
    window = model.sliding_window
    return lambda tokens: ranks * (tokens * full + min(tokens, window) * windowed + state)


def handshake(scenario: Scenario) -> int:
    return 0 if scenario.step_time else _HANDSHAKE


def scale_up_rate(side: Deployment) -> float:
    """One GPU's bytes a second to others in its node."""
    link = side.node.link_figures()
    return link.bandwidth_gb_s * 1e9 * link.efficiency


class PortTransfers:
    """The analytic model: each scheduler has its GPUs' share of the NICs, or of the node's links if all fit in one."""

    def __init__(self, scenario: Scenario, prefill: Deployment, decode: Deployment, gpus: int) -> None:
        self._kv_bytes = kv_bytes(decode)
        if scenario.step_time is not None and not (scenario.node or scenario.network):
            rates = [inf, inf]
        else:
            node = decode.node
            together = prefill.replica.gpu == decode.replica.gpu and gpus <= node.gpus and node.link != NO_LINK
            rates = [_bytes_a_second(side, together) / SECOND for side in (prefill, decode)]
        self.network = SharedPorts(lambda port: rates[port & 1], handshake(scenario))

    def send(self, source: Place, target: Place, tokens: int, now: int) -> int:
        return self.network.start(_port(source), _port(target) | 1, self._kv_bytes(tokens), now)


def _port(place: Place) -> int:
    return (place[0] << 16 | place[1]) << 1


def _bytes_a_second(side: Deployment, together: bool) -> float:
    node, gpus = side.node, side.gpus / side.replica.layout.schedulers
    if together:
        return gpus * scale_up_rate(side)
    if node.nics == 0:
        raise InputError("node: prefill and decode span several nodes, which have no NIC. Raise node.nics.")
    return gpus / node.gpus * nic_rate(node)
