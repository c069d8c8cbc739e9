"""A model as groups of identical layers, each with a kind of attention, a kind of MLP and precisions.

Every kind of attention gives its `matrices`, the `cached_values` of a key, `pair_flops` and `context_flops`; they are 0
where it has no keys. Sparse attention also has an `indexer`, and a `StateMixer` has costs for a token and a request.
All figures are for one layer on one rank.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

Role = Literal["qkv", "out", "mlp", "experts", "shared", "router"]
MixerKind = Literal["mamba2", "gated_delta", "kimi_delta"]
Resizing = Literal["", "square", "rounded", "filled", "padded", "rows", "fitting-tiles", "closest-tiles"]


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
    output_gate: bool = False  # as wide as the queries, and projected with them
    joint_norm: bool = False  # whether queries and keys are normalised over all heads, and so over all ranks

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
        queries = 2 * width if self.output_gate else width
        return [Matrix("qkv", hidden, queries + self.cached_values(tp)), Matrix("out", width, hidden)]


class Indexer(Struct, frozen=True):
    """Picks the keys of sparse attention. It scores the whole context for each query, and every rank runs it all."""

    heads: int
    head_dim: int

    def key_bytes(self) -> float:
        """Cached for a token, and read for a step: 8 bits a value whatever the KV cache's type, and a scale."""
        return self.head_dim * (1 + 4 / 128)

    def pair_flops(self) -> float:
        """For one query against one key, in FP8. Each pair also leaves a 32-bit score that the top-k kernel reads."""
        return 2 * self.heads * self.head_dim


class LatentAttention(Struct, frozen=True):
    """MLA. Every rank caches the whole latent; a decode attends to it directly, and a prefill expands it first.

    With a `window` it is sparse: each query attends to that many keys of its own, and a prefill too attends to the
    latent directly. Every key stays cached. A sparse layer with no `indexer` reuses an earlier layer's choice.
    """

    heads: int
    q_rank: int  # 0 where queries are not compressed
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    window: int = 0
    indexer: Indexer | None = None

    def cached_values(self, tp: int) -> int:
        return self.kv_rank + self.rope_dim

    def pair_flops(self, tp: int, decoding: bool) -> float:
        width = 2 * self.kv_rank if decoding or self.window else self.nope_dim + self.value_dim
        return 2 * self.heads / tp * (width + self.rope_dim)

    def context_flops(self, tp: int) -> float:
        return 0 if self.window else 2 * self.kv_rank * self.heads / tp * (self.nope_dim + self.value_dim)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        heads = self.heads / tp
        own = [
            Matrix("qkv", hidden, self.q_rank + self.cached_values(tp)),
            Matrix("qkv", self.q_rank or hidden, heads * (self.nope_dim + self.rope_dim)),
            Matrix("qkv", self.kv_rank, heads * (self.nope_dim + self.value_dim)),
            Matrix("out", heads * self.value_dim, hidden),
        ]
        if index := self.indexer:
            own.append(Matrix("qkv", self.q_rank or hidden, index.heads * index.head_dim))
            own.append(Matrix("qkv", hidden, index.head_dim + index.heads))
        return own


class NoAttention(Struct, frozen=True):
    """Of a layer that is only an MLP."""

    heads: int = 0
    window: int = 0

    def cached_values(self, tp: int) -> int:
        return 0

    def pair_flops(self, tp: int, decoding: bool) -> float:
        return 0

    def context_flops(self, tp: int) -> float:
        return 0

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return []


