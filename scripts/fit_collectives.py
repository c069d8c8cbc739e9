"""Fits the links' and the NICs' constants to timings of collectives, and scores the rows that were left out.

    python scripts/fit_collectives.py ../shared/network/measured

Each table doubles its size from row to row, and every other size is left out. It rewrites `catalog/links.json` and
`catalog/nic.json`, and prints the tables of `docs/collectives.md`.
"""

import argparse
import copy
import csv
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import least_squares

from dryserve.catalog.hardware import Link, Node, Protocol, links, nic_protocols
from dryserve.network.collectives.analytic import Collectives

CATALOG = Path(__file__).resolve().parents[1] / "src/dryserve/catalog"
PRIORS = Path(__file__).with_name("fit_collectives_priors.json")
FILES = ("aic_nccl_intranode", "aic_vllm_allreduce", "nccltests_h100_1_2_nodes", "nccltests_2node")
LINKS = {"a100": "nvlink3", "h100": "nvlink4", "h200": "nvlink4", "gh200": "nvlink4", "b200": "nvlink5"}
LINKS |= {"gb200": "nvlink5", "l40s": "pcie4"}
# A node's NICs and their Gb/s, where it has not one of 400 for each GPU.
NICS = {"aws_p4de": (4, 100), "dstack_gcp_a3mega": (8, 200), "cscs_alps": (4, 200)}
OTHER_FABRICS = ("EFA", "TCPXO", "Slingshot")  # scored, but the NICs' constants are those of InfiniBand and RoCE
METHODS = {"alltoall": "all_to_all", "sendrecv": "hand_off"}
MESH_FILE = "simllm_nvlink_mesh_nccl"
MESHES = {"NVIDIA A100-SXM4-80GB": "nvlink3-mesh", "NVIDIA GH200 120GB": "nvlink4-mesh"}
MESH_METHODS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
NOISE = 0.05
SPREAD = 0.5  # of a constant's logarithm about its prior's


class Row(NamedTuple):
    file: str
    system: str
    op: str
    node: Node
    ranks: int
    size: int
    seconds: float
    fits: str  # the link whose constants it bears on, or "nic", or neither

    @property
    def left_out(self):
        return self.size.bit_length() % 2 == 0


def read_rows(folder):
    rows = []
    for file in FILES:
        with open(folder / f"{file}.csv") as lines:
            rows += [_row(file, line) for line in csv.DictReader(lines) if line.get("mode") != "vllm_eager"]
    return rows


def _row(file, line):
    system = line.get("system") or line["source"]
    link = LINKS[line.get("gpu", system).lower().removesuffix("_sxm")]
    op, ranks, nodes = line.get("op", "all_reduce"), int(line["ranks"]), int(line.get("nodes", 1))
    gpus = ranks // nodes
    if op == "sendrecv":  # round a ring of ranks, whose slowest pair sets the time
        ranks, gpus = 1, 1 if nodes > 1 else 2
    node = Node(gpus, link, *NICS.get(system, (gpus, 400)))
    fits = link if nodes == 1 else "" if line["fabric"].startswith(OTHER_FABRICS) else "nic"
    return Row(file, system, METHODS.get(op, op), node, ranks, int(line["bytes"]), float(line["time_us"]) * 1e-6, fits)


def read_mesh_rows(folder):
    """Without the broadcasts, which no step has."""
    with open(folder / f"{MESH_FILE}.csv") as file:
        lines = [line for line in csv.DictReader(file) if line["op"] in MESH_METHODS]
    rows = []
    for line in lines:
        link, op, seconds = MESHES[line["gpu"]], MESH_METHODS[line["op"]], float(line["time_us"]) * 1e-6
        rows.append(Row(MESH_FILE, link, op, Node(4, link), int(line["ranks"]), int(line["bytes"]), seconds, link))
    return rows


def ratios(rows):
    """Predicted over measured."""
    groups = {}
    found = []
    for row in rows:
        key = row.node, row.ranks, row.file == "aic_vllm_allreduce"
        if key not in groups:
            groups[key] = Collectives(row.node, row.ranks, custom=key[2])
        found.append(getattr(groups[key], row.op)(row.size).seconds / row.seconds)
    return np.array(found)


