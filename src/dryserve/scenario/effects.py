"""What dryserve makes of each flag and variable: modelled, without effect on speed, or (if unlisted) not modelled."""

from collections.abc import Container
from typing import Any

from dryserve.scenario import connectors
from dryserve.scenario.cost_flags import COST_FLAGS
from dryserve.scenario.feature_flags import FEATURE_FLAGS
from dryserve.scenario.modelled import ANY, Between, Flags, Where

COUNT = Between(1, 2**40)
SHARE = Between(1e-6, 1)
LIMIT = Between(0, 2**40)

# To model a flag, add a line: ANY value, a range, or a tuple of the only values that are modelled.
# These are also handed to the real scheduler. Given a field in the engine's settings, one reaches the fast one too.
SCHEDULING: dict[str, Flags] = {
    "vllm": {
        "performance_mode": ANY,
        "async_scheduling": ANY,
        "enable_chunked_prefill": ANY,
        "enable_prefix_caching": ANY,
        "long_prefill_token_threshold": LIMIT,
        "long_prefill_token_threshold_adaptive": ANY,
        "max_num_active_seqs": COUNT,
        "max_num_batched_tokens": COUNT,
        "max_num_queued_reqs": LIMIT,
        "max_num_queued_tokens": LIMIT,
        "max_num_scheduled_tokens": COUNT,
        "max_num_seqs": COUNT,
        "pipeline_parallel_size": Between(1, 64),
        "prefill_schedule_interval": COUNT,
        "scheduler_reserve_full_isl": ANY,
        "scheduling_policy": ANY,
        "stream_interval": COUNT,
        "watermark": Between(0, 1 - 1e-9),
    },
    "sglang": {
        "chunked_prefill_size": Between(-(2**40), 2**40),
        "disable_overlap_schedule": ANY,
        "disable_priority_preemption": ANY,
        "disable_radix_cache": ANY,
        "enable_hierarchical_cache": ANY,
        "enable_mixed_chunk": ANY,
        "enable_priority_scheduling": ANY,
        "hicache_storage_prefetch_policy": ANY,
        "hicache_storage_prefetch_retry_max_attempts": Between(0, 1000),
        "hicache_storage_prefetch_retry_poll_interval": Between(0, 1000),
        "hicache_write_policy": ANY,
        "max_prefill_tokens": COUNT,
        "max_queued_requests": COUNT,
        "max_running_requests": COUNT,
        "prefill_max_requests": COUNT,
        "priority_scheduling_preemption_threshold": LIMIT,
        "radix_eviction_policy": ANY,
        "radix_eviction_policy_config": ANY,
        "retraction_policy": ANY,
        "schedule_conservativeness": Between(0, 1e6),
        "schedule_low_priority_values_first": ANY,
        "schedule_policy": ANY,
        "scheduler_recv_interval": Between(1, 10**6),
        "stream_interval": COUNT,
    },
}
# These decide the pool and the cost of a step, which dryserve derives for either scheduler.
_SIZING: dict[str, Flags] = {
    "vllm": {
        "block_size": Between(1, 2**20),
        "data_parallel_size": Between(1, 1024),
        "dbo_decode_token_threshold": LIMIT,
        "dbo_prefill_token_threshold": LIMIT,
        "disable_hybrid_kv_cache_manager": ANY,
        "dtype": ANY,
        "gpu_memory_utilization": SHARE,
        "hf_overrides": ANY,
        "kv_cache_dtype": ANY,
        "kv_cache_memory_bytes": Between(1, 2**50),
        "kv_offloading_backend": ("native",),
        "kv_offloading_size": Between(1e-6, 1e6),
        "kv_transfer_config": Where(connectors.is_modelled),
        "mamba_cache_mode": ANY,  # vLLM overrules it: `align` with prefix caching, and `none` without
        "mamba_ssm_cache_dtype": ANY,
        "max_model_len": Between(-1, 2**30),
        "model": ANY,
        "num_gpu_blocks_override": COUNT,
        "prefix_cache_retention_interval": LIMIT,
        "quantization": ANY,
        "rope_scaling": ANY,
        "tensor_parallel_size": Between(1, 1024),
    },
    "sglang": {
        "attn_dp_size": Between(1, 1024),
        "context_length": Between(1, 2**30),
        "disable_hybrid_swa_memory": ANY,
        "dp_size": Between(1, 1024),
        "dtype": ANY,
        "enable_dp_attention": ANY,
        "enable_ep_moe": ANY,
        "enable_piecewise_cuda_graph": ANY,
        "ep_num_redundant_experts": Between(0, 2**16),
        "hicache_ratio": Between(1e-6, 1e6),
        "hicache_size": LIMIT,
        "hicache_storage_backend": ANY,
        "hicache_storage_backend_extra_config": ANY,
        "json_model_override_args": ANY,
        "kv_cache_dtype": ANY,
        "mamba_full_memory_ratio": Between(1e-6, 1e6),
        "mamba_radix_cache_strategy": ANY,
        "mamba_ssm_dtype": ANY,
        "mamba_track_interval": Between(1, 2**20),
        "max_mamba_cache_size": COUNT,
        "max_total_tokens": COUNT,
        "mem_fraction_static": SHARE,
        "model_path": ANY,
        "moe_dense_tp_size": Between(1, 1024),
        "page_size": Between(1, 2**20),
        "pp_size": Between(1, 64),
        "quantization": ANY,
        "swa_full_tokens_ratio": SHARE,
        "tp_size": Between(1, 1024),
    },
}
MODELLED = {
    engine: SCHEDULING[engine] | _SIZING[engine] | COST_FLAGS[engine] | FEATURE_FLAGS[engine] for engine in SCHEDULING
}

