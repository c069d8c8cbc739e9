"""From a Hugging Face `config.json` to a Model."""

from collections import Counter
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from dryserve.catalog.model import (
    Attention,
    DenseMlp,
    GroupedAttention,
    LatentAttention,
    LayerGroup,
    Mlp,
    Model,
    MoeMlp,
    Precision,
    Role,
    VisionTower,
)
from dryserve.catalog.precision import resolve_dtype, resolve_kv_dtype
from dryserve.catalog.quantization import Quantization, read_quantization
from dryserve.catalog.tables import explain, read_table
from dryserve.errors import InputError

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
Count = Annotated[int, Meta(ge=0, le=1 << 24)]

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


class _Text(Struct, kw_only=True):
    """The keys that describe the text model, in every family's spelling."""

    model_type: str
    num_hidden_layers: Annotated[int, Meta(ge=1, le=2048)]
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    vocab_size: Size
    max_position_embeddings: Annotated[int, Meta(ge=1, le=1 << 30)]
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    # Windows
    sliding_window: Count | None = None
    attention_chunk_size: Count | None = None
    use_sliding_window: bool = True
    sliding_window_pattern: Count | None = None  # every so-manyth layer sees everything
    max_window_layers: Count | None = None  # Qwen: the leading layers that see everything
    layer_types: list[str] | None = None
    # MLA
    kv_lora_rank: Size | None = None
    q_lora_rank: Count | None = None
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Size = 128
    # Experts
    num_experts: Count | None = None
    num_local_experts: Count | None = None
    n_routed_experts: Count | None = None
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    intermediate_size_mlp: Size | None = None
    n_shared_experts: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    decoder_sparse_step: Size = 1
    interleave_moe_layer_step: Size = 1
    mlp_only_layers: list[int] | None = None
    # From families.json: the names that quantisation configs know these modules by
    mlp_module: str = "mlp"
    shared_module: str = "shared_experts"


class _Vision(Struct):
    num_hidden_layers: Size | None = None
    depth: Size | None = None
    vt_num_hidden_layers: Size | None = None
    hidden_size: Size = 1024
    vt_hidden_size: Size | None = None
    intermediate_size: Size = 4096
    vt_intermediate_size: Size | None = None


class _Outer(Struct):
    architectures: list[str] | None = None
    text_config: dict[str, Any] | None = None
    vision_config: _Vision | None = None


@cache
def _families() -> dict[str, dict[str, Any]]:
    """Each known `model_type`, with the values that its configs may leave out."""
    return read_table(__file__, "families.json", dict[str, dict[str, Any]])


def describe_model(
    name: str, config: dict[str, Any], quantization: str | None = None, dtype: str = "auto", kv_dtype: str = "auto"
) -> Model:
    """The last three are the engine's flags."""
    try:
        outer = msgspec.convert(config, _Outer)
        inner = outer.text_config or {}
        text = _text_config(name, outer, config | inner)
        given = config.get("quantization_config") or inner.get("quantization_config")
        quantized = read_quantization(msgspec.convert(given or {}, dict[str, Any]), quantization, name)
        activations = resolve_dtype(dtype, text.dtype or text.torch_dtype)
        groups = _groups(text, quantized, activations)
    except msgspec.ValidationError as error:
        raise InputError(f"{name}: config.json: {explain(error)}. Use the checkpoint's own file.") from None
    return Model(
        name=name,
        family=text.model_type,
        hidden=text.hidden_size,
        vocab=text.vocab_size,
        max_length=_max_length(text),
        tied_embeddings=text.tie_word_embeddings,
        groups=groups,
        dtype=activations,
        kv_dtype=resolve_kv_dtype(kv_dtype, quantized.kv_dtype or activations),
        vision=_vision_tower(outer.vision_config) if outer.vision_config else None,
    )


def _text_config(name: str, outer: _Outer, keys: dict[str, Any]) -> _Text:
    family = str(keys.get("model_type"))
    architecture = outer.architectures[0] if outer.architectures else family
    if "model_type" not in keys:
        raise InputError(f"{name}: config.json has no model_type. Use the config of a Transformers language model.")
    if outer.architectures and not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
        raise InputError(
            f"{name} is a {architecture}. dryserve simulates only models that generate text token by token."
        )
    if family not in _families() or keys.get("index_topk"):
        raise InputError(
            f"{name} is a {architecture} ({family}), an architecture that dryserve cannot describe. "
            f"Choose a model of one of these types: {', '.join(_families())}."
        )
    text = msgspec.convert(_families()[family] | keys, _Text, strict=False)
    if unknown := set(text.layer_types or ()) - _LAYER_TYPES:
        raise InputError(f"{name} ({architecture}) has {min(unknown)} layers, which dryserve cannot describe.")
    if text.layer_types and len(text.layer_types) < text.num_hidden_layers:
        raise InputError(
            f"{name}: config.json: layer_types is shorter than num_hidden_layers. Give one for each layer."
        )
    if _experts(text) and not 0 < (text.num_experts_per_tok or 0) <= _experts(text):
        raise InputError(f"{name}: config.json: set num_experts_per_tok to between 1 and {_experts(text)}.")
    return text


