"""A model as groups of identical layers, each with a kind of attention, a kind of MLP and precisions."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

Role = Literal["qkv", "out", "mlp", "experts", "shared", "router"]


class Precision(Struct, frozen=True):
    name: str
    bits: float  # for each value, scales included
    math: str = "bf16"  # the units that multiply it
    needs: str = "bf16"  # a GPU without these units unpacks the weights and multiplies in 16 bits


class Matrix(Struct, frozen=True):
    """One rank's share of a weight matrix, fused as the engines fuse it."""

    role: Role
    inputs: float
    outputs: float
    copies: int = 1
    active: int = 1  # the copies that one token passes through


class GroupedAttention(Struct, frozen=True):
    """MHA, GQA and MQA."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0

    def cached_values(self, tp: int) -> int:
        """What one rank keeps for a token. Past one rank for each KV head, the heads are replicated."""
        return 2 * max(1, self.kv_heads // tp) * self.head_dim

    def pair_flops(self, tp: int, decoding: bool) -> float:
        """For one query against one key."""
        return 4 * self.heads / tp * self.head_dim

    def context_flops(self, tp: int) -> float:
        """To make a cached token ready for a prefill."""
        return 0

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        width = self.heads * self.head_dim / tp
        return [Matrix("qkv", hidden, width + self.cached_values(tp)), Matrix("out", width, hidden)]


class LatentAttention(Struct, frozen=True):
    """MLA. Every rank caches the whole latent; a decode attends to it directly, and a prefill expands it first."""

    heads: int
    q_rank: int  # 0 where queries are not compressed
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    window: int = 0

    def cached_values(self, tp: int) -> int:
        return self.kv_rank + self.rope_dim

    def pair_flops(self, tp: int, decoding: bool) -> float:
        width = 2 * self.kv_rank if decoding else self.nope_dim + self.value_dim
        return 2 * self.heads / tp * (width + self.rope_dim)

    def context_flops(self, tp: int) -> float:
        return 2 * self.kv_rank * self.heads / tp * (self.nope_dim + self.value_dim)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        heads = self.heads / tp
        return [
            Matrix("qkv", hidden, self.q_rank + self.cached_values(tp)),
            Matrix("qkv", self.q_rank or hidden, heads * (self.nope_dim + self.rope_dim)),
            Matrix("qkv", self.kv_rank, heads * (self.nope_dim + self.value_dim)),
            Matrix("out", heads * self.value_dim, hidden),
        ]


class DenseMlp(Struct, frozen=True):
    width: int

    def active_width(self) -> int:
        return self.width

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return _gated("mlp", hidden, self.width / tp)


class MoeMlp(Struct, frozen=True):
    experts: int
    active: int
    width: int
    shared_width: int = 0

    def active_width(self) -> int:
        return self.active * self.width + self.shared_width

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        routed = _gated("experts", hidden, self.width / tp, self.experts, self.active)
        shared = _gated("shared", hidden, self.shared_width / tp) if self.shared_width else []
        return [Matrix("router", hidden, self.experts), *routed, *shared]


def _gated(role: Role, hidden: int, width: float, copies: int = 1, active: int = 1) -> list[Matrix]:
    return [Matrix(role, hidden, 2 * width, copies, active), Matrix(role, width, hidden, copies, active)]


Attention = GroupedAttention | LatentAttention
Mlp = DenseMlp | MoeMlp


class LayerGroup(Struct, frozen=True):
    count: int
    attention: Attention
    mlp: Mlp
    precisions: dict[Role, Precision]

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return self.attention.matrices(hidden, tp) + self.mlp.matrices(hidden, tp)


class VisionTower(Struct, frozen=True):
    """Only its weights count: requests are text."""

    layers: int
    hidden: int
    width: int

    def parameters(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + 2 * self.width)


class Model(Struct, frozen=True, kw_only=True):
    name: str
    family: str  # the `model_type` of its text model
    hidden: int
    vocab: int
    max_length: int
    tied_embeddings: bool
    groups: list[LayerGroup]
    dtype: Precision  # of activations, and of weights that are not quantised
    kv_dtype: Precision
    vision: VisionTower | None = None

    @property
    def window(self) -> int:
        return max(group.attention.window for group in self.groups)

    @property
    def latent(self) -> bool:
        return isinstance(self.groups[0].attention, LatentAttention)

    def parameters(self) -> int:
        """Biases and the smaller norms are left out; they are under 0.1%."""
        return round(sum(count for count, _, _ in self._weights(1)))

    def weight_bytes(self, tp: int = 1, expert_split: int = 1) -> float:
        """On one rank. Data-parallel ranks may split the experts further."""
        return sum(
            count * precision.bits / 8 / (expert_split if routed else 1)
            for count, precision, routed in self._weights(tp)
        )

    def precision(self) -> str:
        """The weights' precision in words, such as "fp8", or "nvfp4, attention in bf16"."""
        shares: dict[str, float] = {}
        for count, precision, _ in self._weights(1):
            shares[precision.name] = shares.get(precision.name, 0) + count
        main = max(shares, key=lambda name: (name != self.dtype.name, shares[name]))
        attention = {group.precisions[role].name for group in self.groups for role in ("qkv", "out")}
        others = " and ".join(sorted(attention - {main}))
        return f"{main}, {'some ' if main in attention else ''}attention in {others}" if others else main

    def kv_bytes(self, tp: int, windowed: bool) -> float:
        """For one token on one rank, over the layers that have a window or those that have none."""
        groups = (group for group in self.groups if bool(group.attention.window) == windowed)
        return sum(group.count * group.attention.cached_values(tp) for group in groups) * self.kv_dtype.bits / 8

    def _weights(self, tp: int) -> Iterator[tuple[float, Precision, bool]]:
        """(values on one rank, their precision, whether they are routed experts)."""
        embeddings = self.vocab * self.hidden * (1 if self.tied_embeddings else 2)
        norms = (2 * sum(group.count for group in self.groups) + 1) * self.hidden
        yield (embeddings + (self.vision.parameters() if self.vision else 0)) / tp + norms, self.dtype, False
        for group in self.groups:
            for matrix in group.matrices(self.hidden, tp):
                count = group.count * matrix.copies * matrix.inputs * matrix.outputs
                yield count, group.precisions[matrix.role], matrix.role == "experts"
