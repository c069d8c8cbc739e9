"""Builds SGLang's own Scheduler and runs its event loop on the link's clock."""

import gc
import os
import random
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NoReturn

from msgspec import json, structs

from . import stand_ins
from .link import Link, UnsupportedError
from .probes import SglangProbes
from .protocol import Setup

_LOCAL_FLAGS = {
    "attention_backend": "torch_native",
    "device": "cpu",
    "host": "127.0.0.1",
    "log_level": "error",
    "nccl_port": 1,  # never opened, but without it SGLang probes for a free one
    "random_seed": 0,
}
# What SGLang imports only while it builds a scheduler. Importing it before the fork spares each replica the time.
_LATE_IMPORTS = (
    "distributed.device_communicators.custom_all_reduce",
    "distributed.device_communicators.shm_broadcast",
    "distributed.device_communicators.torch_symm_mem",
    "dllm.algorithm",
    "mem_cache.prefill_budget",
    "mem_cache.rust_tree_core.adapter",
)
hooks_module = f"{__package__}.sglang_hooks"  # where the plugin finds them


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def prepare() -> None:
    gc.disable()  # importing makes millions of objects and no garbage
    stand_ins.install()
    _apply_hooks()
    for name in _LATE_IMPORTS:
        import_module(f"sglang.srt.{name}")
    for module in iter_modules(import_module("sglang.srt.arg_groups").__path__):
        import_module(f"sglang.srt.arg_groups.{module.name}")
    import_module("transformers.models.llama.configuration_llama")
    _parser()
    _cache_fields()
    gc.freeze()
    gc.enable()


def serve(setup: Setup, link: Link) -> None:
    from . import sglang_hooks
    from .sglang_pipeline import run_micro_batches
    from .sglang_replica import Replica

    scheduler = _build_scheduler(setup)
    check_pool(scheduler, setup)
    scheduler.model_config.vocab_size = 1 << 31  # a token beyond the vocabulary would end its answer
    sglang_hooks.replica = Replica(scheduler, link, setup)
    link.probes = SglangProbes(scheduler)
    random.seed(setup.seed)
    if setup.stages > 1:
        run_micro_batches(scheduler, setup.stages)
    scheduler.run_event_loop()


def _apply_hooks() -> None:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry

    os.environ["SGLANG_PLUGINS"] = "dryserve"
    load_plugins()
    # SGLang logs a hook that fails, and goes on without it.
    if missing := sorted(import_module(hooks_module).HOOKS.keys() - HookRegistry._patched):
        raise UnsupportedError(f"dryserve's hooks do not fit this SGLang: {', '.join(missing)}")


def _cache_fields() -> None:
    """SGLang lists its hundreds of flags several times as it starts, and msgspec evaluates their types each time."""
    from sglang.srt.server_args import ServerArgs

    listed, fields = structs.fields(ServerArgs), structs.fields
    structs.fields = lambda kind: listed if kind is ServerArgs else fields(kind)  # type: ignore[assignment]


@cache
def _parser() -> ArgumentParser:
    from sglang.srt.server_args import ServerArgs

    parser = _Parser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return parser


def _words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words.append(f"{flag}={value if isinstance(value, str) else json.encode(value).decode()}")
    return words


def server_args(setup: Setup, more_flags: dict[str, Any]) -> Any:
    """Also puts the card in place."""
    import torch
    from sglang.srt.server_args import ServerArgs

    from . import sglang_gpu, sglang_hybrid, sglang_tiers

    sglang_gpu.card.memory_mib = setup.memory_mib
    torch.Tensor.pin_memory = lambda tensor, *args: tensor
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.gettempdir()}/store"  # no TCP store
    sizes = {"max_total_tokens": setup.pages * setup.page_size, "page_size": setup.page_size}
    flags = setup.flags | sglang_tiers.flags(setup) | _LOCAL_FLAGS | sizes | {"model_path": setup.model} | more_flags
    return ServerArgs.from_cli_args(_parser().parse_args(_words(flags | sglang_hybrid.flags(setup))))


def check_pool(scheduler: Any, setup: Setup) -> None:
    if scheduler.max_total_num_tokens != setup.pages * setup.page_size:
        raise UnsupportedError(
            f"SGLang made a pool of {scheduler.max_total_num_tokens:,} tokens, not {setup.pages * setup.page_size:,}"
        )


@contextmanager
def refusing_flags() -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise UnsupportedError(f"SGLang refuses these flags: {error}") from error


def _build_scheduler(setup: Setup) -> Any:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs

    from . import sglang_gpu, sglang_speculation

    with refusing_flags():
        args = server_args(setup, {"skip_tokenizer_init": True} | sglang_speculation.flags(setup))
        args.resolve_once()
        args.check_server_args()
        publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        with sglang_gpu.untouched_memory():
            return Scheduler(args, PortArgs.init_new(args))
