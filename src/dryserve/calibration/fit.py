"""Finds the factors with which the simulation repeats measured runs.

It is a Gauss-Newton search on the logarithms of the factors, under a prior that holds each near 1. So a factor that the
runs cannot tell from the others hardly moves, and one that they do not exercise stays as it is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from dryserve.calibration.compare import doubts, predict
from dryserve.calibration.runs import METRICS, MeasuredRun
from dryserve.catalog.hardware import Gpu, find_gpu
from dryserve.cost.profile import FittedRun, Metric, Profile
from dryserve.cost.scales import Scales
from dryserve.deployment.deploy import deploy
from dryserve.deployment.profiles import new_profile
from dryserve.errors import InputError
from dryserve.scenario.schema import Scenario

Vector = NDArray[np.float64]

# Standard deviations of logarithms. They and the noise are set with scripts/calibration_score.py. That would score a
# wider decode_attention better still, but the factor would then carry other errors over to longer contexts.
SPREADS = {
    "memory": 0.07,
    "compute": 0.25,
    "decode_attention": 0.35,
    "prefill_attention": 0.25,
    "kernel": 0.25,
    "launch": 0.25,
    "collectives": 0.35,
    "host": 0.4,
    "intake": 0.2,
}
# How closely the fit tries to repeat a run. Throughput mostly says again what the other two say.
NOISE: dict[Metric, float] = {"mean_ttft_ms": 0.015, "mean_tpot_ms": 0.012, "output_throughput": 0.08}

MOST_RUNS = 200
_FACTORS = Scales.__struct_fields__
_PROBE = 0.15  # wide enough to step over the jumps that a changed schedule makes
_ROUNDS = 6
_LONGEST_STEP = 1.0
_SETTLED = 0.01
_BOUND = 3.0
_OUTLIER = 3.0  # past so many deviations a residual pulls no harder, so that one stalled run does not bend the rest
_POOR_FIT = {"mean_ttft_ms": 0.25, "mean_tpot_ms": 0.08, "output_throughput": 0.25}


class Calibration(Struct, frozen=True):
    profile: Profile
    notes: list[str]


def calibrate(runs: list[MeasuredRun], progress: Callable[[float], None] | None = None) -> Calibration:
    """A profile that the runs' scenarios name is set aside, so that calibrating again gives the same file."""
    gpu = _one_gpu(runs)
    runs = [structs.replace(run, scenario=_plain(run)) for run in runs]
    search = _Search(runs, progress)
    scales, after = search.solve()
    fitted = [_fitted(*parts) for parts in zip(runs, search.before, after, strict=True)]
    notes = [f"{run.name}: {note}" for run, summary in zip(runs, after, strict=True) for note in doubts(run, summary)]
    return Calibration(structs.replace(new_profile(gpu, scales), runs=fitted), notes + _warnings(fitted, scales))


def _one_gpu(runs: list[MeasuredRun]) -> Gpu:
    if len(runs) > MOST_RUNS:
        raise InputError(f"{len(runs):,} runs are more than the {MOST_RUNS} that a profile takes. A few suffice.")
    first = find_gpu(runs[0].scenario.gpu)
    for run in runs:
        if (gpu := find_gpu(run.scenario.gpu)) != first:
            raise InputError(
                f"{run.name} ran on {gpu.name}, and {runs[0].name} on {first.name}. Make a profile for each GPU."
            )
    return first


def _plain(run: MeasuredRun) -> Scenario:
    if run.scenario.step_time or run.scenario.predictor != "physical":
        raise InputError(f"{run.name}: a profile corrects the physical cost model. Remove step_time and predictor.")
    return structs.replace(run.scenario, profile=None, scheduler="fast")


