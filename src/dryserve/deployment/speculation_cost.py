"""The cost of speculation's steps, from the rooflines of the model and its drafter."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import structs

from dryserve.catalog.model import Matrix, Model
from dryserve.cost.attention import attention_rates
from dryserve.cost.base import Cost
from dryserve.cost.build import physical_cost
from dryserve.cost.drafter import Drafter
from dryserve.cost.execution import Graphs, MoeSettings
from dryserve.cost.physical import AttentionRates
from dryserve.cost.roofline import Roofline, curve
from dryserve.cost.setup import Setup
from dryserve.cost.speculation import Drafting, SpeculativeCost, Verifying
from dryserve.deployment.replica import Replica
from dryserve.engines.features.settings import Speculation
from dryserve.units import SECOND

if TYPE_CHECKING:
    from dryserve.network.devices.gpu import GpuBox
    from dryserve.network.moe.experts import Placement


def speculative_cost(
    replica: Replica,
    speculation: Speculation,
    setup: Setup,
    place: Callable[[Model], "Placement | None"],
    box: "GpuBox | None",
) -> Cost:
    """`setup` has the graphs of steps in which each request has one token."""
    verifies = _widened(setup, speculation.verified)
    roofline = Roofline(verifies)
    verifying = Verifying(
        speculation.verified - 1,
        curve(roofline.logits),
        round(roofline.state_pass() * SECOND),  # each draft's state is kept, in case the next is rejected
        _added(roofline, speculation.verified, windowed=False),
        _added(roofline, speculation.verified, windowed=True),
    )
    drafting = None
    if drafter := replica.drafter:
        own = _of_drafter(setup, drafter, place(drafter.model))
        first, further = (
            physical_cost(_widened(own, tokens), box) for tokens in (speculation.verified, speculation.topk)
        )
        fusing = Matrix("out", drafter.fused_states * setup.model.hidden, drafter.model.hidden)
        fused = curve(lambda tokens: roofline.kernels.matmul(fusing, setup.model.dtype, tokens) if fusing.inputs else 0)
        after_prefills = setup.execution.engine == "vllm"
        drafting = Drafting(first, further, fused, speculation.depth - 1, speculation.topk, after_prefills)
    target = physical_cost(verifies, box)
    host = target.host_rates
    return SpeculativeCost(target, verifying, drafting, 0 if drafter else host.request, host.token)


def _added(roofline: Roofline, tokens: int, windowed: bool) -> AttentionRates:
    one, more = (attention_rates(roofline.setup, roofline.kernels, windowed, count) for count in (1, tokens))
    return AttentionRates(more.decode_key - one.decode_key, 0, more.mixed_key - one.mixed_key, 0, 0, 0)


def _widened(setup: Setup, tokens: int) -> Setup:
    """For steps with so many tokens of each request. SGLang's sizes count requests, and vLLM's tokens."""
    execution = setup.execution
    sizes = execution.graphs.decode
    if execution.engine == "sglang":
        widened = {size * tokens for size in sizes}
    else:
        widened = {rounded for size in sizes if (rounded := -(-size // tokens) * tokens) <= sizes[-1]}
    graphs = structs.replace(execution.graphs, decode=tuple(sorted(widened)))
    return structs.replace(setup, execution=structs.replace(execution, graphs=graphs))


def _of_drafter(setup: Setup, drafter: Drafter, placement: "Placement | None") -> Setup:
    execution = structs.replace(setup.execution, pp=1, graphs=Graphs() if drafter.eager else setup.execution.graphs)
    if drafter.unsplit:
        execution = structs.replace(execution, attention_tp=1, mlp_tp=1, dp=1, ep=1, moe=MoeSettings())
    elif not drafter.model.has_experts:
        execution = structs.replace(execution, mlp_tp=execution.attention_tp, ep=1, moe=MoeSettings())
    # Its passes follow the model's on the GPU, with no results to copy between them.
    gapless = {execution.engine: structs.replace(setup.engine, gap_us=0, gap_request_us=0)}
    constants = structs.replace(setup.constants, engines=gapless)
    return structs.replace(setup, model=drafter.model, execution=execution, constants=constants, placement=placement)
