"""The flags that the cost model reads, each with the only values that it models, or None for all."""

from collections.abc import Container
from typing import Any

_PASSES = {"fuse_allreduce_rms", "enable_fi_allreduce_fusion"}
_COMPILATION = {"cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size", "pass_config"}


class _ModelledCompilation:
    """The compilation configs that set nothing but CUDA graphs and the fusing of all-reduces."""

    def __contains__(self, config: object) -> bool:
        if not isinstance(config, dict):
            return False
        passes = config.get("pass_config", {})
        return config.keys() <= _COMPILATION and isinstance(passes, dict) and passes.keys() <= _PASSES


COST_FLAGS: dict[str, dict[str, Container[Any] | None]] = {
    "vllm": {
        "api_server_count": None,
        "compilation_config": _ModelledCompilation(),
        "cudagraph_capture_sizes": None,
        "enable_expert_parallel": None,
        "enforce_eager": None,
        "max_cudagraph_capture_size": None,
        "optimization_level": None,
    },
    "sglang": {
        "cuda_graph_bs_decode": None,
        "cuda_graph_bs_prefill": None,
        "cuda_graph_max_bs_decode": None,
        "cuda_graph_max_bs_prefill": None,
        "disable_cuda_graph": None,
        "disable_cuda_graph_padding": None,
        "disable_decode_cuda_graph": None,
        "disable_prefill_cuda_graph": None,
        "enable_flashinfer_allreduce_fusion": None,
        "enforce_disable_flashinfer_allreduce_fusion": None,
        "ep_size": None,
        "flashinfer_allreduce_fusion_backend": None,
        "tokenizer_worker_num": None,
    },
}