# Names, and beginnings of names (those that end in *): addresses, access, logs, metrics, loading, and the API's shape.
_BOTH = """
    allowed_media_domains api_key chat_template* config default_chat_template_kwargs download_dir enable_mfu_metrics
    enable_ssl_refresh grpc_port host load_format log_* model_loader_extra_config node_rank otlp_* port
    reasoning_parser* revision served_model_name ssl_* tool_* trust_*
"""
NO_EFFECT = {
    "vllm": _BOTH
    + """
    aggregate_engine_logging allow_credentials allow_deprecated_quantization allowed_* anthropic_* code_revision
    cohere_* config_format cpu_distributed_timeout_seconds cudagraph_metrics custom_histogram_buckets
    data_parallel_address data_parallel_rpc_port data_parallel_supervisor_port device_ids disable_access_log_*
    disable_fastapi_docs disable_log_stats disable_uvicorn_access_log distributed_timeout_seconds dp_supervisor_*
    enable_auto_tool_choice enable_force_include_usage enable_log_* enable_offline_docs enable_per_request_metrics
    enable_prompt_tokens_details enable_reasoning enable_request_id_headers enable_server_load_tracking
    enable_sleep_mode enable_tokenizer_info_endpoint exclude_tools_when_tool_choice_none fail_on_environ_validation
    fingerprint_* generation_config guided_decoding_* h11_* hf_token ignore_patterns kv_cache_metrics* logging_config
    master_addr master_port max_log_len max_logprobs max_parallel_loading_workers
    per_request_spec_decode_metrics pt_load_map_location reasoning_*
    response_role return_tokens_as_token_ids root_path safetensors_* seed show_hidden_metrics_for_version
    shutdown_timeout sse_keep_alive_interval swap_space tokenizer tokenizer_revision uds
    use_tqdm_on_load use_v2_block_manager uvicorn_log_level watchdog_config
    """,
    "sglang": _BOTH
    + """
    admin_api_key base_gpu_id bucket_* collect_tokens_histogram completion_template constrained_json_* crash_dump_folder
    decode_log_interval delete_ckpt_after_loading disable_outlines_disk_cache disaggregation_bootstrap_port
    dist_init_addr dist_timeout enable_cache_report enable_metrics* enable_p2p_check enable_request_time_stats_logging
    engine_info_bootstrap_port export_metrics_* extra_metric_labels fastapi_root_path file_storage_path
    gc_warning_threshold_secs generation_tokens_buckets gpu_id_step hf_chat_template_name
    incremental_streaming_output model_checksum nccl_port pre_warm_nccl prompt_tokens_buckets random_seed
    remote_instance_weight_loader_* sampling_defaults show_time_cost skip_server_warmup sleep_on_idle
    soft_watchdog_timeout speculative_draft_load_format
    startup_weight_load_mode stream_response_default_include_usage tokenizer_metrics_*
    tokenizer_path uvicorn_access_log_exclude_prefixes warmups watchdog_timeout weight_loader_* weight_version
    """,
}

