"""The keys of a `config.json` that describe a text model."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
Count = Annotated[int, Meta(ge=0, le=1 << 24)]


class KimiLinear(Struct):
    kda_layers: list[int]  # counted from 1
    num_heads: Size
    head_dim: Size
    short_conv_kernel_size: Size = 4


class BlockPart(Struct):
    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: Size | None = None
    ffn_mult: Annotated[float, Meta(gt=0, le=1024)] | None = None
    intermediate_size: Size | None = None


class Block(Struct):
    """A layer that an architecture search shaped (Llama-Nemotron)."""

    attention: BlockPart
    ffn: BlockPart


class TextConfig(Struct, kw_only=True):
    model_type: str
    num_hidden_layers: Annotated[int, Meta(ge=1, le=2048)]
    hidden_size: Size
    num_attention_heads: Size
    vocab_size: Size
    max_position_embeddings: Annotated[int, Meta(ge=1, le=1 << 30)]
    intermediate_size: Size | None = None
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attn_output_gate: bool = False
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    original_max_position_embeddings: Size | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    layer_types: list[str] | None = None
    block_configs: list[Block] | None = None
    # Windows
    sliding_window: Count | None = None
    attention_chunk_size: Count | None = None
    use_sliding_window: bool = True
    sliding_window_pattern: Count | None = None  # every so-manyth layer sees everything
    max_window_layers: Count | None = None  # Qwen: the leading layers that see everything
    global_head_dim: Size | None = None  # Gemma 4: of the layers that see everything
    num_global_key_value_heads: Size | None = None
    # MLA and sparse attention
    kv_lora_rank: Size | None = None
    q_lora_rank: Count | None = None
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Size = 128
    index_topk: Count | None = None
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk_freq: Size = 1
    index_skip_topk_offset: Count = 2
    indexer_types: list[str] | None = None
    # Linear attention and Mamba
    full_attention_interval: Size = 1
    linear_num_value_heads: Size = 32
    linear_num_key_heads: Size = 16
    linear_value_head_dim: Size = 128
    linear_key_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    linear_attn_config: KimiLinear | None = None
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: Size = 4
    mamba_ssm_dtype: str | None = None
    # Experts
    num_experts: Count | None = None
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    moe_latent_size: Size | None = None
    intermediate_size_mlp: Size | None = None
    n_shared_experts: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    enable_moe_block: bool = False  # Gemma 4: the dense MLP runs beside the experts
    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    decoder_sparse_step: Size = 1
    interleave_moe_layer_step: Size = 1
    mlp_only_layers: list[int] | None = None
    mlp_layer_types: list[str] | None = None
    # From families.json
    half_layers: bool = False  # a layer is a mixer, attention or an MLP, and MLPs have no gate
    joint_norm: bool = False  # queries and keys are normalised over all heads
    fp32_router: bool = False
    modules: dict[str, str] = {}  # the names in quantisation configs, where they are not the usual ones
