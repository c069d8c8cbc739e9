"""Fits DeepEP's constants to half of its published times, and scores the other half.

    python scripts/fit_deepep.py FOLDER [--write]

FOLDER holds aic_deepep_low_latency.csv, deepep_h800_low_latency.csv and deepep_h800_normal.csv.
"""

import argparse
import csv
from collections.abc import Iterator
from math import log
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from dryserve.catalog.hardware import Node
from dryserve.network.moe import deepep
from dryserve.network.moe.deepep import Constants, DeepEp
from dryserve.network.moe.experts import Router, place

NODE = Node(gpus=8, link="nvlink4", nics=8, nic_gbps=400)
H800_LINK_GB_S = 200
WIDTH = 7168
NAMES = ("dispatch", "combine")
START = Constants(12, 5, 2, 0.5, 0.9, 0.6, 0.9)


class Row(NamedTuple):
    file: str
    fitted: bool
    ranks: int
    tokens: int
    router: Router
    low_latency: bool
    link_gb_s: float | None
    seconds: tuple[float, ...]  # of the dispatch and the combine


def rows(folder: Path) -> Iterator[Row]:
    """Whole cluster sizes are left out, since neighbouring token counts would give each other away."""
    for file in ("aic_deepep_low_latency", "deepep_h800_low_latency", "deepep_h800_normal"):
        with (folder / f"{file}.csv").open() as text:
            for line in csv.DictReader(text):
                yield _row(file, {key: float(value) for key, value in line.items() if key != "bottleneck"})


def _row(file: str, line: dict[str, float]) -> Row:
    ranks = int(line.get("ep") or 8 * line["nodes"])
    if file == "deepep_h800_normal":
        # Its benchmark has a group for each node, and counts a token once for each node, or in one node for each GPU.
        nodes = ranks // 8
        router = Router(256, 8, 0, nodes, min(nodes, 4))
        placement = place(router, ranks, 8, 0, False)
        values = 4096 * WIDTH * (placement.nodes_reached if nodes > 1 else placement.ranks_reached).total
        seconds = values * (1 + 4 / 128) / line["dispatch_GBps"] / 1e9, values * 2 / line["combine_GBps"] / 1e9
        return Row(file, ranks in (8, 32), ranks, 4096, router, False, H800_LINK_GB_S, seconds)
    times = tuple(line[f"{name}_us"] * 1e-6 for name in NAMES)
    if file == "deepep_h800_low_latency":
        return Row(file, ranks in (16, 128), ranks, 128, Router(256, 8), True, H800_LINK_GB_S, times)
    router = Router(int(line["experts"]), int(line["topk"]))
    return Row(file, ranks in (8, 32), ranks, int(line["tokens_per_rank"]), router, True, None, times)


def ratios(row: Row, constants: Constants) -> list[float]:
    placement = place(row.router, row.ranks, NODE.gpus, 0, False)
    mode = DeepEp(NODE, placement, row.low_latency, WIDTH, constants=constants, link_gb_s=row.link_gb_s)
    exchanges = mode.exchanges((row.tokens,) * row.ranks)
    return [exchange.seconds / seconds for exchange, seconds in zip(exchanges, row.seconds, strict=True)]


def fit(measured: list[Row]) -> Constants:
    """By coordinate descent on the squared log ratios. No share of a link exceeds 1."""

    def loss(constants: Constants) -> float:
        return sum(log(ratio) ** 2 for row in measured if row.fitted for ratio in ratios(row, constants))

    best = START
    for step in [0.2] * 10 + [0.05] * 20 + [0.01] * 30:
        for name in Constants.__struct_fields__:
            values = [round(getattr(best, name) * factor, 3) for factor in (1, 1 - step, 1 + step)]
            allowed = [value for value in values if value <= 1 or name.endswith("_us")]
            best = min((msgspec.structs.replace(best, **{name: value}) for value in allowed), key=loss)
    return best


def errors(measured: list[Row], constants: Constants) -> dict[str, list[float]]:
    """For each file, of the times left out of the fit."""
    found: dict[str, list[float]] = {}
    for row in measured:
        if not row.fitted:
            found.setdefault(row.file, []).extend(abs(ratio - 1) for ratio in ratios(row, constants))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the package's constants")
    arguments = parser.parse_args()
    measured = list(rows(arguments.folder))
    constants = fit(measured)
    print(constants)
    for file, found in errors(measured, constants).items():
        print(f"{file}: {len(found)} times left out, median error {median(found):.1%}, largest {max(found):.1%}")
    if arguments.write:
        text = msgspec.json.format(msgspec.json.encode(constants))
        Path(deepep.__file__).with_suffix(".json").write_bytes(text + b"\n")


if __name__ == "__main__":
    main()
