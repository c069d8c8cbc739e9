"""One replica's model on its GPUs: what both engines' start-up rules work from."""

from typing import Any, NoReturn

from msgspec import Struct

from dryserve.catalog.hardware import Gpu
from dryserve.catalog.model import GroupedAttention, Model
from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.units import GIB, MIB

# The engines measure these as they start, so they are estimates.
DRIVER_BYTES = 550 * MIB  # reported by the driver, but hidden from CUDA
CONTEXT_BYTES = 500 * MIB  # the CUDA context
COMMUNICATION_BYTES = 1000 * MIB  # NCCL's and the engine's all-reduce buffers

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


class Replica(Struct, frozen=True):
    command: Command
    model: Model
    gpu: Gpu
    layout: Layout
    kv_tokens: int | None  # from a real server's log
    notes: list[str]

    def visible_bytes(self) -> float:
        return self.gpu.memory_mib * MIB - DRIVER_BYTES

    def free_bytes(self) -> float:
        """Before the weights are loaded."""
        return self.visible_bytes() - CONTEXT_BYTES - self.gpu.os_memory_mib * MIB

    def communication_bytes(self) -> int:
        return COMMUNICATION_BYTES if self.layout.tp * self.layout.pp > 1 else 0

    def weight_bytes(self, tp: int | None = None) -> float:
        return self.model.weight_bytes(tp or self.layout.tp, self.layout.expert_split) / self.layout.pp

    def kv_bytes(self, windowed: bool) -> float:
        return self.model.kv_bytes(self.layout.tp, windowed) / self.layout.pp

    def tp_flag(self) -> str:
        return "--tensor-parallel-size" if self.command.engine == "vllm" else "--tp-size"

    def check(self) -> None:
        """What holds whichever way the pool is sized."""
        if not splits_heads(self.model, self.layout.attention_tp):
            attention = self.model.groups[0].attention
            kv_heads = f" and {attention.kv_heads} KV heads" if isinstance(attention, GroupedAttention) else ""
            sizes = ", ".join(map(str, self._tp_sizes()))
            raise InputError(
                f"{self.tp_flag()} {self.layout.tp} does not divide the {attention.heads} attention heads{kv_heads} "
                f"of {self.model.name}. Use one of {sizes}."
            )
        if self.weight_bytes() > self.free_bytes():
            self.refuse_size()
        if self.kv_tokens is not None and self.kv_tokens < 1:
            raise InputError(
                f"kv_tokens is {self.kv_tokens}. Give the pool size from the server's log, or leave it out."
            )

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
        heads = self.model.groups[0].attention.heads
        return [tp for tp in range(1, min(heads, 256) + 1) if splits_heads(self.model, tp)]


def splits_heads(model: Model, tp: int) -> bool:
    return all(
        kind.heads % tp == 0
        and (not isinstance(kind, GroupedAttention) or max(kind.kv_heads, tp) % min(kind.kv_heads, tp) == 0)
        for kind in (group.attention for group in model.groups)
    )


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