class _Search:
    def __init__(self, runs: list[MeasuredRun], progress: Callable[[float], None] | None) -> None:
        self._runs = runs
        self._progress = progress
        self._tries = 0
        self._precision = np.array([SPREADS.get(name, 0.25) ** -2 for name in _FACTORS])
        self.before = self._simulate(np.zeros(len(_FACTORS)))
        self._targets = [
            (at, metric)
            for at, run in enumerate(runs)
            for metric in METRICS
            if metric in run.measured and self.before[at][metric]
        ]

    def solve(self) -> tuple[Scales, list[dict[str, Any]]]:
        logs, summaries = self._descend(np.zeros(len(_FACTORS)), self.before)
        # The schedule differs after a long way, and with it the slopes.
        if np.abs(logs).max() > _PROBE and np.abs(self._residuals(summaries)).max() > 1:
            logs, summaries = self._descend(logs, summaries)
        return _scales(logs), summaries

    def _descend(self, logs: Vector, summaries: list[dict[str, Any]]) -> tuple[Vector, list[dict[str, Any]]]:
        residuals = self._residuals(summaries)
        slopes = self._slopes(logs, residuals)
        reach = _LONGEST_STEP
        for _ in range(_ROUNDS):
            step = self._aim(logs, residuals, slopes) - logs
            if (length := np.abs(step).max()) < _SETTLED:
                break
            step *= min(1, reach / length)
            tried = self._simulate(logs + step)
            found = self._residuals(tried)
            # Broyden's update: each try corrects the slopes, which saves probing every factor again.
            toward = step * self._precision * slopes.any(axis=0)
            slopes += np.outer(found - residuals - slopes @ step, toward) / (toward @ step)
            if self._loss(logs + step, found) < self._loss(logs, residuals):
                logs, summaries, residuals = logs + step, tried, found
            else:
                reach = np.abs(step).max() / 2
        return logs, summaries

    def _simulate(self, logs: Vector) -> list[dict[str, Any]]:
        self._tries += 1
        if self._progress:
            self._progress(self._tries / (1 + 2 * (len(_FACTORS) + _ROUNDS)))
        return [predict(run, _scales(logs)) for run in self._runs]

    def _residuals(self, summaries: list[dict[str, Any]]) -> Vector:
        """In standard deviations."""
        return np.array(
            [np.log(summaries[at][key] / self._runs[at].measured[key]) / NOISE[key] for at, key in self._targets]
        )

    def _slopes(self, logs: Vector, residuals: Vector) -> Vector:
        probes = (self._residuals(self._simulate(logs + _PROBE * unit)) for unit in np.eye(len(logs)))
        return np.column_stack([(probe - residuals) / _PROBE for probe in probes])

    def _aim(self, logs: Vector, residuals: Vector, slopes: Vector) -> Vector:
        """The least loss if the slopes held, by reweighted least squares."""
        weights = np.ones(len(residuals))
        for _ in range(10):
            weighted = slopes.T * weights
            aim = np.linalg.solve(weighted @ slopes + np.diag(self._precision), weighted @ (slopes @ logs - residuals))
            weights = _OUTLIER / np.maximum(np.abs(residuals + slopes @ (aim - logs)), _OUTLIER)
        return np.asarray(np.clip(aim, -_BOUND, _BOUND), dtype=np.float64)

    def _loss(self, logs: Vector, residuals: Vector) -> float:
        near = np.minimum(np.abs(residuals), _OUTLIER)
        return float(near @ (2 * np.abs(residuals) - near) + self._precision @ logs**2)


def _scales(logs: Vector) -> Scales:
    """Rounded as the file holds them, so that the error shown is the error that a run will have."""
    return Scales(**{name: round(float(np.exp(value)), 3) for name, value in zip(_FACTORS, logs, strict=True)})


def _fitted(run: MeasuredRun, before: dict[str, Any], after: dict[str, Any]) -> FittedRun:
    def figures(source: dict[str, Any]) -> dict[Metric, float]:
        return {key: float(f"{source[key]:.5g}") for key in METRICS if key in run.measured and before[key]}

    command, model = run.scenario.serve, deploy(run.scenario).replica.model
    return FittedRun(
        name=run.name,
        serve=command.text,
        engine=command.engine,
        engine_version=command.version,
        model=model.name,
        family=model.family,
        requests=after["completed"],
        context=round((after["total_input_tokens"] + after["total_output_tokens"]) / after["completed"]),
        measured=figures(run.measured),
        before=figures(before),
        after=figures(after),
    )


def _warnings(runs: list[FittedRun], scales: Scales) -> list[str]:
    notes = [
        f"{run.name}: {key} is still {run.after[key] / value - 1:+.0%} off. Check the flags and the warm-up."
        for run in runs
        for key, value in run.measured.items()
        if abs(run.after[key] / value - 1) > _POOR_FIT[key]
    ]
    if max(scales.memory, scales.compute) > 1.6 or min(scales.memory, scales.compute) < 1 / 1.6:
        notes.append("The GPU's speed moved further than GPUs of one kind differ. Check the GPU, model and flags.")
    if len(runs) == 1:
        notes.append("One run cannot tell fixed costs from those that grow with load. Add one at another load.")
    return notes