def _groups(text: _Text, quantized: Quantization, dtype: Precision) -> list[LayerGroup]:
    modules: dict[Role, str] = {
        "qkv": "self_attn.kv_b_proj" if text.kv_lora_rank else "self_attn.q_proj",
        "out": "self_attn.o_proj",
        "mlp": f"{text.mlp_module}.down_proj",
        "experts": f"{text.mlp_module}.experts.0.{'w2' if text.mlp_module == 'block_sparse_moe' else 'down_proj'}",
        "shared": f"{text.mlp_module}.{text.shared_module}.down_proj",
    }
    layers: Counter[tuple[Attention, Mlp, tuple[tuple[Role, Precision], ...]]] = Counter()
    for layer in range(text.num_hidden_layers):
        mlp = _mlp(text, layer)
        roles: tuple[Role, ...] = ("qkv", "out", "mlp")
        if isinstance(mlp, MoeMlp):
            roles = ("qkv", "out", "experts", "shared") if mlp.shared_width else ("qkv", "out", "experts")
        precisions = tuple((role, quantized.precision(layer, modules[role]) or dtype) for role in roles)
        layers[_attention(text, layer), mlp, precisions] += 1
    return [
        LayerGroup(count, attention, mlp, {"router": dtype, **dict(precisions)})
        for (attention, mlp, precisions), count in layers.items()
    ]


def _attention(text: _Text, layer: int) -> Attention:
    heads = text.num_attention_heads
    if text.kv_lora_rank:
        dims = text.qk_nope_head_dim, text.qk_rope_head_dim, text.v_head_dim
        return LatentAttention(heads, text.q_lora_rank or 0, text.kv_lora_rank, *dims)
    head_dim = text.head_dim or max(1, text.hidden_size // heads)
    return GroupedAttention(heads, text.num_key_value_heads or heads, head_dim, _window(text, layer))


def _window(text: _Text, layer: int) -> int:
    if text.layer_types:
        local = text.layer_types[layer] != "full_attention"
    elif text.sliding_window_pattern:
        local = (layer + 1) % text.sliding_window_pattern != 0
    else:
        local = layer >= (text.max_window_layers or 0)
    # Chunked attention (Llama 4) is a window up to the first chunk's end, and reads less than one after it.
    window = text.sliding_window or text.attention_chunk_size or 0
    return window if local and text.use_sliding_window and window < text.max_position_embeddings else 0


def _experts(text: _Text) -> int:
    return text.num_experts or text.num_local_experts or text.n_routed_experts or 0


def _mlp(text: _Text, layer: int) -> Mlp:
    sparse = (
        layer >= text.first_k_dense_replace
        and layer % text.moe_layer_freq == 0
        and (layer + 1) % (text.decoder_sparse_step * text.interleave_moe_layer_step) == 0
        and layer not in (text.mlp_only_layers or ())
    )
    if not (sparse and _experts(text)):
        return DenseMlp(text.intermediate_size_mlp or text.intermediate_size)
    width = text.moe_intermediate_size or text.intermediate_size
    shared = text.shared_expert_intermediate_size or (text.n_shared_experts or 0) * width
    return MoeMlp(_experts(text), text.num_experts_per_tok or 1, width, shared)


def _max_length(text: _Text) -> int:
    """Linear and dynamic RoPE scaling stretch the stated length. With other kinds it is stretched already."""
    rope = text.rope_scaling or text.rope_parameters or {}
    factor = rope.get("factor")
    stretches = rope.get("rope_type", rope.get("type")) in ("linear", "dynamic") and text.model_type != "gemma3_text"
    if stretches and isinstance(factor, int | float) and 1 < factor < 1024:
        return int(text.max_position_embeddings * factor)
    return text.max_position_embeddings


def _vision_tower(vision: _Vision) -> VisionTower:
    return VisionTower(
        vision.num_hidden_layers or vision.depth or vision.vt_num_hidden_layers or 24,
        vision.vt_hidden_size or vision.hidden_size,
        vision.vt_intermediate_size or vision.intermediate_size,
    )
