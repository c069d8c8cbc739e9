"""What a fit achieved: the widths of the error bars, the tables and the plot."""

import csv
import json
from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from msgspec import structs

from dryserve.deployment.trust import METRICS, Record, error_bars
from dryserve.scenario.releases import number


class Outcome(NamedTuple):
    errors: np.ndarray  # logarithms of predicted over measured, for each case and metric
    summaries: list[dict]
    labels: np.ndarray  # what was left out together


def gpu_of(case):
    return case.group.split("/")[0]


def model_of(case):
    """Qwen3-Coder-30B-A3B has the shape of Qwen3-30B-A3B, so the two leave together."""
    return case.group.split("/")[1].replace("-coder", "").removesuffix("-instruct-2507")


def published(cases):
    return np.array(["sweep" in case.record for case in cases])


def record(cases, fitted, by_gpu, by_model, kept=None):
    """The widths come from the errors of the kept cases alone."""
    kept = np.ones(len(cases), dtype=bool) if kept is None else kept
    replicas = [case.deployment.replica for case, keep in zip(cases, kept, strict=True) if keep]
    base, gpu, model = (np.nanquantile(abs(one.errors[kept]), 0.8, axis=0) for one in (fitted, by_gpu, by_model))
    releases = {}
    for engine in ("vllm", "sglang"):
        versions = sorted((one.command.version for one in replicas if one.command.engine == engine), key=number)
        releases[engine] = (versions[0], versions[-1]) if versions else ("0", "0")
    contexts = [(one["total_input_tokens"] + one["total_output_tokens"]) / one["completed"] for one in fitted.summaries]

    def beyond_base(widths):
        return tuple(np.sqrt(np.maximum(widths**2 - base**2, (base / 2) ** 2)).round(3).tolist())

    return Record(
        gpus=sorted({replica.gpu.name for replica in replicas}),
        generations=sorted({replica.gpu.generation for replica in replicas}),
        families=sorted({replica.model.family for replica in replicas}),
        releases=releases,
        context=round(np.quantile(np.array(contexts)[kept], 0.99), -2).item(),
        fitted=tuple(base.round(3).tolist()),
        new_gpu=beyond_base(gpu),
        new_model=beyond_base(model),
    )


def covered(cases, outcomes, left):
    """1 where a measurement lies in the interval given by a record that has seen none of the cases left out with it."""
    inside = np.full_like(left.errors, np.nan)
    for label in set(left.labels):
        known = record(cases, *outcomes, left.labels != label)
        if left is outcomes[2]:  # a model of another size counts as unmeasured, though its family stays
            known = structs.replace(known, families=[])
        for row in np.flatnonzero(left.labels == label):
            bars = error_bars(cases[row].deployment, left.summaries[row], record=known)
            widths = [np.log(bars[metric][1] / bars[metric][0]) / 2 for metric in METRICS]
            inside[row] = np.where(np.isnan(left.errors[row]), np.nan, abs(left.errors[row]) <= widths)
    return inside


def ranked(cases, errors, rows):
    """The share ranked correctly, of the pairs among `rows` on one workload whose TPOTs differ by over 10%."""
    workloads = defaultdict(list)
    for row in np.flatnonzero(rows):
        workloads[json.dumps(cases[row].record["scenario"]["workload"], sort_keys=True)].append(row)
    right = [
        gap * (gap + errors[one, 0] - errors[other, 0]) > 0
        for alike in workloads.values()
        for one, other in combinations(alike, 2)
        if abs(gap := cases[one].measured[0] - cases[other].measured[0]) > np.log(1.1)
    ]
    return f"{np.mean(right):.1%} of {len(right):,}" if right else "-"


def medians(errors):
    columns = [abs(np.expm1(column[~np.isnan(column)])) for column in errors.T[:2]]
    return " / ".join(f"{100 * np.median(column):.1f}" if len(column) else "-" for column in columns)


def _line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |")


def tables(cases, fitted, by_gpu, by_model, rival_file):
    outcomes, scored = (fitted, by_gpu, by_model), published(cases)
    with rival_file.open(newline="") as file:
        theirs = {row["id"]: row for row in csv.DictReader(file) if row["mean_tpot_ms"]}
    rival = np.log([[float(theirs.get(case.id, {}).get(name) or "nan") for name in METRICS[:2]] for case in cases])
    rival -= [case.measured[:2] for case in cases]
    groups = {name: scored & (fitted.labels == name) for name in sorted(set(fitted.labels[scored]))}
    groups |= {"**all**": scored, "**those that AISimulate ran**": ~np.isnan(rival[:, 0])}
    _line("group", "cases", "fitted", "GPU left out", "model left out", "AISimulate")
    _line(*["---"] * 6)
    for name, rows in groups.items():
        beside = "-" if rows is scored else medians(rival[rows]).replace("- / -", "-")
        _line(name, rows.sum(), *(medians(one.errors[rows]) for one in outcomes), beside)
    print()
    _line(
        "left out", "cases", "median error", "inside the interval: TPOT / TTFT / throughput", "pairs ranked correctly"
    )
    _line(*["---"] * 5)
    for title, left in (("GPU", by_gpu), ("model", by_model)):
        inside = covered(cases, outcomes, left)
        folds = {label: scored & (left.labels == label) for label in sorted(set(left.labels[scored]))}
        for name, rows in (folds | {f"**each {title}, pooled**": scored}).items():
            columns = (column[~np.isnan(column)] for column in inside[rows].T)
            shares = " / ".join(f"{column.mean():.0%}" if len(column) else "-" for column in columns)
            _line(name, rows.sum(), medians(left.errors[rows]), shares, ranked(cases, left.errors, rows))


def plot(cases, fitted, by_gpu, path):
    figure = Figure(figsize=(9, 8.6), layout="constrained")
    measured = np.exp([case.measured for case in cases])
    for panels, title, outcome in zip(figure.subplots(2, 2), ("fitted", "GPU left out"), (fitted, by_gpu), strict=True):
        for column, (axes, metric) in enumerate(zip(panels, ("TPOT", "TTFT"), strict=True)):
            real = measured[:, column]
            ends = np.array([np.nanmin(real) / 1.5, np.nanmax(real) * 1.5])
            axes.fill_between(ends, ends / 1.2, ends * 1.2, color="0.9", linewidth=0, label="within 20%")
            for gpu in sorted(set(by_gpu.labels)):
                rows = by_gpu.labels == gpu
                axes.scatter(real[rows], (real * np.exp(outcome.errors[:, column]))[rows], s=9, alpha=0.7, label=gpu)
            axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=f"Mean {metric}, {title}")
            axes.set(xlabel="measured, ms", ylabel="predicted, ms")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)
