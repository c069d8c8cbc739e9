"""One replica's model on its GPUs: what both engines' start-up rules work from."""

from collections.abc import Sequence
from math import exp
from typing import Any, NoReturn

from msgspec import Struct

from dryserve.catalog.hardware import Gpu, Node
from dryserve.catalog.model import Attention, GroupedAttention, Model, StateMixer
from dryserve.cost.drafter import Drafter
from dryserve.cost.execution import MoeSettings
from dryserve.deployment.stages import Stage, drafter_stage, layer_counts, split
from dryserve.engines.features.settings import Features
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.units import GIB, MIB
from dryserve.workload.spec import Spread, WorkloadSpec

# The engines measure these as they start, so they are estimates.
DRIVER_BYTES = 550 * MIB  # reported by the driver, but hidden from CUDA
CONTEXT_BYTES = 500 * MIB  # the CUDA context
COMMUNICATION_BYTES = 1600 * MIB  # NCCL's and the engine's all-reduce buffers
PCIE_COMMUNICATION_BYTES = 250 * MIB  # NCCL opens few channels there

_MAX_FLAG = 1 << 50
_MAX_RANKS = 1 << 16
_COMFORTABLE_SHARE = 0.82  # weights up to this share of a GPU leave room for a cache under either engine's defaults


class Layout(Struct, frozen=True):
    tp: int
    pp: int
    gpus: int
    attention_tp: int  # the ranks that split the heads
    expert_split: int  # how many tensor-parallel groups share one set of experts
    schedulers: int = 1  # data-parallel ranks, each with a scheduler and a KV pool of its own
    shares_experts: bool = False  # whether those ranks form one group for layers of experts, or for all MLPs in SGLang
    ep: int = 1  # the ranks over which whole experts are spread
    moe: MoeSettings = MoeSettings()

    @property
    def attention_dp(self) -> int:
        """The schedulers within one tensor-parallel group."""
        return self.tp // self.attention_tp


