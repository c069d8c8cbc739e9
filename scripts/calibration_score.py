"""Calibrates on two points of each sweep, and scores the prediction of its other points.

    python scripts/calibration_score.py ../shared/accuracy/cases.jsonl

The two are always the second-lowest and the highest load. Load is the concurrency, then the tokens of a request, then
the place in the file. A sweep of fewer than three points is left out.
"""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median, quantiles

from dryserve.calibration.compare import predict
from dryserve.calibration.fit import calibrate
from dryserve.calibration.runs import MeasuredRun, Setup, read_runs
from dryserve.cost.scales import Scales

METRICS = ("mean_tpot_ms", "mean_ttft_ms")


def sweeps(path: Path) -> dict[str, list[MeasuredRun]]:
    """Each in order of load."""
    cases = [json.loads(line) for line in path.read_text().splitlines()]
    found = defaultdict(list)
    for case, run in zip(cases, read_runs([str(path)], Setup(scratch="")), strict=True):
        found[case["sweep"]].append(run)
    return {name: sorted(runs, key=_load) for name, runs in sorted(found.items()) if len(runs) >= 3}


def _load(run: MeasuredRun) -> tuple[int, int]:
    workload = run.scenario.workload
    lengths = (workload.input_tokens, workload.output_tokens)
    return workload.concurrency, sum(getattr(length, "max", length) for length in lengths)


def score(runs: list[MeasuredRun]) -> dict[tuple[str, str], list[float]]:
    """The absolute errors of the points that were not fitted, by metric and stage."""
    fitted = Scales(**calibrate([runs[1], runs[-1]]).profile.factors)
    errors = defaultdict(list)
    for run in (runs[0], *runs[2:-1]):
        for stage, scales in (("before", Scales()), ("after", fitted)):
            summary = predict(run, scales)
            for metric in run.measured.keys() & METRICS:
                errors[metric, stage].append(abs(summary[metric] / run.measured[metric] - 1))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--every", type=int, default=1, help="score only every so many sweeps")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    chosen = list(sweeps(arguments.cases).values())[:: arguments.every]
    pooled = defaultdict(list)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for errors in pool.map(score, chosen):
            for key, values in errors.items():
                pooled[key] += values
    print(f"{len(chosen)} sweeps")
    for metric in METRICS:
        for stage in ("before", "after"):
            values = pooled[metric, stage]
            tail = quantiles(values, n=10)[-1]
            print(f"{metric} {stage:<6} {len(values):4} points, median {median(values):.2%}, p90 {tail:.1%}")


if __name__ == "__main__":
    main()
