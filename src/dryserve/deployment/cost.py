"""The physical cost of a replica's steps, as its launch command shapes it."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import structs

from dryserve.catalog.hardware import Node
from dryserve.catalog.model import Model, MoeMlp
from dryserve.cost.base import Cost
from dryserve.cost.build import physical_cost
from dryserve.cost.constants import Constants, default_constants
from dryserve.cost.execution import Execution, Graphs
from dryserve.cost.experts import Experts
from dryserve.cost.scales import Scales
from dryserve.cost.setup import Setup
from dryserve.deployment.experts import expert_groups
from dryserve.deployment.replica import Replica, setting, whole
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.errors import InputError
from dryserve.network.keys.fabric import Fabric
from dryserve.scenario.releases import number

if TYPE_CHECKING:
    from dryserve.network.moe.experts import Placement

_LARGEST_GRAPH = 1 << 17
# Graphs are captured at every so many tokens, up to each limit.
_VLLM_STEPS = ((1, 2), (2, 4), (4, 8), (8, 256), (16, _LARGEST_GRAPH))
_SGLANG_DECODE_STEPS = ((1, 2), (2, 4), (4, 16), (8, 256), (16, 512), (32, _LARGEST_GRAPH))
_SGLANG_VERIFY_STEPS = ((1, 8), (2, 32), (4, 64), (8, 256), (16, _LARGEST_GRAPH))
_VLLM_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")


def replica_cost(
    replica: Replica,
    node: Node,
    settings: VllmSettings | SglangSettings,
    scales: Scales,
    constants: Constants | None = None,
    *,
    link_us: float = 1,
    experts: Experts | None = None,
    fabric: Fabric | None = None,
) -> Cost:
    constants = constants or default_constants()
    if experts:
        constants = structs.replace(constants, kernels=structs.replace(constants.kernels, expert_skew=experts.skew))
        if not replica.model.has_experts:
            replica.note(f"{replica.model.name} has no experts, so the key experts changes nothing.")
    execution = _execution(replica, node, settings, constants, link_us)
    place = partial(_placement, replica, node, constants.kernels.expert_skew)
    setup = Setup(replica.model, replica.gpu, node, execution, constants, scales, place(replica.model))
    box = None
    if fabric and fabric.gpu:
        from dryserve.network.devices.gpu import gpu_box

        box = gpu_box(replica.gpu, node, fabric)
    if speculation := replica.features.speculation:
        from dryserve.deployment.speculation_cost import speculative_cost

        return speculative_cost(replica, speculation, setup, place, box)
    return physical_cost(setup, box)


def check_communication_sms(fabric: Fabric, pools: list[Replica]) -> None:
    """The pools share the key, and often only the one that prefills runs in normal mode."""
    modes = {replica.layout.moe.all_to_all for replica in pools if replica.model.has_experts}
    if fabric.gpu and fabric.gpu.communication_sms and modes.isdisjoint(("normal", "auto")):
        raise InputError(
            "network.gpu.communication_sms has no effect without DeepEP's normal mode, whose SMs it sets. "
            "Remove it, or use that mode in the launch command."
        )


def _execution(
    replica: Replica, node: Node, settings: VllmSettings | SglangSettings, constants: Constants, link_us: float
) -> Execution:
    command, layout = replica.command, replica.layout
    release, engine = number(command.version), constants.engines[command.engine]
    dp = layout.tp * layout.expert_split // layout.attention_tp
    if isinstance(settings, VllmSettings):
        graphs, fused = _vllm_graphs(replica, settings), _vllm_fuses(replica)
        servers = whole(command, "api_server_count", 1)
        dp = dp if replica.model.has_experts else 1
    else:
        graphs, fused = _sglang_graphs(replica, settings), _sglang_fuses(replica)
        servers = whole(command, "tokenizer_worker_num", 1)
    return Execution(
        engine=command.engine,
        early=release < number(engine.tuned_since),
        attention_tp=layout.attention_tp,
        mlp_tp=layout.tp,
        dp=dp,
        ep=layout.ep,
        pp=layout.pp,
        moe=layout.moe,
        graphs=Graphs() if layout.moe.all_to_all == "normal" else graphs,  # that mode waits for the host
        compiled=isinstance(settings, VllmSettings) and _vllm_compiles(replica),
        fused_all_reduce=fused and _can_fuse(replica, node),
        custom_all_reduce=not command.flags.get("disable_custom_all_reduce"),
        multicast=release >= number(engine.multicast_since),
        link_us=link_us,
        stream_interval=settings.stream_interval,
        api_servers=servers,
    )


def _placement(replica: Replica, node: Node, skew: float, model: Model) -> "Placement | None":
    moe = replica.layout.moe
    mlp = next((group.mlp for group in model.groups if isinstance(group.mlp, MoeMlp)), None)
    if mlp is None or not (moe.all_to_all or moe.balanced or moe.redundant):
        return None
    from dryserve.network.moe.experts import Router, place

    router = Router(mlp.experts, min(mlp.active, mlp.experts), skew, *expert_groups(replica, mlp.experts))
    return place(router, replica.layout.ep, node.gpus, moe.redundant, moe.balanced)


def _vllm_graphs(replica: Replica, settings: VllmSettings) -> Graphs:
    command = replica.command
    config = _compilation(replica)
    level = str(setting(command, "optimization_level", 2))
    usual = {"0": "NONE", "1": "PIECEWISE"}.get(level, "FULL_AND_PIECEWISE")
    mode = str(config.get("cudagraph_mode") or usual).upper()
    if mode not in _VLLM_MODES:
        raise InputError(f"--compilation-config: cudagraph_mode is {mode}. Use one of {', '.join(_VLLM_MODES)}.")
    if mode == "NONE" or command.flags.get("enforce_eager"):
        return Graphs()
    listed = command.flags.get("cudagraph_capture_sizes") or config.get("cudagraph_capture_sizes")
    largest = command.flags.get("max_cudagraph_capture_size") or config.get("max_cudagraph_capture_size")
    if listed and not (isinstance(listed, list) and len(listed) == 1 and number(command.version) < (0, 11, 1)):
        sizes = _listed(listed)
    else:  # older releases read a single size as the largest
        most = 1024 if replica.gpu.generation == "blackwell" else 512
        verified = replica.features.speculation.verified if replica.features.speculation else 1
        largest = _listed(listed or [largest or min(2 * settings.max_num_seqs * verified, most)])[0]
        sizes = _stepped(_VLLM_STEPS, min(largest, settings.max_num_batched_tokens))
        if command.flags.get("performance_mode") == "interactivity":
            sizes = _listed([*range(1, min(sizes[-1], 32) + 1), *sizes])
    return Graphs(() if mode == "PIECEWISE" else sizes, () if mode == "FULL_DECODE_ONLY" else sizes, mode == "FULL")


def _sglang_graphs(replica: Replica, settings: SglangSettings) -> Graphs:
    from dryserve.deployment.sglang import PREFILL_GRAPH_STEPS, largest_decode_graph

    command, gpu = replica.command, replica.gpu
    flags = command.flags
    if flags.get("disable_cuda_graph"):
        return Graphs()
    decode: tuple[int, ...] = ()
    prefill: tuple[int, ...] = ()
    if not flags.get("disable_decode_cuda_graph"):
        largest = min(largest_decode_graph(replica), _LARGEST_GRAPH)
        padded = _SGLANG_VERIFY_STEPS if replica.features.speculation else _SGLANG_DECODE_STEPS
        steps = ((1, _LARGEST_GRAPH),) if flags.get("disable_cuda_graph_padding") else padded
        decode = _listed(flags.get("cuda_graph_bs_decode") or ()) or _stepped(steps, largest)
    if not (flags.get("disable_prefill_cuda_graph") or replica.layout.moe.overlap or gpu.generation.startswith("cdna")):
        usual = 2048 if replica.model.latent else settings.chunked_prefill_size or 2048
        largest = whole(command, "cuda_graph_max_bs_prefill", min(usual, _LARGEST_GRAPH), _LARGEST_GRAPH)
        prefill = _listed(flags.get("cuda_graph_bs_prefill") or ()) or _stepped(PREFILL_GRAPH_STEPS, largest)
    return Graphs(decode, prefill)


def _stepped(steps: Iterable[tuple[int, int]], largest: int) -> tuple[int, ...]:
    sizes: list[int] = []
    start = 0
    for step, end in steps:
        sizes += range(start + step, min(end + 1, largest), step)
        start = end
    return (*sizes, largest)


def _listed(given: Any) -> tuple[int, ...]:
    if isinstance(given, list | tuple) and all(
        str(size).isdecimal() and len(str(size)) < 10 and 1 <= int(size) <= _LARGEST_GRAPH for size in given
    ):
        return tuple(sorted({int(size) for size in given}))
    raise InputError(f"The sizes of CUDA graphs are {given}. Give whole numbers from 1 to {_LARGEST_GRAPH}.")


def _compilation(replica: Replica) -> dict[str, Any]:
    command = replica.command
    config = command.flags.get("compilation_config")
    if not isinstance(config, dict):
        return {}
    if "max_cudagraph_capture_size" in command.flags and number(command.version) < (0, 11, 1):
        # The release had no such flag, so the command was rewritten for a later one and spells out what differs.
        return {key: value for key, value in config.items() if key in command.text}
    return config


def _vllm_compiles(replica: Replica) -> bool:
    flags = replica.command.flags
    return not flags.get("enforce_eager") and str(flags.get("optimization_level")) != "0"


def _vllm_fuses(replica: Replica) -> bool:
    flags = replica.command.flags
    passes = _compilation(replica).get("pass_config")
    passes = passes if isinstance(passes, dict) else {}
    asked = passes.get("fuse_allreduce_rms", passes.get("enable_fi_allreduce_fusion"))
    usual = str(flags.get("optimization_level")) not in ("0", "1")
    return not flags.get("enforce_eager") and (usual if asked is None else bool(asked))


def _sglang_fuses(replica: Replica) -> bool:
    flags = replica.command.flags
    asked = flags.get("flashinfer_allreduce_fusion_backend") or flags.get("enable_flashinfer_allreduce_fusion")
    return bool(asked or replica.model.has_experts) and not flags.get("enforce_disable_flashinfer_allreduce_fusion")


def _can_fuse(replica: Replica, node: Node) -> bool:
    return replica.gpu.generation in ("hopper", "blackwell") and replica.layout.tp <= node.gpus
