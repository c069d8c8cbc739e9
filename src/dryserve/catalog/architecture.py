"""From a Hugging Face `config.json` to a Model."""

from collections import Counter
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from dryserve.catalog import layers
from dryserve.catalog.config import TextConfig
from dryserve.catalog.model import LayerGroup, Model, Precision
from dryserve.catalog.precision import FP32, resolve_dtype, resolve_kv_dtype
from dryserve.catalog.quantization import Quantization, read_quantization
from dryserve.catalog.tables import explain, read_table
from dryserve.catalog.towers import vision_tower
from dryserve.errors import InputError

# Keys that, if set, add parts to a known family that dryserve cannot describe.
_UNKNOWN_PARTS = ("num_kv_shared_layers", "hidden_size_per_layer_input", "attn_res_block_size", "dsa_config")
_SPELLINGS = {
    "num_experts_per_tok": ("num_experts_per_token", "top_k_experts"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "n_shared_experts": ("num_shared_experts",),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size",),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "head_dim": ("attention_head_dim",),
    "max_position_embeddings": ("model_max_length",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "layer_types": ("layers_block_type",),
}


class _Outer(Struct):
    architectures: list[str] | None = None
    text_config: dict[str, Any] | None = None
    llm_config: dict[str, Any] | None = None  # InternVL's name for it
    vision_config: dict[str, Any] | None = None
    audio_config: dict[str, Any] | None = None


@cache
def _families() -> dict[str, dict[str, Any]]:
    """Each known `model_type`, with the values that its configs may leave out."""
    return read_table(__file__, "families.json", dict[str, dict[str, Any]])


def describe_model(
    name: str,
    config: dict[str, Any],
    quantization: str | None = None,
    dtype: str = "auto",
    kv_dtype: str = "auto",
    state_dtype: str | None = None,
) -> Model:
    """The last four are the engine's flags."""
    try:
        outer = msgspec.convert(config, _Outer)
        inner = outer.text_config or outer.llm_config or {}
        text = _text_config(name, outer, config | inner)
        text.mamba_ssm_dtype = state_dtype or text.mamba_ssm_dtype
        given = config.get("quantization_config") or inner.get("quantization_config")
        quantized = read_quantization(msgspec.convert(given or {}, dict[str, Any]), quantization, name)
        activations = resolve_dtype(dtype, text.dtype or text.torch_dtype)
        groups, order = _groups(text, quantized, activations)
        bidirectional = (config | inner).get("use_bidirectional_attention") == "vision"
        vision = vision_tower(config, text.model_type, bidirectional) if outer.vision_config else None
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
        order=order,
        dtype=activations,
        kv_dtype=resolve_kv_dtype(kv_dtype, quantized.kv_dtype or activations),
        vision=vision,
        short_length=(text.original_max_position_embeddings or 0) if _rope(text)[0] in ("longrope", "su") else 0,
    )


def _text_config(name: str, outer: _Outer, keys: dict[str, Any]) -> TextConfig:
    family = str(keys.get("model_type"))
    architecture = outer.architectures[0] if outer.architectures else family
    if "model_type" not in keys:
        raise InputError(f"{name}: config.json has no model_type. Use the config of a Transformers language model.")
    if outer.architectures and not architecture.endswith(("ForCausalLM", "ForConditionalGeneration", "VLChatModel")):
        raise InputError(
            f"{name} is a {architecture}. dryserve simulates only models that generate text token by token."
        )
    if outer.audio_config and not outer.vision_config:
        raise InputError(f"{name} is a {architecture}, an audio model. dryserve simulates only text and images.")
    if family not in _families() or (keys.get("index_topk") and not keys.get("kv_lora_rank")):
        raise InputError(
            f"{name} is a {architecture} ({family}), an architecture that dryserve cannot describe. "
            f"Choose a model of one of these types: {', '.join(_families())}."
        )
    if parts := [key for key in _UNKNOWN_PARTS if keys.get(key)]:
        raise InputError(f"{name} is a {architecture} with {parts[0]}, which dryserve cannot describe.")
    text = msgspec.convert(_families()[family] | _one_spelling(keys), TextConfig, strict=False)
    if unknown := set(text.layer_types or ()) - layers.LAYER_TYPES:
        raise InputError(f"{name} ({architecture}) has {min(unknown)} layers, which dryserve cannot describe.")
    for key in ("layer_types", "block_configs", "mlp_layer_types", "indexer_types"):
        if 0 < len(getattr(text, key) or ()) < text.num_hidden_layers:
            raise InputError(f"{name}: config.json: {key} is shorter than num_hidden_layers. Give one for each layer.")
    if text.num_experts and not 0 < (text.num_experts_per_tok or 0) <= text.num_experts:
        raise InputError(f"{name}: config.json: set num_experts_per_tok to between 1 and {text.num_experts}.")
    return text


def _one_spelling(keys: dict[str, Any]) -> dict[str, Any]:
    keys = dict(keys)
    for name, others in _SPELLINGS.items():
        for other in others:
            if keys.get(name) is None and keys.get(other) is not None:
                keys[name] = keys[other]
    if keys["model_type"] == "nemotron_h":
        if isinstance(pattern := keys.get("hybrid_override_pattern"), str):
            keys["layer_types"] = [layers.PATTERN.get(sign, sign) for sign in pattern[:4096]]
        if not isinstance(keys.get("layer_types"), list):
            raise msgspec.ValidationError("missing required field `hybrid_override_pattern`")
        keys.setdefault("num_hidden_layers", len(keys["layer_types"]))
    return keys


def _groups(text: TextConfig, quantized: Quantization, dtype: Precision) -> tuple[list[LayerGroup], tuple[int, ...]]:
    described = []
    for layer in range(text.num_hidden_layers):
        attention, mlp = layers.attention(text, layer), layers.mlp(text, layer)
        modules = layers.modules(text, attention, mlp).items()
        precisions = tuple((role, quantized.precision(layer, module) or dtype) for role, module in modules)
        described.append((attention, mlp, precisions))
    counts = Counter(described)
    if not any(attention.cached_values(1) for attention, _, _ in counts):
        raise msgspec.ValidationError("no layer has attention with a KV cache")
    groups = [
        LayerGroup(count, attention, mlp, {"router": FP32 if text.fp32_router else dtype, **dict(precisions)})
        for (attention, mlp, precisions), count in counts.items()
    ]
    places = {kind: place for place, kind in enumerate(counts)}
    return groups, tuple(places[kind] for kind in described)


def _rope(text: TextConfig) -> tuple[Any, Any]:
    """The kind of its scaling, and the factor."""
    rope = text.rope_scaling or text.rope_parameters or {}
    return rope.get("rope_type", rope.get("type")), rope.get("factor")


def _max_length(text: TextConfig) -> int:
    """Linear and dynamic RoPE scaling stretch the stated length. With other kinds it is stretched already."""
    kind, factor = _rope(text)
    stretches = kind in ("linear", "dynamic") and text.model_type != "gemma3_text"
    if stretches and isinstance(factor, int | float) and 1 < factor < 1024:
        return int(text.max_position_embeddings * factor)
    return text.max_position_embeddings
