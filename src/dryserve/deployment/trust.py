"""How far to trust a result."""

from typing import Any

from msgspec import Struct

from dryserve.deployment.deploy import Deployment


class Evidence(Struct, frozen=True, kw_only=True):
    """What a profile rests on. One from kernel timings alone has no `runs`."""

    gpu: str  # its name in the catalog
    runs: int = 0  # the benchmark runs that it was calibrated on
    models: tuple[str, ...] = ()  # their `Model.family`
    engine: str = ""
    version: str = ""
    context: float = 0  # the longest of their mean prompt plus answer, in tokens
    ttft_error: float = 0  # what remains on those runs: 0.05 is 5%
    tpot_error: float = 0


def error_bars(deployment: Deployment, summary: dict[str, Any], evidence: Evidence | None = None) -> dict[str, Any]:
    """{"level": 0.8, "mean_ttft_ms": [low, high], "mean_tpot_ms": ..., "output_throughput": ..., "reasons": [...]}.

    A figure that the summary lacks has no interval.
    """
    widths = {"mean_ttft_ms": 1.5, "mean_tpot_ms": 1.15, "output_throughput": 1.15}
    bars = {key: [summary[key] / width, summary[key] * width] for key, width in widths.items() if summary.get(key)}
    return {"level": 0.8, **bars, "reasons": []}
