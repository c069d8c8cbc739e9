"""The flags that the cost model reads, each with the only values that it models, or None for all."""

from collections.abc import Container
from typing import Any

COST_FLAGS: dict[str, dict[str, Container[Any] | None]] = {
    "vllm": {"enable_expert_parallel": None},
    "sglang": {"ep_size": None},
}