class Replica(Struct, frozen=True):
    command: Command
    model: Model
    gpu: Gpu
    layout: Layout
    kv_tokens: int | None  # from a real server's log
    notes: list[str]
    typical_tokens: int = 0  # the length at which one pool stands in for a hybrid model's several; 0 if unknown
    features: Features = Features()
    drafter: Drafter | None = None
    reserved: float = 0  # bytes on each GPU for adapters and the vision encoder

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def visible_bytes(self) -> float:
        return self.gpu.memory_mib * MIB - DRIVER_BYTES

    def free_bytes(self) -> float:
        """Before the weights are loaded."""
        return self.visible_bytes() - CONTEXT_BYTES - self.gpu.os_memory_mib * MIB

    def communication_bytes(self) -> int:
        if self.layout.tp * self.layout.pp * self.layout.expert_split == 1:
            return 0
        return PCIE_COMMUNICATION_BYTES if self.gpu.node.link.startswith("pcie") else COMMUNICATION_BYTES

    def stages(self, tp: int | None = None) -> list[Stage]:
        layout = self.layout
        tp = tp or layout.tp
        counts = layer_counts(len(self.model.order), layout.pp, self.command.engine)
        sharing = tp, max(1, tp // layout.attention_dp), layout.expert_split, layout.moe
        stages = split(self.model, counts, *sharing)
        if self.drafter:
            stages[-1].add(drafter_stage(self.drafter, *sharing))
        for stage in stages:
            stage.weights += self.reserved
        return stages

    def weight_bytes(self, tp: int | None = None) -> float:
        """On the fullest GPU."""
        return max(stage.weights for stage in self.stages(tp))

    def tp_flag(self) -> str:
        return "--tensor-parallel-size" if self.command.engine == "vllm" else "--tp-size"

    def check(self) -> None:
        """What holds whichever way the pool is sized."""
        for kind in (group.attention for group in self.model.groups):
            if not _splits(kind, self.layout.attention_tp):
                kv_heads = f" and {kind.kv_heads} KV heads" if isinstance(kind, GroupedAttention) else ""
                heads = f"state heads in {kind.key_heads} groups" if isinstance(kind, StateMixer) else "attention heads"
                raise InputError(
                    f"{self.tp_flag()} {self.layout.tp} does not divide the {kind.heads} {heads}{kv_heads} "
                    f"of {self.model.name}. Use one of {', '.join(map(str, self._tp_sizes()))}."
                )
        if self.layout.pp > len(self.model.order):
            raise InputError(
                f"{self.layout.pp} pipeline stages are more than the {len(self.model.order)} layers of "
                f"{self.model.name}. Lower --pipeline-parallel-size."
            )
        if self.weight_bytes() > self.free_bytes():
            self.refuse_size()

    def limits(self, node: Node) -> list[str]:
        """Where it differs from what a user may assume."""
        gpu, tp = self.gpu, self.layout.attention_tp
        notes = []
        if tp > node.gpus:
            notes.append(f"Tensor parallelism over {tp} GPUs crosses the network: a node has {node.gpus}.")
        used = {precision for group in self.model.groups for precision in group.precisions.values()}
        for name in sorted({precision.name for precision in used if not gpu.tflops(precision.needs)}):
            notes.append(f"{gpu.name} has no {name} units, so those weights are multiplied in 16 bits.")
        return notes

    def max_length(self, flag: str, variable: str) -> int:
        """The longest request. The engines allow more than the model's own limit only if `variable` is set."""
        length = whole(self.command, flag, self.model.max_length)
        allowed = self.command.variables.get(variable, "").lower() in ("1", "true")
        config_changed = self.command.flags.keys() & {"hf_overrides", "rope_scaling", "json_model_override_args"}
        if length > self.model.max_length and not (allowed or config_changed):
            raise InputError(
                f"{spelled(flag)} {length} is more than the {self.model.max_length} tokens that {self.model.name} "
                f"supports. Lower it, or put {variable}=1 before the command."
            )
        return length

    def refuse_size(self, share_flag: str = "", share: float = 1) -> NoReturn:
        remedies = self._size_remedies()
        weights = self.weight_bytes()
        cause = f"which has {self.free_bytes() / GIB:.1f} GiB free"
        if share_flag:
            cause = f"and {share_flag} {share:g} leaves no room for a KV cache in {self.gpu.memory_mib / 1024:.1f} GiB"
            if weights < 0.9 * self.free_bytes() and share < 0.95:
                remedies.insert(0, f"a higher {share_flag}")
        raise InputError(
            f"{self.model.name} ({self.model.precision()}) does not fit: its weights take {weights / GIB:.1f} GiB "
            f"on each {self.gpu.name}, {cause}. Use {', or '.join(remedies)}."
        )

    def _size_remedies(self) -> list[str]:
        room = _COMFORTABLE_SHARE * self.free_bytes()
        fitting = [tp for tp in self._tp_sizes() if tp > self.layout.tp and self.weight_bytes(tp) < room]
        remedies = [f"{self.tp_flag()} {fitting[0]}"] if fitting else []
        bits = 8 * self.model.weight_bytes() / self.model.parameters()
        for smaller, remedy in ((8.5, "--quantization fp8"), (4.7, "a 4-bit checkpoint (--quantization awq)")):
            if smaller < 0.8 * bits and self.weight_bytes() * smaller / bits < room:
                return [*remedies, remedy]
        return remedies or ["a GPU with more memory"]

    def _tp_sizes(self) -> list[int]:
        kinds = {group.attention for group in self.model.groups}
        sizes = range(1, min(max(kind.heads for kind in kinds), 256) + 1)
        return [tp * self.layout.attention_dp for tp in sizes if all(_splits(kind, tp) for kind in kinds)]


def _splits(kind: Attention, tp: int) -> bool:
    if kind.heads % tp:
        return False
    if isinstance(kind, StateMixer):
        return kind.key_heads % tp == 0 or (kind.kind == "mamba2" and kind.key_heads == 1)
    return not isinstance(kind, GroupedAttention) or max(kind.kv_heads, tp) % min(kind.kv_heads, tp) == 0


def typical_tokens(workload: WorkloadSpec | None) -> int:
    """The context of a running request: its prompt, and half its answer."""
    if workload is not None and workload.classes:
        known = list(filter(None, map(typical_tokens, workload.classes.values())))
        return sum(known) // max(1, len(known))
    if workload is not None and (agents := workload.agents):
        tools, answer = _mean(agents.tool_calls), _mean(agents.answer_tokens)
        turn = _mean(agents.message_tokens) + answer + tools * (_mean(agents.tool_result_tokens) + answer)
        grown = min(_mean(agents.turns) * turn, agents.context_tokens - agents.system_tokens)
        return max(1, round(agents.system_tokens + (grown + _mean(agents.message_tokens)) / 2))
    if workload is None or not (workload.input_tokens and workload.output_tokens):
        return 0
    return max(1, round(_mean(workload.input_tokens) + _mean(workload.output_tokens) / 2))


def _mean(tokens: int | Spread) -> float:
    if isinstance(tokens, int):
        return tokens
    if tokens.median:
        return tokens.median * exp((tokens.sigma or 0) ** 2 / 2)
    return ((tokens.min or 0) + (tokens.max or 0)) / 2


def tier(tiers: Sequence[Sequence[float]], gpu: Gpu) -> list[int]:
    """The last row whose first figure, in GiB, the GPU's memory reaches."""
    return next([int(value) for value in row[1:]] for row in reversed(tiers) if gpu.memory_mib >= row[0] * 1024)


def spelled(flag: str) -> str:
    return "--" + flag.replace("_", "-")


def setting(command: Command, flag: str, default: Any) -> Any:
    value = command.flags.get(flag)
    return default if value is None else value


def given(command: Command, settings: type[Struct]) -> dict[str, Any]:
    """The flags that are fields of the engine's settings."""
    return {
        name: value for name, value in command.flags.items() if name in settings.__struct_fields__ and value is not None
    }


def whole(command: Command, flag: str, default: int, most: int = _MAX_FLAG) -> int:
    """A flag that counts something."""
    if (value := command.flags.get(flag)) is None:
        return default
    if not isinstance(value, int) or not 1 <= value <= most:
        limit = "" if most == _MAX_FLAG else f" and at most {most}"
        raise InputError(f"{spelled(flag)} is {value}. Give a whole number, at least 1{limit}.")
    return value


def ranks(command: Command, flag: str) -> int:
    return whole(command, flag, 1, _MAX_RANKS)


def fraction(command: Command, flag: str, default: float) -> float:
    value = setting(command, flag, default)
    if flag in command.flags and not 0 < value <= 1:
        raise InputError(f"{spelled(flag)} is {value}. Give a fraction above 0 and at most 1, such as 0.9.")
    return float(value)
