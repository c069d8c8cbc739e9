"""The report's timeline of single steps, on the host and on the GPU."""

from typing import NamedTuple

from dryserve.metrics.meter import Timeline
from dryserve.report.charts import BLUE, GREEN, ORANGE, PURPLE, axis, plot
from dryserve.report.page import Chart, Section
from dryserve.report.series import Launch, launches, scheduler_names
from dryserve.report.text import Json

_MOST_SCHEDULERS = 4
_MOST_STEPS = 10_000
_STEPS_AROUND = 2000  # steps out of view are added until there are this many
_LAUNCHES_IN_VIEW = 20
_STEPS_IN_VIEW = 100  # more would merge into one bar
_COLOURS = {"host": PURPLE, "prefill": ORANGE, "mixed": GREEN, "decode": BLUE}
_CAPTION = (
    "A busy moment early in the run; drag to move. Host work is drawn just before the step that it launches. "
    "A stretch of like decode steps is one GPU bar, gaps included."
)


class _Bar(NamedTuple):
    lane: str
    start: int
    end: int
    text: str = ""


def step_section(timeline: Timeline) -> Section | None:
    if not (kept := launches(timeline)):
        return None
    shown = _first_schedulers(timeline, {launch.meter for launch in kept})
    names = scheduler_names(timeline.meters)
    leading = {shown[0], *(meter for meter in shown if timeline.meters[meter].prefills_only)}
    start, end = _view(sorted((one for one in kept if one.meter in leading), key=lambda one: one.start))
    bars = _bars([launch for launch in kept if launch.meter in shown], names, start, end)
    lanes = [f"{names[meter]} {part}" for meter in shown for part in ("CPU", "GPU")]
    drawn = plot(
        [_trace(kind, found, start) for kind, found in bars.items() if found],
        axis(f"ms, from {start / 1e9:,.3f} s", range=[0, (end - start) / 1e6], tickformat=",~f"),
        axis("", type="category", categoryarray=lanes, autorange="reversed", fixedrange=True, ticklabelstandoff=6),
        barmode="overlay",
        hovermode="closest",
        dragmode="pan",
        height=90 + 34 * len(lanes),
    )
    return Section("CPU and GPU", charts=[Chart("", _CAPTION, drawn, wide=True)])


def _first_schedulers(timeline: Timeline, meters: set[int]) -> list[int]:
    """As many from a prefill pool as from those that decode."""
    pools: dict[bool, list[int]] = {}
    for meter in sorted(meters):
        pools.setdefault(timeline.meters[meter].prefills_only, []).append(meter)
    return [meter for pool in pools.values() for meter in pool[: _MOST_SCHEDULERS // len(pools)]]


def _view(own: list[Launch]) -> tuple[int, int]:
    """Of the stretches that open with a prefill, a short one: it has steps to see, and little idle time."""
    count = min(_LAUNCHES_IN_VIEW, len(own))
    possible = range(len(own) - count + 1)
    firsts = [at for at in possible if own[at].prefills] or list(possible)
    first = sorted(firsts, key=lambda at: own[at + count - 1].end - own[at].host)[len(firsts) // 10]
    room, end = _STEPS_IN_VIEW, 0
    for launch in own[first : first + count]:
        end = max(end, launch.start + (launch.end - launch.start) * min(room, launch.steps) // launch.steps)
        if (room := room - launch.steps) <= 0:
            break
    return own[first].host, end


def _bars(kept: list[Launch], names: list[str], start: int, end: int) -> dict[str, list[_Bar]]:
    """By kind, for the launches in view and those nearest to it."""
    bars: dict[str, list[_Bar]] = {kind: [] for kind in _COLOURS}
    for one in sorted(kept, key=lambda one: max(start - one.end, one.start - end, 0)):
        name = names[one.meter]
        for step in range(min(one.steps, _MOST_STEPS - len(bars["host"]))):
            shift = step * (one.end - one.start) // one.steps
            bars["host"].append(_Bar(f"{name} CPU", one.host + shift, one.start + shift))
        text = f"{one.decodes:,} decodes, {one.prefills:,} prefills of {one.prefill_tokens:,} tokens"
        if one.steps > 1:
            text = f"{one.steps:,} steps of {one.decodes:,} decodes"
        bars[one.kind].append(_Bar(f"{name} GPU", one.start, one.end, text))
        if len(bars["host"]) >= (_MOST_STEPS if start <= one.end and one.start <= end else _STEPS_AROUND):
            break
    return bars


def _trace(kind: str, bars: list[_Bar], origin: int) -> Json:
    lengths = [(bar.end - bar.start) / 1e6 for bar in bars]
    return {
        "type": "bar",
        "orientation": "h",
        "name": kind,
        "y": [bar.lane for bar in bars],
        "base": [(bar.start - origin) / 1e6 for bar in bars],
        "x": lengths,
        "hovertext": [f"{length:,.2f} ms<br>{bar.text}" for length, bar in zip(lengths, bars, strict=True)],
        "hoverinfo": "text+name",
        "marker": {"color": _COLOURS[kind], "line": {"color": "#fff", "width": 0 if kind == "host" else 0.5}},
    }
