"""The parts of an HTML report. They hold plain text, which the template escapes."""

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from jinja2 import Template
from msgspec import Struct

from dryserve.report.text import Json, figure

Tile = tuple[str, str, str]  # label, value, detail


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
    commands: Sequence[tuple[str, str, str]] = ()  # label, command, note


class Page(Struct):
    title: str
    subtitle: str
    verdict: str
    tone: str  # good, bad or empty
    tiles: Sequence[Tile]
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


def speed_tiles(summary: Json) -> list[Tile]:
    output = "Output tokens/s", figure(summary["output_throughput"]), interval(summary, "output_throughput")
    return [_latency_tile(summary, "ttft", "TTFT"), _latency_tile(summary, "tpot", "TPOT"), output]


def _latency_tile(summary: Json, key: str, name: str) -> Tile:
    detail = [interval(summary, f"mean_{key}_ms"), f"p99 {figure(summary[f'p99_{key}_ms'])} ms"]
    return f"Mean {name}", f"{figure(summary[f'mean_{key}_ms'])} ms", "\n".join(filter(None, detail))


def interval(summary: Json, key: str) -> str:
    bars = summary["error_bars"] or {}
    return f"{bars['level']:.0%} likely {figure(bars[key][0])} to {figure(bars[key][1])}" if bars.get(key) else ""
