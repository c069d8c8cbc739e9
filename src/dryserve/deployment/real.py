"""What a real scheduler is told: the flags that steer it, the card, the pool, and a stand-in for the model."""

from pathlib import Path
from typing import Any

from msgspec import json

from dryserve.deployment.deploy import Deployment
from dryserve.deployment.replica import Layout
from dryserve.engines.real.worker.protocol import Setup
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.scenario.effects import SCHEDULING

_STAND_IN = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 256,
    "torch_dtype": "bfloat16",
}


def real_setup(deployment: Deployment, ignore_eos: bool, seed: int, scratch: Path) -> Setup:
    """Only scheduling flags are passed on, so nothing in a pasted command can make the engine run code or listen."""
    settings, command = deployment.settings, deployment.replica.command
    layout = deployment.replica.layout
    if isinstance(settings, VllmSettings):
        length, page_size, pages = settings.max_model_len, settings.block_size, settings.num_gpu_blocks
    else:
        length, page_size = settings.context_length, settings.page_size
        pages = settings.max_total_tokens // page_size
    model = scratch / f"model-{length}-{layout.pp}"
    if not model.exists():
        model.mkdir()
        shape = {"max_position_embeddings": length, "num_hidden_layers": layout.pp}
        (model / "config.json").write_bytes(json.encode(_STAND_IN | shape))
    flags = {name: value for name, value in command.flags.items() if name in SCHEDULING[command.engine]}
    if isinstance(settings, SglangSettings):
        flags |= _for_one_rank(settings, layout)
    gpu = deployment.replica.gpu
    return Setup(str(model), flags, gpu.device, int(gpu.memory_mib), pages, page_size, ignore_eos, seed, layout.pp)


def _for_one_rank(settings: SglangSettings, layout: Layout) -> dict[str, Any]:
    """What SGLang derives from the parallel flags, which a scheduler in a single process cannot be given."""
    flags: dict[str, Any] = {}
    if layout.shares_experts:
        flags["chunked_prefill_size"] = settings.chunked_prefill_size or -1
        flags["max_running_requests"] = settings.max_running_requests
        flags["schedule_conservativeness"] = settings.schedule_conservativeness
    if layout.pp > 1:
        flags["disable_overlap_schedule"] = True
        flags["pp_max_micro_batch_size"] = max(settings.max_running_requests // layout.pp, 1)
    return flags
