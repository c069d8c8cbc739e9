"""What each layer of a config is made of."""

from msgspec import ValidationError

from dryserve.catalog.config import BlockPart, TextConfig
from dryserve.catalog.model import (
    Attention,
    DenseMlp,
    GroupedAttention,
    Indexer,
    LatentAttention,
    MixerKind,
    Mlp,
    MoeMlp,
    NoAttention,
    NoMlp,
    Role,
    StateMixer,
)

PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_WINDOWED = ("sliding_attention", "chunked_attention")
LAYER_TYPES = {"full_attention", "linear_attention", "deepseek_sparse_attention", *_WINDOWED, *PATTERN.values()}

_MODULES = {
    "qkv": "self_attn.q_proj",
    "latent": "self_attn.kv_b_proj",
    "out": "self_attn.o_proj",
    "mixer_in": "linear_attn.in_proj_qkv",
    "mixer_out": "linear_attn.out_proj",
    "mlp": "mlp.down_proj",
    "experts": "mlp.experts.0.down_proj",
    "shared": "mlp.shared_experts.down_proj",
}


def attention(text: TextConfig, layer: int) -> Attention:
    kind = text.layer_types[layer] if text.layer_types else ""
    heads = text.num_attention_heads
    if kind in ("mlp", "moe") or (text.block_configs and _absent(text.block_configs[layer].attention)):
        return NoAttention()
    if mixer := _mixer(text, layer, kind):
        return mixer
    if text.kv_lora_rank:
        dims = text.qk_nope_head_dim, text.qk_rope_head_dim, text.v_head_dim
        sparse = text.index_topk or 0, _indexer(text, layer)
        return LatentAttention(heads, text.q_lora_rank or 0, text.kv_lora_rank, *dims, *sparse)
    kv_heads, head_dim = text.num_key_value_heads or heads, text.head_dim or max(1, text.hidden_size // heads)
    if text.block_configs:
        kv_heads = max(1, heads // (text.block_configs[layer].attention.n_heads_in_group or 1))
    if not _is_local(text, layer):
        kv_heads, head_dim = text.num_global_key_value_heads or kv_heads, text.global_head_dim or head_dim
    return GroupedAttention(heads, kv_heads, head_dim, _window(text, layer), text.attn_output_gate, text.joint_norm)


def _absent(part: BlockPart) -> bool:
    if part.replace_with_linear and not part.no_op:
        raise ValidationError("the engines run no layer with `replace_with_linear`")
    return part.no_op


def _mixer(text: TextConfig, layer: int, kind: str) -> StateMixer | None:
    bits = 16 if text.mamba_ssm_dtype in ("bfloat16", "float16") else 32
    if kimi := text.linear_attn_config:
        if layer + 1 not in kimi.kda_layers:
            return None
        shape = kimi.num_heads, kimi.head_dim, kimi.num_heads, kimi.head_dim, kimi.short_conv_kernel_size
        return _state_mixer("kimi_delta", shape, bits)
    if kind == "mamba" or (kind == "linear_attention" and text.half_layers):
        shape = text.mamba_num_heads, text.mamba_head_dim, text.n_groups, text.ssm_state_size, text.conv_kernel
        return _state_mixer("mamba2", shape, bits)
    if kind == "linear_attention" or (not kind and (layer + 1) % text.full_attention_interval):
        values = text.linear_num_value_heads, text.linear_value_head_dim
        shape = *values, text.linear_num_key_heads, text.linear_key_head_dim, text.linear_conv_kernel_dim
        return _state_mixer("gated_delta", shape, bits)
    return None


def _state_mixer(kind: MixerKind, shape: tuple[int, int, int, int, int], bits: int) -> StateMixer:
    heads, head_dim, key_heads, key_dim, conv = shape
    return StateMixer(
        heads, kind=kind, head_dim=head_dim, key_heads=key_heads, key_dim=key_dim, conv_width=conv, state_bits=bits
    )


def _indexer(text: TextConfig, layer: int) -> Indexer | None:
    if text.indexer_types:
        reuses = text.indexer_types[layer] == "shared"
    else:
        reuses = max(layer + 1 - text.index_skip_topk_offset, 0) % text.index_topk_freq != 0
    return Indexer(text.index_n_heads, text.index_head_dim) if text.index_topk and not reuses else None


def _is_local(text: TextConfig, layer: int) -> bool:
    if text.layer_types:
        return text.layer_types[layer] in _WINDOWED
    if text.sliding_window_pattern:
        return (layer + 1) % text.sliding_window_pattern != 0
    return layer >= (text.max_window_layers or 0)


def _window(text: TextConfig, layer: int) -> int:
    # Chunked attention (Llama 4) is a window up to the first chunk's end, and reads less than one after it.
    window = text.sliding_window or text.attention_chunk_size or 0
    local = text.use_sliding_window and _is_local(text, layer)
    return window if local and window < text.max_position_embeddings else 0


def mlp(text: TextConfig, layer: int) -> Mlp:
    gated = not text.half_layers
    if text.block_configs:
        return _searched_mlp(text.block_configs[layer].ffn, text.hidden_size)
    if text.half_layers and text.layer_types and text.layer_types[layer] not in ("mlp", "moe"):
        return NoMlp()
    if not (text.num_experts and _has_experts(text, layer)):
        return DenseMlp(_width(text.intermediate_size_mlp or text.intermediate_size), gated)
    width = _width(text.moe_intermediate_size or text.intermediate_size)
    shared = text.shared_expert_intermediate_size or (text.n_shared_experts or 0) * width
    if text.enable_moe_block:
        shared = _width(text.intermediate_size)
    return MoeMlp(text.num_experts, text.num_experts_per_tok or 1, width, shared, gated, text.moe_latent_size or 0)


def _width(given: int | None) -> int:
    if not given:
        raise ValidationError("missing required field `intermediate_size`")
    return given


def _searched_mlp(part: BlockPart, hidden: int) -> Mlp:
    if _absent(part):
        return NoMlp()
    if part.ffn_mult:
        return DenseMlp(-(-int(2 * part.ffn_mult * hidden / 3) // 256) * 256)
    return DenseMlp(_width(part.intermediate_size))


def _has_experts(text: TextConfig, layer: int) -> bool:
    if text.half_layers and text.layer_types:
        return text.layer_types[layer] == "moe"
    if text.mlp_layer_types:
        return text.mlp_layer_types[layer] != "dense"
    return (
        layer >= text.first_k_dense_replace
        and layer % text.moe_layer_freq == 0
        and (layer + 1) % (text.decoder_sparse_step * text.interleave_moe_layer_step) == 0
        and layer not in (text.mlp_only_layers or ())
    )


def modules(text: TextConfig, attention: Attention, mlp: Mlp) -> dict[Role, str]:
    """For each role in a layer, the module whose precision stands for it."""
    names = _MODULES | text.modules
    found: dict[Role, str] = {}
    if isinstance(attention, StateMixer):
        found = {"qkv": names["mixer_in"], "out": names["mixer_out"]}
    elif attention.heads:
        found = {"qkv": names["latent" if isinstance(attention, LatentAttention) else "qkv"], "out": names["out"]}
    if isinstance(mlp, DenseMlp):
        found["mlp"] = names["mlp"]
    elif isinstance(mlp, MoeMlp):
        found["experts"] = names["experts"]
        if mlp.shared_width or mlp.latent:
            found["shared"] = names["shared"]
    return found
