"""Dollars a GPU-hour. The table holds rough on-demand prices of GPU clouds, which differ twofold between providers."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from dryserve.catalog.hardware import find_gpu, gpus
from dryserve.catalog.tables import canonical, read_table
from dryserve.errors import InputError, did_you_mean


@cache
def usual_prices() -> dict[str, float]:
    return read_table(__file__, "prices.json", dict[str, float])


def own_prices(given: Mapping[str, float], used: set[str]) -> dict[str, float]:
    """The scenario's `prices` under the GPUs' full names. `used` names those that the catalog may lack."""
    names = {canonical(name): gpu.name for gpu in gpus() for name in (gpu.name, gpu.device, *gpu.aliases)}
    names |= {canonical(name): name for name in used}
    for name in map(canonical, given):
        if name not in names:
            raise InputError(f"prices: there is no GPU {name[:60]}.{did_you_mean(name[:60], names)}")
    return {names[canonical(name)]: price for name, price in given.items()}


def priced_name(gpu: str | Mapping[str, Any]) -> str:
    """A modified GPU costs what its base does, unless it has a name of its own."""
    return find_gpu(gpu).name.removesuffix(" (modified)")
