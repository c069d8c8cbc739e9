"""Fits the cost model's constants to measured cases, then leaves each GPU and each model out in turn.

    python scripts/fit.py ../shared/accuracy

It rewrites `cost/constants.json`, `deployment/trust.json` and `docs/accuracy.png`, and prints the tables of
`docs/accuracy.md`. With a compiled dryserve it takes a few minutes.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import fit_report
import msgspec
import numpy as np
from fit_cases import load_cases, priced, simulate
from fit_constants import Space, solve

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 3


def fit(space, cases, effects, jacobian, errors, kept, passes):
    """Each pass simulates the kept cases anew, so the Jacobian only has to point the way."""
    rows = np.flatnonzero(kept)
    chosen = [cases[row] for row in rows]
    measured = np.array([case.measured for case in chosen])
    effects = solve(chosen, errors[rows], jacobian[rows], effects)
    for _ in range(passes):
        errors = simulate(chosen, space.constants(effects)) - measured
        effects = solve(chosen, errors, jacobian[rows], effects, damping=1)
    return effects


def leave_out(space, cases, effects, jacobian, errors, labels):
    """Each case's errors and summary, under constants that were fitted without any case of its label."""
    left = np.zeros_like(errors)
    summaries = {}
    for label in sorted(set(labels)):
        refitted = fit(space, cases, effects, jacobian, errors, labels != label, passes=1)
        absent = [cases[row] for row in np.flatnonzero(labels == label)]
        left[labels == label] = simulate(absent, space.constants(refitted)) - [case.measured for case in absent]
        summaries |= {case.id: case.summary for case in absent}
    return fit_report.Outcome(left, [summaries[case.id] for case in cases], labels)


def finish(space, cases, effects, jacobian, folder):
    """Score the fitted constants, and write them."""
    table = space.constants(effects)
    errors = simulate(cases, table) - [case.measured for case in cases]
    fitted = fit_report.Outcome(errors, [case.summary for case in cases], np.array([case.group for case in cases]))
    by_gpu, by_model = (
        leave_out(space, cases, effects, jacobian, errors, np.array([label(case) for case in cases]))
        for label in (fit_report.gpu_of, fit_report.model_of)
    )
    record = msgspec.to_builtins(fit_report.record(cases, fitted, by_gpu, by_model))
    for name, content in (("cost/constants.json", table), ("deployment/trust.json", record)):
        (ROOT / "src/dryserve" / name).write_text(json.dumps(content, indent=1) + "\n")
    fit_report.tables(cases, fitted, by_gpu, by_model, folder / "aisimulate.csv")
    fit_report.plot(cases, fitted, by_gpu, ROOT / "docs/accuracy.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    os.chdir(folder)  # the commands name models/...
    with tempfile.TemporaryDirectory() as scratch:
        cases, space = load_cases(folder, Path(scratch)), Space()
        effects = np.zeros(space.spreads.shape[1])
        for turn in range(ROUNDS):
            table = space.constants(effects)
            for case, cost in priced(cases, table):
                if turn == 0 or "sweep" not in case.record:  # only an overloaded run's weights change much
                    case.adopt(case.probe(cost))
            jacobian = space.jacobian(cases, effects)
            errors = simulate(cases, table) - [case.measured for case in cases]
            effects = fit(space, cases, effects, jacobian, errors, np.ones(len(cases)), passes=1)
        finish(space, cases, effects, jacobian, folder)


if __name__ == "__main__":
    main()
