"""The report's distributions of latency: of all requests, by class, and by what the cache gave them."""

from collections.abc import Iterable
from random import Random

from dryserve.metrics.results import CACHED, E2E, FROM_HOST, FROM_STORAGE, GROUP, INPUT, QUEUE, TTFT, WIDTH, Results
from dryserve.report.charts import BLUE, COLOURS, GREEN, LEAST_MS, ORANGE, PURPLE, axis, label, latency_axis, plot
from dryserve.report.page import Chart, Section, Table
from dryserve.report.series import column, completed_by, mean
from dryserve.report.terminal import LATENCIES, latency_names
from dryserve.report.text import Json, figure, percent

_SAMPLE = 20_000
_SHARES = (*(step / 100 for step in range(100)), 0.995, 0.999, 1.0)
_LONGEST_NAME = 28
_OFFSETS = {"ttft": TTFT, "e2e_latency": E2E, "queue": QUEUE}
_STATISTICS = ("mean", "median", "p90", "p95", "p99")
_WARMTH = {"cold": ORANGE, "warm: GPU": BLUE, "warm: host": GREEN, "warm: storage": PURPLE}


def latency_section(summary: Json, results: Results) -> Section:
    by_class = completed_by(results, column(results, GROUP))
    largest = sorted(sorted(by_class, key=lambda group: -len(by_class[group]))[: len(COLOURS)])
    names = results.classes or ["all"]
    lines = [(names[group], colour, _sample(by_class[group])) for group, colour in zip(largest, COLOURS, strict=False)]
    charts = [_curves(results, key, lines) for key in ("ttft", "tpot", "e2e_latency", "queue")]
    titles = latency_names(summary)
    rows = [[title, *(figure(summary[f"{one}_{key}_ms"]) for one in _STATISTICS)] for key, title in titles.items()]
    text = "Each curve gives the share of completed requests that took no longer."
    if len(by_class) > len(largest):
        text += f" Only the {len(largest)} largest classes are drawn."
    return Section("Latency", [text], charts, Table(["ms", *_STATISTICS], rows))


def warmth_section(results: Results) -> Section:
    tokens = (column(results, offset) for offset in (INPUT, CACHED, FROM_HOST, FROM_STORAGE))
    groups = completed_by(results, map(_warmth, *tokens))
    lines = [(name, colour, _sample(groups[name])) for name, colour in _WARMTH.items() if name in groups]
    total = sum(map(len, groups.values()))
    table = []
    for name, _, _ in lines:
        rows = groups[name]
        means = [mean(results, INPUT, rows), *(mean(results, offset, rows) / 1e6 for offset in (QUEUE, TTFT))]
        table.append([name, f"{len(rows):,}", percent(len(rows) / total), *map(figure, means)])
    header = ["", "requests", "share", "mean prompt", "mean queue, ms", "mean TTFT, ms"]
    text = "A warm request found at least half of its prompt cached. It counts under the slowest tier that it read."
    charts = [_curves(results, key, lines) for key in ("queue", "ttft")]
    return Section("Cold and warm requests", [text], charts, Table(header, table))


def _warmth(prompt: int, cached: int, host: int, storage: int) -> str:
    if 2 * cached < prompt:
        return "cold"
    return "warm: storage" if storage else "warm: host" if host else "warm: GPU"


def _sample(rows: list[int]) -> list[int]:
    return rows if len(rows) <= _SAMPLE else Random(0).sample(rows, _SAMPLE)


def _curves(results: Results, key: str, lines: list[tuple[str, str, list[int]]]) -> Chart:
    traces: list[Json] = []
    ends = []
    for name, colour, rows in lines:
        if values := sorted(_nanoseconds(results, key, rows)):
            x = [values[min(int(share * len(values)), len(values) - 1)] / 1e6 for share in _SHARES]
            ends += [x[0], x[-1]]
            short = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
            traces.append({"name": label(short), "x": x, "y": _SHARES, "mode": "lines", "line": {"color": colour}})
    x_axis = latency_axis(ends)
    if x_axis.get("type") == "log":
        for trace in traces:
            trace["x"] = [max(value, LEAST_MS) for value in trace["x"]]
    y_axis = axis("", tickformat=".0%", hoverformat=".1%", range=[0, 1.02])
    return Chart(LATENCIES[key], "", plot(traces, x_axis, y_axis, hovermode="y unified", showlegend=len(lines) > 1))


def _nanoseconds(results: Results, key: str, rows: list[int]) -> Iterable[float]:
    if key != "tpot":
        return map(column(results, _OFFSETS[key]).__getitem__, rows)
    return [tpot for row in rows if (tpot := results.tpot_ns(row * WIDTH)) >= 0]
