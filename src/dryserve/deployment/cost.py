"""The physical cost of a replica's steps, as its launch command shapes it."""

from dryserve.catalog.hardware import Node
from dryserve.cost.base import Cost
from dryserve.cost.roofline import physical_cost
from dryserve.cost.scales import Scales
from dryserve.deployment.replica import Replica
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.vllm.settings import VllmSettings


def replica_cost(replica: Replica, node: Node, settings: VllmSettings | SglangSettings, scales: Scales) -> Cost:
    return physical_cost(replica.model, replica.gpu, node, replica.layout.tp, replica.command.engine, scales=scales)
