"""The colours, axes and plots of an HTML report, as Plotly reads them."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from dryserve.report.text import Json

COLOURS = ("#2a6fdb", "#e8862a", "#16835b", "#8e5bd0", "#c8372d", "#2ba6b8", "#8a6d3b", "#d25fa6")
BLUE, ORANGE, GREEN, PURPLE, RED = COLOURS[:5]
GREY = "#a9b2bf"
LEAST_MS = 0.1  # a logarithmic axis has no place for no wait at all


def plot(traces: list[Json], x: Json, y: Json, **layout: Any) -> Json:
    return {
        "data": traces,
        "layout": {
            "height": 260,
            "margin": {"l": 56, "r": 16, "t": 28, "b": 42},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#39434f"},
            "colorway": COLOURS,
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
            "hovermode": "x unified",
            "xaxis": x,
            "yaxis": y,
            **layout,
        },
    }


def axis(title: str, **settings: Any) -> Json:
    return {
        "title": {"text": title, "standoff": 8, "font": {"size": 12}},
        "gridcolor": "#edf0f4",
        "zeroline": False,
        "automargin": True,
        **settings,
    }


def latency_axis(values: Iterable[float | None], far: float = 30) -> Json:
    """Logarithmic where the largest value is `far` times the least."""
    known = [max(value, LEAST_MS) for value in values if value is not None]
    spread = max(known) / min(known) if known else 1
    if spread < far:
        return axis("ms", rangemode="nonnegative", tickformat=",~f", hoverformat=",.1f")
    factors = (1, 2, 3, 5, 7) if spread < 30 else (1, 3) if spread < 1000 else (1,)
    ticks = [factor * 10.0**power for power in range(-1, 12) for factor in factors]
    texts = [f"{tick:,.1f}".removesuffix(".0") for tick in ticks]
    return axis("ms", type="log", tickvals=ticks, ticktext=texts, hoverformat=",.1f")


def label(text: str) -> str:
    """Plotly reads tags and entities in its labels."""
    return escape(text, quote=False)


def share_bars(title: str, names: Sequence[str], shares: Sequence[float], texts: list[str], colours: list[str]) -> Json:
    """From the bottom up, each with its text beside it."""
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": shares,
        "y": [label(name) for name in names],
        "text": texts,
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "marker": {"color": colours},
    }
    margin = {"l": 56, "r": 12 + 7 * max(map(len, texts)), "t": 4, "b": 42}
    x_axis = axis(title, tickformat=".0%", range=[0, 1])
    return plot([bars], x_axis, axis("", ticklabelstandoff=6), height=50 + 22 * len(names), margin=margin)
