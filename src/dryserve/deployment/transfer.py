"""What moves from a prefill replica to a decode replica, and over which links."""

from collections.abc import Callable
from math import inf

from dryserve.catalog.hardware import NO_LINK, links
from dryserve.cluster.disaggregated import DECODE_PORTS
from dryserve.deployment.deploy import Deployment
from dryserve.errors import InputError
from dryserve.network.analytic import nic_rate
from dryserve.network.base import Network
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


def transfer_network(scenario: Scenario, prefill: Deployment, decode: Deployment, gpus: int) -> Network:
    """Pools that fit in one node use its links. Otherwise a replica has its GPUs' share of its nodes' NICs."""
    if scenario.step_time is not None and not scenario.node:
        return SharedPorts(lambda port: inf, 0)
    together = prefill.replica.gpu == decode.replica.gpu and gpus <= decode.node.gpus and decode.node.link != NO_LINK
    sends, receives = (_bytes_a_second(side, together) / SECOND for side in (prefill, decode))
    return SharedPorts(lambda port: sends if port < DECODE_PORTS else receives, 0 if scenario.step_time else _HANDSHAKE)


def _bytes_a_second(side: Deployment, together: bool) -> float:
    node = side.node
    if together:
        link = links()[node.link]
        return side.gpus * link.bandwidth_gb_s * 1e9 * link.efficiency
    if node.nics == 0:
        raise InputError("node: prefill and decode span several nodes, which have no NIC. Raise node.nics.")
    return side.gpus / node.gpus * nic_rate(node)
