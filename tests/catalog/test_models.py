import csv
from pathlib import Path

import pytest
from msgspec import structs

from dryserve.catalog.architecture import describe_model
from dryserve.catalog.sources import built_in_models, find_config
from dryserve.errors import InputError

CONFIGS = Path(__file__).parents[3] / "shared" / "accuracy" / "models"
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "max_position_embeddings": 512,
}
MOE = TINY | {"model_type": "deepseek_v3", "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
MOE |= {"first_k_dense_replace": 1}


def built_in(name, **flags):
    return describe_model(*find_config(name), **flags)


def precisions(config, **flags):
    groups = describe_model("tiny", config, **flags).groups
    return [{role: p.name for role, p in group.precisions.items() if p.bits < 16} for group in groups]


def test_a_model_small_enough_to_count():
    model = describe_model("tiny", TINY)
    layer = 64 * (64 + 32 + 32) + 64 * 64 + 3 * 64 * 128 + 2 * 64
    assert model.parameters() == 2 * layer + 2 * 100 * 64 + 64
    assert model.weight_bytes() == 2 * model.parameters()
    assert [model.kv_bytes(tp, windowed=False) for tp in (1, 2, 4)] == [256, 128, 128]


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Llama-3.1-8B-Instruct", 8.03),
        ("Llama-3.3-70B-Instruct", 70.55),
        ("Llama-3.2-1B", 1.236),
        ("Llama-4-Scout-17B-16E-Instruct", 108.6),
        ("Qwen2.5-72B-Instruct", 72.7),
        ("Qwen3-8B", 8.19),
        ("Qwen3-30B-A3B", 30.5),
        ("Qwen3-235B-A22B", 235),
        ("Mixtral-8x7B-v0.1", 46.7),
        ("DeepSeek-V2-Lite", 15.7),
        ("DeepSeek-R1", 671),
        ("Kimi-K2-Instruct", 1026),
        ("GLM-4.5-Air", 106.8),
        ("MiniMax-M2.5", 228.7),
        ("gemma-2-9b-it", 9.24),
        ("gemma-3-27b-it", 27.4),
        ("gpt-oss-120b", 116.8),
        ("Qwen3-Next-80B-A3B-Instruct", 79.7),
        ("Qwen3.5-397B-A17B", 397),
        ("Kimi-Linear-48B-A3B-Instruct", 49.1),
        ("GLM-5", 744),
        ("Nemotron-H-56B-Base-8K", 56.3),
        ("NVIDIA-Nemotron-Nano-9B-v2", 8.89),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31.6),
        ("NVIDIA-Nemotron-3-Super-120B-A12B-BF16", 120.6),
    ],
)
def test_parameter_counts_are_the_published_ones(name, billions):
    assert built_in(name).parameters() / 1e9 == pytest.approx(billions, rel=0.002)


def test_every_built_in_name_finds_itself():
    assert [built_in(name.upper().replace("-", "_")).name for name in built_in_models()] == built_in_models()


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="the published configs are in ../shared, which is absent")
def test_built_in_models_equal_their_published_configs():
    with open(CONFIGS / "index.csv") as file:
        rows = [
            row for row in csv.DictReader(file) if row["match"] == "same_name" and row["model"] in built_in_models()
        ]
    assert len(rows) > 15
    for row in rows:
        published = built_in(str((CONFIGS / row["config"]).parent))
        model = built_in(row["model"])
        assert structs.replace(published, name=model.name, family=model.family, vision=model.vision) == model


def test_sparse_attention_keeps_every_key_and_an_index():
    model = built_in("DeepSeek-V3.2")
    assert (model.window, model.sliding_window, model.kv_bytes(8, windowed=True)) == (2048, 0, 0)
    assert model.kv_bytes(8, windowed=False) == 61 * (576 * 2 + 132)
    assert sum(group.count for group in built_in("GLM-5.2").groups if group.indexer) == 21


def test_a_state_is_held_for_each_request():
    model = built_in("Qwen3.5-27B")
    assert model.order[:4] == (0, 0, 0, 1)
    assert model.kv_bytes(1, windowed=False) == 16 * 2 * 4 * 256 * 2
    assert model.state_bytes(1) == 2 * model.state_bytes(2) == 48 * (48 * 128 * 128 * 4 + 3 * 80 * 128 * 2)


def test_layers_of_one_part_and_their_precisions():
    config = MOE | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-E", "num_hidden_layers": 4}
    config["quantization_config"] = {"quant_algo": "FP8", "exclude_modules": ["backbone.layers.0.mixer.in_proj"]}
    groups = describe_model("tiny", config).groups
    assert [group.blocks for group in groups] == [1, 1, 1, 1]
    assert [(matrix.inputs, matrix.outputs) for matrix in groups[2].matrices(64, 1)] == [(64, 128), (128, 64)]
    assert [set(found) for found in precisions(config)] == [{"out"}, {"qkv", "out"}, {"mlp"}, {"experts", "shared"}]


def test_searched_layers_differ_in_width_and_may_lack_attention():
    blocks = [
        {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 7}},
        {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1}},
    ]
    first, second = describe_model("tiny", TINY | {"model_type": "nemotron-nas", "block_configs": blocks}).groups
    assert (first.attention.kv_heads, first.mlp.width, second.blocks, second.mlp.width) == (1, 512, 1, 256)


