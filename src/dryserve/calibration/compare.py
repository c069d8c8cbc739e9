"""A prediction beside a measured run."""

from typing import Any

from msgspec import Struct

from dryserve.calibration.runs import MeasuredRun
from dryserve.cost.scales import Scales
from dryserve.deployment.deploy import deploy
from dryserve.errors import InputError
from dryserve.simulation import run


class Comparison(Struct, frozen=True):
    name: str
    measured: dict[str, float]
    predicted: dict[str, float]
    error: dict[str, float]  # 0.05 is a prediction 5% above the measurement
    notes: list[str]


def predict(measured: MeasuredRun, scales: Scales | None = None) -> dict[str, Any]:
    """The summary of the simulated run."""
    try:
        summary = run(measured.scenario, deployment=deploy(measured.scenario, scales)).summary
    except InputError as error:
        raise InputError(f"{measured.name}: {error}") from None
    if not summary["completed"]:
        reasons = ", ".join(summary["rejected_by_reason"])
        raise InputError(
            f"{measured.name}: the simulated server refuses every request ({reasons}). Check the scenario."
        )
    return summary


def compare(measured: MeasuredRun) -> Comparison:
    summary = predict(measured)
    predicted = {key: summary[key] for key in measured.measured if summary[key] is not None}
    error = {key: value / measured.measured[key] - 1 for key, value in predicted.items()}
    return Comparison(measured.name, measured.measured, predicted, error, doubts(measured, summary) + summary["notes"])


def doubts(measured: MeasuredRun, summary: dict[str, Any]) -> list[str]:
    """Why the simulated run may not be the one that was measured."""
    notes = list(measured.notes)
    if summary["unmodelled_flags"]:
        notes.append(f"Not modelled: {', '.join(summary['unmodelled_flags'])}.")
    if summary["rejected"]:
        notes.append(f"The simulated server refuses {summary['rejected']:,} requests.")
    simulated = summary["total_input_tokens"] / summary["completed"]
    if measured.input_tokens and abs(simulated / measured.input_tokens - 1) > 0.1:
        notes.append(
            f"The client's mean prompt had {measured.input_tokens:,.0f} tokens, and ours has {simulated:,.0f}."
        )
    return notes
