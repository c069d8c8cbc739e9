"""The entry point by which vLLM finds its platform."""

import os

SWITCH = "DRYSERVE_VLLM_PLATFORM"


def register() -> str | None:
    """Claims the platform only in a process that dryserve's driver has prepared."""
    return f"{__package__}.vllm_platform.SimulatedPlatform" if os.environ.get(SWITCH) else None