@pytest.mark.parametrize(("file", "kind"), [("modules.json", "an embedding"), ("model_index.json", "a diffusion")])
def test_other_kinds_of_model_are_named(tmp_path, file, kind):
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=kind):
        find_config(str(tmp_path))
    with pytest.raises(InputError, match="embedding or ranking"):
        find_config("Qwen/Qwen3-Embedding-8B")


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="the published configs are in ../shared, which is absent")
def test_every_published_config_loads():
    assert all(built_in(str(path.parent)).parameters() > 6e9 for path in CONFIGS.glob("*/config.json"))


def test_mla_caches_one_latent_on_every_rank():
    model = built_in("DeepSeek-V3")
    assert model.kv_bytes(1, windowed=False) == model.kv_bytes(8, windowed=False) == 61 * 576 * 2


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({"model_type": "mistral", "sliding_window": 64}, [(2, 64)]),
        ({"model_type": "qwen2", "sliding_window": 64}, [(2, 0)]),
        (
            {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1},
            [(1, 0), (1, 64)],
        ),
        ({"model_type": "gemma3_text", "sliding_window": 64, "num_hidden_layers": 12}, [(10, 64), (2, 0)]),
        ({"sliding_window": 64, "layer_types": ["full_attention", "sliding_attention"]}, [(1, 0), (1, 64)]),
    ],
)
def test_windows(keys, layers):
    assert [(group.count, group.attention.window) for group in describe_model("tiny", TINY | keys).groups] == layers


def test_a_nested_text_config_and_its_vision_tower():
    vision = {"depth": 2, "hidden_size": 8, "intermediate_size": 16}
    model = describe_model("tiny", {"model_type": "mistral3", "text_config": TINY, "vision_config": vision})
    assert model.parameters() == describe_model("tiny", TINY).parameters() + 2 * (4 * 8 * 8 + 2 * 8 * 16)


@pytest.mark.parametrize(("kind", "length"), [("linear", 2048), ("yarn", 512), ("llama3", 512)])
def test_rope_scaling(kind, length):
    assert describe_model("tiny", TINY | {"rope_scaling": {"rope_type": kind, "factor": 4}}).max_length == length


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "jamba", "architectures": ["JambaForCausalLM"]}, "JambaForCausalLM"),
        ({"model_type": "nemotron_h"}, "hybrid_override_pattern"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-"}, "no layer has attention"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"architectures": ["VoxtralForConditionalGeneration"], "audio_config": {"d_model": 8}}, "an audio model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ({"index_topk": 2048}, "cannot describe"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_experts": 4}, "num_experts_per_tok"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes.*--quantization"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "config.json"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:(?:.|.|.)*[!?]"]}}, "timed out"),
        ({"quantization_config": "fp8"}, "config.json"),
    ],
)
def test_what_cannot_be_described_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        describe_model("tiny", TINY | keys)


@pytest.mark.parametrize(
    "excluded",
    [
        {"modules_to_not_convert": ["self_attn", "gate", "lm_head"]},
        {"modules_to_not_convert": ["model.layers.*.self_attn"]},
        {"ignore": ["re:.*self_attn.*", "re:.*mlp.gate$"]},
        {"exclude_modules": ["language_model.model.layers.0.self_attn*", "model.language_model.layers.1.self_attn*"]},
        {"ignored_layers": ["q_proj", "o_proj", "vision_tower.layers.0.mlp", "model.layers.10.mlp"]},
    ],
)
def test_excluded_modules_stay_in_16_bits(excluded):
    config = MOE | {"quantization_config": {"quant_method": "fp8", **excluded}}
    assert precisions(config) == [{"mlp": "fp8"}, {"experts": "fp8", "shared": "fp8"}]
    assert describe_model("tiny", config).precision() == "fp8, attention in bf16"


def test_one_excluded_layer_forms_its_own_group():
    config = TINY | {"quantization_config": {"quant_method": "awq", "modules_to_not_convert": ["model.layers.0."]}}
    assert precisions(config) == [{}, {"qkv": "int4", "out": "int4", "mlp": "int4"}]


def test_mixed_precisions():
    layers = {
        f"model.layers.{layer}.mlp.down_proj": {"quant_algo": algo} for layer, algo in enumerate(["FP8", "NVFP4"])
    }
    config = TINY | {"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    assert precisions(config) == [{"mlp": "fp8"}, {"mlp": "nvfp4"}]


def test_the_flag_overrides_the_config():
    assert built_in("DeepSeek-R1", quantization="modelopt_fp4").precision() == "nvfp4"
    assert built_in("Qwen3-8B", quantization="awq").precision() == "int4"
    assert precisions(MOE, quantization="mxfp4") == [{}, {"experts": "mxfp4"}]
    with pytest.raises(InputError, match="--quantization gguf is not modelled"):
        built_in("Qwen3-8B", quantization="gguf")


def test_a_flag_that_repeats_the_config_keeps_its_details():
    config = TINY | {"quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 32}}
    assert describe_model("tiny", config, "gptq_marlin") == describe_model("tiny", config)
    name = "nvidia/Llama-3.3-70B-Instruct-FP4"
    assert built_in(name, quantization="modelopt") == built_in(name)


def test_dtypes():
    assert describe_model("tiny", TINY | {"torch_dtype": "float32"}).dtype.bits == 16
    assert describe_model("tiny", TINY, dtype="float32").kv_dtype.bits == 32
    assert describe_model("tiny", TINY, kv_dtype="fp8_e4m3").kv_dtype.name == "fp8"
    assert built_in("nvidia/Llama-3.1-8B-Instruct-FP8").kv_dtype.name == "fp8"
