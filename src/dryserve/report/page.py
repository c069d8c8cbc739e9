"""The parts of an HTML report. They hold plain text, which the template escapes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.util import find_spec
from typing import Any

from jinja2 import Template
from msgspec import Struct

COLOURS = ("#2a6fdb", "#e8862a", "#16835b", "#8e5bd0", "#c8372d", "#2ba6b8", "#8a6d3b", "#d25fa6")
BLUE, ORANGE, GREEN, PURPLE, RED = COLOURS[:5]
GREY = "#a9b2bf"
LEAST_MS = 0.1  # a logarithmic axis has no place for no wait at all
Json = dict[str, Any]


class Chart(Struct):
    title: str
    caption: str
    figure: Json
    wide: bool = False


class Table(Struct):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: Sequence[int] = (0,)  # the columns that are not numbers
    scrolls: bool = True


class Section(Struct):
    title: str
    paragraphs: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    table: Table | None = None
    commands: Sequence[tuple[str, str]] = ()


class Page(Struct):
    title: str
    subtitle: str
    verdict: str
    tone: str  # good, bad or empty
    tiles: Sequence[tuple[str, str, str]]  # label, value, detail
    sections: Sequence[Section]


def render(page: Page) -> Iterator[str]:
    # Plotly's own Python takes longer to import than a small run takes in all.
    spec = find_spec("plotly")
    assert spec is not None and spec.origin is not None
    plotly = _read(os.path.dirname(spec.origin), "package_data", "plotly.min.js")
    template: Template = Template(_read(os.path.dirname(__file__), "page.html"), autoescape=True, trim_blocks=True)
    return template.generate(page=page, plotly=plotly)


def _read(*path: str) -> str:
    with open(os.path.join(*path), encoding="utf-8") as file:
        return file.read()


def figure(traces: list[Json], x: Json, y: Json, **layout: Any) -> Json:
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


def latency_axis(values: Iterable[float | None]) -> Json:
    """Logarithmic where the values are far apart."""
    known = [max(value, LEAST_MS) for value in values if value is not None]
    spread = max(known) / min(known) if known else 1
    if spread < 30:
        return axis("ms", rangemode="nonnegative", tickformat=",~f", hoverformat=",.1f")
    ticks = [factor * 10.0**power for power in range(-1, 12) for factor in ((1, 3) if spread < 1000 else (1,))]
    texts = [f"{tick:,.1f}".removesuffix(".0") for tick in ticks]
    return axis("ms", type="log", tickvals=ticks, ticktext=texts, hoverformat=",.1f")


def label(text: str) -> str:
    """Plotly reads tags and entities in its labels."""
    return escape(text, quote=False)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def latency_tile(summary: Json, key: str, name: str) -> tuple[str, str, str]:
    detail = [interval(summary, f"mean_{key}_ms"), f"p99 {number(summary[f'p99_{key}_ms'])} ms"]
    return f"Mean {name}", f"{number(summary[f'mean_{key}_ms'])} ms", "\n".join(filter(None, detail))


def interval(summary: Json, key: str) -> str:
    bars = summary["error_bars"] or {}
    return f"{bars['level']:.0%} likely {number(bars[key][0])} to {number(bars[key][1])}" if bars.get(key) else ""
