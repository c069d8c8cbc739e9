"""The profile file: factors on the cost model, and what they rest on.

Every later release must open format 1. So keys may be added, with a default, but none may change its meaning.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from dryserve.cost.scales import Factor

FORMAT = 1

Metric = Literal["mean_ttft_ms", "mean_tpot_ms", "output_throughput"]
Positive = Annotated[float, Meta(gt=0, le=1e15)]


class FittedRun(Struct, frozen=True, kw_only=True):
    """A benchmark run that the factors were fitted to."""

    name: str
    serve: str
    engine: str
    engine_version: str
    model: str
    family: str
    requests: int
    context: Positive  # the mean prompt plus answer, in tokens
    measured: dict[Metric, Positive]
    before: dict[Metric, Positive]  # predicted without the factors
    after: dict[Metric, Positive]


class TimedKernel(Struct, frozen=True, kw_only=True):
    name: str
    unit: str
    measured: Positive
    assumed: Positive | None = None  # by the cost model, where it has such a figure
    factor: str | None = None  # the one that it sets


class Profile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int
    made_with: str = ""  # the release of dryserve whose cost model the factors correct
    gpu: str
    data_sheet: dict[str, float] = {}  # tells apart two custom GPUs of one name
    device: str = ""  # where kernels were timed, as PyTorch names it
    factors: dict[str, Factor]
    runs: list[FittedRun] = []
    kernels: list[TimedKernel] = []
