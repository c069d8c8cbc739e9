"""The modelled flags of speculation, adapters and images."""

from typing import Any

from dryserve.scenario.modelled import ANY, Flags, Keys, Where

# vLLM tells these methods by the drafter's name.
DRAFTERS = Where(lambda name: not any(word in str(name).lower() for word in ("dflash", "dspark")))
_METHODS = {
    "vllm": {
        "eagle": "eagle",
        "eagle3": "eagle3",
        "draft_model": "draft-model",
        "ngram": "ngram",
        "ngram_gpu": "ngram",
    },
    "sglang": {"eagle": "eagle", "nextn": "eagle", "eagle3": "eagle3", "standalone": "draft-model", "ngram": "ngram"},
}


def speculation_method(engine: str, written: object) -> Any:
    """dryserve's name for it, or None if it is not modelled."""
    name = str(written).lower().strip("[]")
    return "mtp" if engine == "vllm" and name.endswith("mtp") else _METHODS[engine].get(name)


def _methods(engine: str) -> Where:
    return Where(lambda written: speculation_method(engine, written))


_SPECULATIVE_CONFIG = Keys(
    """code_revision draft_load_config draft_tensor_parallel_size enforce_eager kv_cache_dtype
    num_speculative_tokens prompt_lookup_max prompt_lookup_min quantization revision synthetic_acceptance_length
    synthetic_acceptance_rates""",
    method=_methods("vllm"),
    model=DRAFTERS,
    rejection_sample_method=("standard", "synthetic"),
    draft_sample_method=("greedy",),
    disable_padded_drafter_batch=(False,),
    parallel_drafting=(False,),
)
_IMAGE_SIZES = "longest_edge max_dynamic_patch max_patches max_pixels max_soft_tokens min_pixels shortest_edge size"

FEATURE_FLAGS: dict[str, Flags] = {
    "vllm": {
        "disable_chunked_mm_input": ANY,
        "enable_lora": ANY,
        "language_model_only": ANY,
        "limit_mm_per_prompt": ANY,
        "lora_modules": ANY,
        "lora_target_modules": ANY,
        "max_cpu_loras": ANY,
        "max_lora_rank": ANY,
        "max_loras": ANY,
        "mm_encoder_tp_mode": ANY,
        "mm_processor_cache_gb": ANY,
        "mm_processor_kwargs": Keys(_IMAGE_SIZES),
        "skip_mm_profiling": ANY,
        "spec_method": _methods("vllm"),
        "spec_model": DRAFTERS,
        "spec_tokens": ANY,
        "speculative_config": _SPECULATIVE_CONFIG,
        "speculative_draft_tensor_parallel_size": ANY,
        "structured_outputs_config": ANY,
    },
    "sglang": {
        "enable_lora": ANY,
        "enable_multimodal": ANY,
        "grammar_backend": ("llguidance", "outlines", "xgrammar"),
        "language_model_only": ANY,
        "limit_mm_data_per_request": ANY,
        "lora_eviction_policy": ANY,
        "lora_paths": ANY,
        "lora_target_modules": ANY,
        "max_loaded_loras": ANY,
        "max_lora_rank": ANY,
        "max_loras_per_batch": ANY,
        "mm_enable_dp_encoder": ANY,
        "mm_processor_worker_num": ANY,
        "mm_process_config": Keys("audio video", image=Keys(_IMAGE_SIZES)),
        "speculative_algorithm": _methods("sglang"),
        "speculative_draft_kv_cache_dtype": ANY,
        "speculative_draft_model_path": ANY,
        "speculative_draft_model_quantization": ANY,
        "speculative_draft_model_revision": ANY,
        "speculative_eagle_topk": ANY,
        "speculative_num_draft_tokens": ANY,
        "speculative_num_steps": ANY,
    },
}
