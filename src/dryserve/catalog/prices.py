"""Dollars a GPU-hour. The table holds rough on-demand prices of GPU clouds, which differ twofold between providers."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from dryserve.catalog.hardware import catalog_gpu, find_gpu
from dryserve.catalog.tables import canonical, read_table
from dryserve.errors import InputError, did_you_mean


@cache
def usual_prices() -> dict[str, float]:
    return read_table(__file__, "prices.json", dict[str, float])


def own_prices(given: Mapping[str, float], used: set[str]) -> dict[str, float]:
    """The scenario's `prices` under the GPUs' full names. `used` names those that the catalog may lack."""
    own = {canonical(name): name for name in used}

    def full_name(written: str) -> str:
        name = canonical(written)
        if name in own:
            return own[name]
        if gpu := catalog_gpu(name):
            return gpu.name
        raise InputError(f"prices: there is no GPU {name[:60]}.{did_you_mean(name[:60], [*own, *usual_prices()])}")

    return {full_name(name): price for name, price in given.items()}


def priced_name(gpu: str | Mapping[str, Any]) -> str:
    """A modified GPU costs what its base does, unless it has a name of its own."""
    return find_gpu(gpu).name.removesuffix(" (modified)")