def _free(table, path=()):
    """The paths of the constants that are fitted. The others are from data sheets, or from NCCL and the engines."""
    for key, value in table.items():
        here = (*path, key)
        if isinstance(value, dict):
            yield from _free(value, here)
        elif not (
            key in ("name", "bandwidth_gb_s", "custom_mib")
            or (key == "scaling" and value == 1)  # a mesh
            or here in (("ring", "Simple", "efficiency"), ("Simple", "efficiency"), ("LL", "efficiency"))
            or (key == "hop_us" and len(here) == 2)  # two nodes cannot tell a hop from the base
        ):
            yield here


def _adopt(name, prior, paths, logs):
    table = copy.deepcopy(prior)
    for path, log in zip(paths, logs, strict=True):
        owner = table
        for key in path[:-1]:
            owner = owner[key]
        owner[path[-1]] *= float(np.exp(log))
    if name == "nic":
        nic_protocols().update(msgspec.convert(table, dict[str, Protocol]))
    else:
        links()[name] = msgspec.convert(table, Link)


def _fit_one(name, prior, rows):
    paths = list(_free(prior))

    def residuals(logs):
        _adopt(name, prior, paths, logs)
        errors = np.log(ratios(rows)) / NOISE
        # Heavy tails, since single runs have outliers.
        return np.concatenate([np.sign(errors) * np.sqrt(2 * np.log1p(errors**2 / 2)), logs / SPREAD])

    _adopt(name, prior, paths, least_squares(residuals, np.zeros(len(paths)), ftol=1e-4, max_nfev=40).x)


def fit(rows, only=None):
    """Changes the catalog in memory. The NICs come last, as their rows cross links too."""
    for name, prior in json.loads(PRIORS.read_text()).items():
        if only is None or name in only:
            _fit_one(name, prior, [row for row in rows if row.fits == name])


def _write():
    def rounded(value):
        return json.loads(msgspec.json.encode(value), parse_float=lambda text: float(f"{float(text):.4g}"))

    tables = map(rounded, links().values())
    (CATALOG / "links.json").write_text("[\n" + ",\n".join(f"  {json.dumps(table)}" for table in tables) + "\n]\n")
    (CATALOG / "nic.json").write_text(json.dumps(rounded(nic_protocols()), indent=1) + "\n")
    links.cache_clear()
    nic_protocols.cache_clear()


def _line(label, found):
    errors = 100 * abs(np.array(found) - 1)
    print(f"| {label} | {len(errors)} | {np.median(errors):.1f}% | {np.quantile(errors, 0.9):.0f}% |")


def report(rows):
    found = ratios(rows)
    _line("**all**", found)
    for label in (lambda row: row.file, lambda row: row.op, lambda row: f"{row.system}, {row.fits or 'other fabric'}"):
        groups = defaultdict(list)
        for row, ratio in zip(rows, found, strict=True):
            groups[label(row)].append(ratio)
        for name, group in groups.items():
            _line(name, group)


def harder(rows):
    """Whole rank counts, systems and clusters are left out in turn."""
    inside = [row for row in rows if row.fits in links()]
    for ranks in (2, 4, 8):
        fit([row for row in inside if row.ranks != ranks], links())
        _line(f"{ranks} ranks in one node", ratios([row for row in inside if row.ranks == ranks]))
    for system in ("h200_sxm", "gb200"):
        absent = [row for row in inside if row.system == system]
        fit([row for row in inside if row.system != system], [absent[0].fits])
        _line(system, ratios(absent))
    links.cache_clear()
    across = [row for row in rows if row.fits == "nic"]
    for system in sorted({row.system for row in across}):
        fit([row for row in across if row.system != system], ["nic"])
        _line(f"{system}, two nodes", ratios([row for row in across if row.system == system]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--harder", action="store_true", help="also leave out whole rank counts and systems")
    arguments = parser.parse_args()
    rows, meshes = read_rows(arguments.folder), read_mesh_rows(arguments.folder)
    fit([row for row in rows + meshes if not row.left_out])
    _write()
    report([row for row in rows if row.left_out])
    _line("NVLink meshes", ratios([row for row in meshes if row.left_out]))
    if arguments.harder:
        print()
        harder(rows)


if __name__ == "__main__":
    main()
