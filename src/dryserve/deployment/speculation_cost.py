"""The cost of speculation's steps, from the rooflines of the model and its drafter."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import structs

from dryserve.catalog.hardware import Node
from dryserve.catalog.model import Matrix, Model
from dryserve.cost.base import Cost
from dryserve.cost.constants import Constants
from dryserve.cost.drafter import Drafter
from dryserve.cost.execution import Execution, Graphs, MoeSettings
from dryserve.cost.physical import AttentionRates
from dryserve.cost.roofline import Roofline, curve, physical_cost
from dryserve.cost.scales import Scales
from dryserve.cost.speculation import Drafting, SpeculativeCost, Verifying
from dryserve.deployment.replica import Replica
from dryserve.engines.features.settings import Speculation
from dryserve.units import SECOND, US

if TYPE_CHECKING:
    from dryserve.network.devices.gpu import GpuBox
    from dryserve.network.moe.experts import Placement


def speculative_cost(
    replica: Replica,
    speculation: Speculation,
    node: Node,
    execution: Execution,
    constants: Constants,
    scales: Scales,
    place: Callable[[Model], "Placement | None"],
    box: "GpuBox | None" = None,
) -> Cost:
    """`execution` has the graphs of steps in which each request has one token."""
    model, gpu, engine = replica.model, replica.gpu, constants.engines[execution.engine]
    verifies = structs.replace(execution, graphs=_widened(execution, speculation.verified))
    described = model, gpu, node, verifies, constants, scales, place(model)
    roofline = Roofline(*described)
    verifying = Verifying(
        speculation.verified - 1,
        curve(roofline.logits),
        round(roofline.state_pass() * SECOND),  # each draft's state is kept, in case the next is rejected
        _added(roofline, speculation.verified, windowed=False),
        _added(roofline, speculation.verified, windowed=True),
    )
    drafting = None
    if drafter := replica.drafter:
        # Its passes follow the model's on the GPU, with no results to copy between them.
        gapless = {execution.engine: structs.replace(engine, gap_us=0, gap_request_us=0)}
        constants = structs.replace(constants, engines=gapless)
        own = _of_drafter(execution, drafter)
        first, further = (
            physical_cost(drafter.model, gpu, node, widened, constants, scales, place(drafter.model), box)
            for widened in (
                structs.replace(own, graphs=_widened(own, tokens))
                for tokens in (speculation.verified, speculation.topk)
            )
        )
        fusing = Matrix("out", drafter.fused_states * model.hidden, drafter.model.hidden)
        fused = curve(lambda tokens: roofline.kernels.matmul(fusing, model.dtype, tokens) if fusing.inputs else 0)
        drafting = Drafting(first, further, fused, speculation.depth - 1, speculation.topk, execution.engine == "vllm")
    host = scales.host * US
    lookup = 0 if drafter else round(engine.request_us * host)
    return SpeculativeCost(physical_cost(*described, box), verifying, drafting, lookup, round(engine.token_us * host))


def _added(roofline: Roofline, tokens: int, windowed: bool) -> AttentionRates:
    one, more = roofline.attention(windowed), roofline.attention(windowed, tokens)
    return AttentionRates(more.decode_key - one.decode_key, 0, more.mixed_key - one.mixed_key, 0, 0, 0)


def _widened(execution: Execution, tokens: int) -> Graphs:
    """For steps with so many tokens of each request. SGLang's sizes count requests, and vLLM's tokens."""
    graphs = execution.graphs
    if execution.engine == "sglang":
        return structs.replace(graphs, decode=tuple(size * tokens for size in graphs.decode))
    rounded = {-(-size // tokens) * tokens for size in graphs.decode}
    return structs.replace(graphs, decode=tuple(sorted(size for size in rounded if size <= graphs.decode[-1])))


def _of_drafter(execution: Execution, drafter: Drafter) -> Execution:
    execution = structs.replace(execution, pp=1, graphs=Graphs() if drafter.eager else execution.graphs)
    if drafter.unsplit:
        return structs.replace(execution, attention_tp=1, mlp_tp=1, dp=1, ep=1, moe=MoeSettings())
    if drafter.model.has_experts:
        return execution
    return structs.replace(execution, mlp_tp=execution.attention_tp, ep=1, moe=MoeSettings())
