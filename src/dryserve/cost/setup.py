"""Everything that the cost of a step is worked out from."""

from typing import TYPE_CHECKING

from msgspec import Struct

from dryserve.catalog.hardware import Gpu, Node
from dryserve.catalog.model import Model
from dryserve.cost.constants import Constants, EngineConstants
from dryserve.cost.execution import Execution
from dryserve.cost.scales import Scales

if TYPE_CHECKING:
    from dryserve.network.moe.experts import Placement


class Setup(Struct, frozen=True):
    model: Model
    gpu: Gpu
    node: Node
    execution: Execution
    constants: Constants
    scales: Scales
    placement: "Placement | None"  # of the experts; None where a formula for the busiest rank will do

    @property
    def engine(self) -> EngineConstants:
        return self.constants.engines[self.execution.engine]
