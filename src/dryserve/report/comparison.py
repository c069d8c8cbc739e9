"""Predictions beside measurements, and what a profile holds."""

from statistics import median

from dryserve.calibration.compare import Comparison
from dryserve.cost.profile import Metric, Profile
from dryserve.report.text import printable, prose

_LABELS = {
    "mean_ttft_ms": "mean TTFT, ms",
    "median_ttft_ms": "median TTFT, ms",
    "p99_ttft_ms": "p99 TTFT, ms",
    "mean_tpot_ms": "mean TPOT, ms",
    "median_tpot_ms": "median TPOT, ms",
    "p99_tpot_ms": "p99 TPOT, ms",
    "p99_itl_ms": "p99 ITL, ms",
    "mean_e2e_latency_ms": "mean end to end, ms",
    "output_throughput": "output tokens/s",
}
_HEADLINES: dict[Metric, str] = {"mean_ttft_ms": "TTFT", "mean_tpot_ms": "TPOT", "output_throughput": "throughput"}


def format_comparisons(comparisons: list[Comparison]) -> str:
    lines = []
    for run in comparisons:
        lines += [run.name, _row("", "measured", "predicted", "error")]
        for key, label in _LABELS.items():
            if key in run.predicted:
                lines.append(_row(label, f"{run.measured[key]:,.2f}", *_against(run.predicted[key], run.measured[key])))
        lines += [*(prose(note, 8, "  Note:") for note in run.notes), ""]
    return printable([[*lines, f"Median error: {_medians([run.error for run in comparisons])}"]])


def format_calibration(profile: Profile, notes: list[str], path: str) -> str:
    lines = []
    for run in profile.runs:
        lines += [run.name, _row("", "measured", "before", "error", "after", "error")]
        for key, value in run.measured.items():
            cells = *_against(run.before[key], value), *_against(run.after[key], value)
            lines.append(_row(_LABELS[key], f"{value:,.2f}", *cells))
        lines.append("")
    for stage in ("before", "after"):
        errors = [
            {str(key): getattr(run, stage)[key] / value - 1 for key, value in run.measured.items()}
            for run in profile.runs
        ]
        lines.append(f"Median error {stage + ':':<8}{_medians(errors)}")
    return printable([[*lines, *(prose(note, 6, "Note:") for note in notes), *_closing(profile, path)]])


def format_kernels(profile: Profile, path: str) -> str:
    lines = [f"{profile.device}, as {profile.gpu}", _row("", "measured", "assumed")]
    for kernel in profile.kernels:
        assumed = "-" if kernel.assumed is None else f"{kernel.assumed:,.4g}"
        lines.append(_row(f"{kernel.name}, {kernel.unit}", f"{kernel.measured:,.4g}", assumed))
    return printable([[*lines, *_closing(profile, path)]])


def _closing(profile: Profile, path: str) -> list[str]:
    factors = ", ".join(f"{name} {value:g}" for name, value in profile.factors.items() if value != 1)
    return ["", f"Factors on times: {factors or 'all 1'}", f"Wrote {path}. Name it in a scenario's key `profile`."]


def _against(predicted: float, measured: float) -> tuple[str, str]:
    return f"{predicted:,.2f}", f"{predicted / measured - 1:+.1%}"


def _medians(errors: list[dict[str, float]]) -> str:
    found = {label: [abs(run[key]) for run in errors if key in run] for key, label in _HEADLINES.items()}
    return ", ".join(f"{label} {median(values):.1%}" for label, values in found.items() if values)


def _row(label: str, *cells: str) -> str:
    return f"  {label:<28}" + "".join(f" {cell:>11}" for cell in cells)
