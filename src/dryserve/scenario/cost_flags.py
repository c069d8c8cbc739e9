"""The modelled flags that the cost model reads."""

from dryserve.scenario.modelled import ANY, Flags, Keys

# CUDA graphs, and the fusing of all-reduces.
_COMPILATION = Keys(
    "cudagraph_mode cudagraph_capture_sizes max_cudagraph_capture_size",
    pass_config=Keys("fuse_allreduce_rms enable_fi_allreduce_fusion"),
)
_EPLB = Keys("num_redundant_experts log_balancedness log_balancedness_interval")  # not how or how often experts move

COST_FLAGS: dict[str, Flags] = {
    "vllm": {
        "all2all_backend": ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency"),
        "api_server_count": ANY,
        "compilation_config": _COMPILATION,
        "cudagraph_capture_sizes": ANY,
        "disable_custom_all_reduce": ANY,
        "enable_dbo": ANY,
        "enable_eplb": ANY,
        "enable_expert_parallel": ANY,
        "enforce_eager": ANY,
        "eplb_config": _EPLB,
        "max_cudagraph_capture_size": ANY,
        "optimization_level": ANY,
    },
    "sglang": {
        "cuda_graph_bs_decode": ANY,
        "cuda_graph_bs_prefill": ANY,
        "cuda_graph_max_bs_decode": ANY,
        "cuda_graph_max_bs_prefill": ANY,
        "deepep_mode": ANY,
        "disable_cuda_graph": ANY,
        "disable_cuda_graph_padding": ANY,
        "disable_custom_all_reduce": ANY,
        "disable_decode_cuda_graph": ANY,
        "disable_prefill_cuda_graph": ANY,
        "enable_deepep_moe": ANY,
        "enable_dp_lm_head": ANY,
        "enable_eplb": ANY,
        "enable_flashinfer_allreduce_fusion": ANY,
        "enable_two_batch_overlap": ANY,
        "enforce_disable_flashinfer_allreduce_fusion": ANY,
        "ep_size": ANY,
        "flashinfer_allreduce_fusion_backend": ANY,
        "moe_a2a_backend": ("none", "deepep"),
        "tokenizer_worker_num": ANY,
    },
}