# Values that only spell out what the engine does anyway, though its parser's default is None or `auto`.
USUAL: dict[str, dict[str, tuple[Any, ...]]] = {
    "vllm": {
        "api_server_count": (1,),
        "device": ("auto", "cuda"),
        "distributed_executor_backend": ("mp", "uni"),
        "num_scheduler_steps": (1,),
        "runner": ("generate",),
        "task": ("auto", "generate"),
        "tokenizer_mode": ("hf", "mistral", "deepseek_v32", "deepseek_v4"),
        "VLLM_USE_V1": ("1",),
    },
    "sglang": {"device": ("cuda",), "model_type": ("auto", "llm")},
}

# Variables that belong to an engine or its collectives, besides those in its table.
VARIABLE_PREFIXES = {"vllm": ("VLLM_", "NCCL_"), "sglang": ("SGLANG_", "SGL_", "NCCL_")}

# A variable has no effect on speed if one of these stands in its name as whole words.
NO_EFFECT_VARIABLES = """
    ALLOW_LONG_MAX_MODEL_LEN ALLOW_OVERWRITE_LONGER_CONTEXT_LEN CACHE_DIR CACHE_ROOT COLOR COMPILE_CACHE CONFIG_ROOT
    CUDA_HOME DO_NOT_TRACK ENDPOINT_URL HEALTH HF_HUB HOST_IP IFNAME LD_LIBRARY_PATH LOG LOGGING LOOPBACK_IP MASTER_IP
    MAX_JOBS MODELSCOPE OPENAPI_DOC SIDE_CHANNEL_HOST
    MULTIPROC_METHOD NCCL_DEBUG NVCC_THREADS PORT SERVER_DEV_MODE SKIP_P2P_CHECK TIMEOUT USAGE_SOURCE USAGE_STATS
    VERBOSE VISIBLE_DEVICES
"""
# These only look harmless: they drop requests, or choose a kernel.
_EXCEPT_VARIABLES = ("SGLANG_REQ_WAITING_TIMEOUT", "SGLANG_REQ_RUNNING_TIMEOUT", "SGLANG_OPT_USE_INKLING_FUSED_LOG_TAU")


def has_no_effect(engine: str, name: str) -> bool:
    return any(
        name.startswith(entry[:-1]) if entry[-1] == "*" else name == entry for entry in NO_EFFECT[engine].split()
    )


def is_unmodelled(engine: str, name: str, value: Any, default: Any) -> bool:
    if name in MODELLED[engine]:
        values = MODELLED[engine][name]
        return isinstance(values, Container) and value not in values
    at_default = str(value) == str(default) or value == default or (default is None and value in ({}, []))
    return not (at_default or value in USUAL[engine].get(name, ()) or has_no_effect(engine, name))


def is_unmodelled_variable(engine: str, name: str, value: str) -> bool:
    harmless = any(f"_{words}_" in f"_{name}_" for words in NO_EFFECT_VARIABLES.split())
    harmless = harmless or name == "SGLANG_VLM_CACHE_SIZE_MB"  # modelled
    return (not harmless or name in _EXCEPT_VARIABLES) and value not in USUAL[engine].get(name, ())
