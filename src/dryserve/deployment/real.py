"""What a real scheduler is told: the flags that steer it, the card, the pool, and a stand-in for the model."""

from pathlib import Path

from msgspec import json

from dryserve.deployment.deploy import Deployment
from dryserve.engines.real.worker.protocol import Setup
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.scenario.effects import SCHEDULING
from dryserve.scenario.schema import Scenario

_STAND_IN = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 256,
    "torch_dtype": "bfloat16",
}


def real_setup(scenario: Scenario, deployment: Deployment, ignore_eos: bool, seed: int, scratch: Path) -> Setup:
    """Only scheduling flags are passed on, so nothing in a pasted command can make the engine run code or listen."""
    settings, command = deployment.settings, scenario.serve
    if isinstance(settings, VllmSettings):
        length, page_size, pages = settings.max_model_len, settings.block_size, settings.num_gpu_blocks
    else:
        length, page_size = settings.context_length, settings.page_size
        pages = settings.max_total_tokens // page_size
    model = scratch / f"model-{length}"
    if not model.exists():
        model.mkdir()
        (model / "config.json").write_bytes(json.encode(_STAND_IN | {"max_position_embeddings": length}))
    flags = {name: value for name, value in command.flags.items() if name in SCHEDULING[command.engine]}
    gpu = deployment.replica.gpu
    return Setup(str(model), flags, gpu.device, int(gpu.memory_mib), pages, page_size, ignore_eos, seed)
