"""Chooses how a set-up's steps are priced."""

from typing import TYPE_CHECKING

from dryserve.cost.base import Cost
from dryserve.cost.physical import PhysicalCost
from dryserve.cost.roofline import Roofline, curve
from dryserve.cost.setup import Setup

if TYPE_CHECKING:
    from dryserve.network.devices.gpu import GpuBox


def physical_cost(setup: Setup, box: "GpuBox | None") -> Cost:
    """With a `box`, tasks that overlap share it."""
    roofline = Roofline(setup)
    plain = _plain_cost(roofline)
    if box is None:
        return plain
    from dryserve.cost.graph.cost import GraphCost

    return GraphCost(plain, roofline, box)


def _plain_cost(roofline: Roofline) -> Cost:
    setup = roofline.setup
    if setup.placement is not None and setup.execution.moe.all_to_all:
        from dryserve.cost.wide import WideCost

        return WideCost(roofline, setup.placement)
    return PhysicalCost(
        curve(roofline.own_layers),
        curve(roofline.shared_layers),
        curve(roofline.requests),
        roofline.attention,
        roofline.launches(),
        roofline.communication.uses,
        roofline.rerouted,
        roofline.host_rates(),
        setup.model.window,
        setup.execution.dp,
    )
