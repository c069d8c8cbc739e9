"""What `dryserve verify` found."""

from typing import Any

from dryserve.units import MS
from dryserve.verification import Step, Verdict

_MOST_EQUAL_ROWS = 8


def format_verdict(verdict: Verdict) -> str:
    difference = verdict.difference
    if difference is None:
        return f"The fast and real schedulers are identical: {verdict.steps:,} steps, {verdict.requests:,} requests.\n"
    fast, real = _fields(difference.fast), _fields(difference.real)
    lines = [f"The fast and real schedulers first differ at {difference.where}.", "", _line(" ", "", "fast", "real")]
    equal = 0
    for name in fast | real:
        same = fast.get(name) == real.get(name)
        equal += same
        if not same or equal <= _MOST_EQUAL_ROWS:
            lines.append(_line(" " if same else "*", name, fast.get(name, "-"), real.get(name, "-")))
    if equal > _MOST_EQUAL_ROWS:
        lines.append(f"  and {equal - _MOST_EQUAL_ROWS:,} more that are equal")
    return "\n".join(lines) + "\n"


def _fields(side: Step | dict[str, Any] | None) -> dict[str, Any]:
    if not isinstance(side, Step):
        return side or {}
    times = {"start, ms": side.start_ps / MS, "end, ms": side.end_ps / MS}
    return times | {f"request {request}": f"{new:,} new of {context:,}" for request, new, context in side.rows}


def _line(mark: str, name: str, fast: object, real: object) -> str:
    return f"{mark} {name:<18}{fast!s:>26}{real!s:>26}"