class StateMixer(NoAttention, frozen=True, kw_only=True):
    """Mamba-2 and linear attention: a state of fixed size for each request, and no cost that grows with the context.

    Each of `heads` keeps a matrix of `key_dim` by `head_dim`. To Mamba, `key_heads` are groups and `key_dim` is
    the state size.
    """

    kind: MixerKind
    head_dim: int
    key_heads: int
    key_dim: int
    conv_width: int = 4
    state_bits: int = 16

    def state_bytes(self, tp: int) -> float:
        """Of one request. Each step reads it and writes it back, once for each request in the batch."""
        matrices = self.heads / tp * self.head_dim * self.key_dim
        return matrices * self.state_bits / 8 + 2 * (self.conv_width - 1) * self.conv_channels(tp)

    def conv_channels(self, tp: int) -> float:
        """A token's queries, keys and values, which pass through a short convolution before the scan."""
        return self.heads / tp * self.head_dim + 2 * max(1, self.key_heads // tp) * self.key_dim

    def token_flops(self, tp: int, decoding: bool) -> float:
        """To update the state and read it; a delta rule reads it twice. A prefill also attends within its chunks."""
        passes, chunk = (2, 128) if self.kind == "mamba2" else (3, 64)
        within = 0 if decoding else (passes - 1) * chunk * (self.key_dim + self.head_dim)
        return 2 * self.heads / tp * (passes * self.key_dim * self.head_dim + within)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        heads = self.heads / tp
        width = heads * self.head_dim
        out = Matrix("out", width, hidden)
        if self.kind == "kimi_delta":  # its decay and its output gate are of low rank
            first = Matrix("qkv", hidden, self.conv_channels(tp) + heads + 2 * self.head_dim)
            return [first, Matrix("qkv", self.head_dim, 2 * width), out]
        rates = heads if self.kind == "mamba2" else 2 * heads
        return [Matrix("qkv", hidden, self.conv_channels(tp) + width + rates), out]


class NoMlp(Struct, frozen=True):
    """Of a layer that is only attention or a mixer."""

    def active_width(self) -> int:
        return 0

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return []


class DenseMlp(Struct, frozen=True):
    width: int
    gated: bool = True

    def active_width(self) -> int:
        return self.width

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return _up_and_down("mlp", hidden, self.width / tp, self.gated)


class MoeMlp(Struct, frozen=True):
    experts: int
    active: int
    width: int
    shared_width: int = 0
    gated: bool = True
    latent: int = 0  # where routed experts work on a projection narrower than the hidden state

    def active_width(self) -> int:
        return self.active * self.width + self.shared_width

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        routed = _up_and_down("experts", self.latent or hidden, self.width / tp, self.gated, self.experts, self.active)
        shared = _up_and_down("shared", hidden, self.shared_width / tp, self.gated) if self.shared_width else []
        if self.latent:
            shared += _up_and_down("shared", hidden, self.latent, gated=False)
        return [Matrix("router", hidden, self.experts), *routed, *shared]


def _up_and_down(role: Role, hidden: int, width: float, gated: bool, copies: int = 1, active: int = 1) -> list[Matrix]:
    up = Matrix(role, hidden, 2 * width if gated else width, copies, active)
    return [up, Matrix(role, width, hidden, copies, active)]


Attention = GroupedAttention | LatentAttention | StateMixer | NoAttention
Mlp = DenseMlp | MoeMlp | NoMlp


class LayerGroup(Struct, frozen=True):
    count: int
    attention: Attention
    mlp: Mlp
    precisions: dict[Role, Precision]

    @property
    def blocks(self) -> int:
        """How many of attention and MLP a layer has. Each has a norm before it and an all-reduce after it."""
        return bool(self.attention.heads) + (not isinstance(self.mlp, NoMlp))

    @property
    def indexer(self) -> Indexer | None:
        return self.attention.indexer if isinstance(self.attention, LatentAttention) else None

    @property
    def slides(self) -> bool:
        """Whether keys outside the window may leave the cache."""
        return isinstance(self.attention, GroupedAttention) and self.attention.window > 0

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return self.attention.matrices(hidden, tp) + self.mlp.matrices(hidden, tp)


class VisionTower(Struct, frozen=True):
    """An image encoder, with the way in which its processor resizes images."""

    layers: int
    hidden: int
    width: int
    heads: int = 16
    gated: bool = False
    window: int = 0  # the patches that attend to each other, in all but `whole_layers`
    whole_layers: int = 0
    patch: int = 14  # in pixels
    merge: int = 1  # a square of so many patches each way makes one token
    outputs: int = 1  # embeddings for each token; Qwen3-VL feeds some to deeper layers
    resizing: Resizing = ""  # empty where it is not known
    side: int = 0  # in pixels: of a square image or a tile, or the longest
    least: float = 0  # tokens of an image
    most: float = 0  # tokens, or tiles
    markers: int = 0  # tokens that stand with any image
    splits: bool = True  # whether a chunk of a prompt may end inside an image

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    def parameters(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + (3 if self.gated else 2) * self.width)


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
    order: tuple[int, ...] = ()  # the group of each layer
    short_length: int = 0  # under LongRoPE, the length before it was stretched

    @property
    def window(self) -> int:
        """The most keys that a query attends to in the layers that have a limit: sliding or sparse, never both."""
        return max(group.attention.window for group in self.groups)

    @property
    def latent(self) -> bool:
        return any(isinstance(group.attention, LatentAttention) for group in self.groups)

    @property
    def routing(self) -> tuple[int, int, int]:
        """The layers that have experts, the experts in each, and how many of those a token takes."""
        routed = [(group.count, group.mlp) for group in self.groups if isinstance(group.mlp, MoeMlp)]
        if not routed:
            return 0, 0, 0
        mlp = routed[0][1]
        return sum(count for count, _ in routed), mlp.experts, min(mlp.active, mlp.experts)

    @property
    def sliding_window(self) -> int:
        return self.window if any(group.slides for group in self.groups) else 0

    @property
    def sparse(self) -> bool:
        return any(group.indexer for group in self.groups)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(group.mlp, MoeMlp) for group in self.groups)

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
        attending = [group for group in self.groups if group.attention.heads]
        attention = {group.precisions[role].name for group in attending for role in ("qkv", "out")}
        others = " and ".join(sorted(attention - {main}))
        return f"{main}, {'some ' if main in attention else ''}attention in {others}" if others else main

    def kv_bytes(self, tp: int, windowed: bool) -> float:
        """What is cached for one token on one rank, over the layers with a sliding window or over the others."""
        return sum(group.count * self.key_bytes(group, tp) for group in self.groups if group.slides == windowed)

    def key_bytes(self, group: LayerGroup, tp: int) -> float:
        """What one layer caches for a token on one rank, its indexer's key included."""
        size = group.attention.cached_values(tp) * self.kv_dtype.bits / 8
        return size + group.indexer.key_bytes() if group.indexer else size

    def state_bytes(self, tp: int) -> float:
        """What one request holds on one rank, however long it is."""
        kinds = ((group.count, group.attention) for group in self.groups)
        return sum(count * kind.state_bytes(tp) for count, kind in kinds if isinstance(kind, StateMixer))

    def layer_bytes(self, group: LayerGroup, tp: int, attention_tp: int, expert_split: int) -> float:
        """The weights of one layer on one rank."""
        total = group.blocks * self.hidden * self.dtype.bits
        for matrix in group.attention.matrices(self.hidden, attention_tp) + group.mlp.matrices(self.hidden, tp):
            copies = matrix.copies / expert_split if matrix.role == "experts" else matrix.copies
            total += copies * matrix.inputs * matrix.outputs * group.precisions[matrix.role].bits
        return total / 8

    def _weights(self, tp: int) -> Iterator[tuple[float, Precision, bool]]:
        """(values on one rank, their precision, whether they are routed experts)."""
        embeddings = self.vocab * self.hidden * (1 if self.tied_embeddings else 2)
        norms = (sum(group.count * group.blocks for group in self.groups) + 1) * self.hidden
        yield (embeddings + (self.vision.parameters() if self.vision else 0)) / tp + norms, self.dtype, False
        for group in self.groups:
            for matrix in group.matrices(self.hidden, tp):
                count = group.count * matrix.copies * matrix.inputs * matrix.outputs
                yield count, group.precisions[matrix.role], matrix.role == "experts"
