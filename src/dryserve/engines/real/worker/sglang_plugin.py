"""The entry point through which SGLang loads dryserve's hooks."""

import sys


def register() -> None:
    """Does nothing in a process that dryserve did not start."""
    driver = sys.modules.get(f"{__package__}.sglang_driver")
    if driver is None:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry

    from .sglang_hooks import HOOKS

    for target, (kind, hook) in HOOKS.items():
        HookRegistry.register(target, hook, kind)
