"""The report of a search."""

from collections import defaultdict
from math import inf

from dryserve.report.candidates import (
    GOALS,
    choices,
    key_titles,
    pairs,
    searched,
    speculation_lines,
    tail_titles,
    what_none_does,
)
from dryserve.report.charts import BLUE, GREEN, GREY, RED, axis, label, latency_axis, plot
from dryserve.report.page import Chart, Page, Section, Table, Tile, interval, speed_tiles
from dryserve.report.text import Json, attained, figure, percent

_MOST_CANDIDATES = 1000
_LONGEST_SETTING = 200
_LONGEST_HOVER = 70
_FAR = 5  # an overloaded candidate would flatten all the others on a linear axis
_PLACES = ("bottom left", "bottom right", "top left", "top right")  # of labels, as finalists lie close together
_COMMANDS = {"serve": "launch", "prefill_serve": "launch for prefill", "benchmark": "check with"}
_FIGURES = {
    "mean_ttft_ms": "Mean TTFT, ms",
    **{f"{tail}_ttft_ms": f"{tail} TTFT, ms" for tail in ("p90", "p95", "p99")},
    "mean_tpot_ms": "Mean TPOT, ms",
    **{f"{tail}_tpot_ms": f"{tail} TPOT, ms" for tail in ("p90", "p95", "p99")},
    "mean_e2e_latency_ms": "Mean end to end, ms",
    "output_throughput": "Output tokens/s",
    "goodput": "Goodput, requests/s",
}


def search_page(search: Json) -> Page:
    candidates, best, closest = search["candidates"], search["best"], search["closest"]
    leaders = search["finalists"] or ([candidates.index(closest)] if closest else [])
    others = sorted(range(len(candidates)), key=lambda at: (at not in search["pareto"], _rank(candidates[at])))
    order = list(dict.fromkeys([*leaders, *others]))[:_MOST_CANDIDATES]
    ranked, values = [candidates[at] for at in order], choices(search)
    sections = []
    if any(one["summary"] for one in ranked):
        sections.append(_front(search, ranked, len(leaders)))
    if leaders:
        sections.append(_side_by_side(search, leaders, values))
    if search.get("speculation"):
        sections.append(_speculation(search["speculation"]))
    sections.append(_candidates(search, order, values))
    if search["notes"]:
        sections.append(Section("Notes", search["notes"]))
    tone = {True: "good", False: "bad", None: ""}[best["meets_slo"] if best else False]
    subtitle = f"dryserve looked at {searched(candidates)}"
    return Page("Search for a deployment", subtitle, _verdict(search), tone, _tiles(best) if best else [], sections)


def _verdict(search: Json) -> str:
    if best := search["best"]:
        risk = " It would miss the SLO at the top of its error bars." if best["at_risk"] else ""
        caveat = " It misses the SLO." if best["meets_slo"] is False else risk
        return f"Best: {_settings(best)}. It is {GOALS[search['goal']]}.{caveat}"
    closest = search["closest"]
    nearest = f" Closest: {_settings(closest)}. {closest['reason']}" if closest else ""
    return f"No candidate {what_none_does(search)}.{nearest}"


def _rank(one: Json) -> tuple[bool, bool, float]:
    return not one["meets_slo"], not one["summary"], one["cost_per_hour"] or one["gpus"] or inf


def _settings(one: Json) -> str:
    return ", ".join(map(_shortened, pairs(one)))


def _shortened(text: str, longest: int = _LONGEST_SETTING) -> str:
    """Commands tend to differ at their two ends."""
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 :]}"


def _tiles(best: Json) -> list[Tile]:
    summary = best["summary"]
    tiles = [("Cost an hour", _dollars(best), f"GPUs: {best['gpus']:,}")]
    if summary["slo_attainment"] is not None:
        worst = f"{attained(summary['worst_hour_attainment'])} in the worst hour"
        tiles.append(("Within the SLO", attained(summary["slo_attainment"]), worst))
    return [*tiles, *speed_tiles(summary)]


def _dollars(one: Json) -> str:
    return "-" if one["cost_per_hour"] is None else f"${one['cost_per_hour']:,.2f}"


def _front(search: Json, ranked: list[Json], leaders: int) -> Section:
    front, tail, slo = [search["candidates"][at] for at in search["pareto"]], search["percentile"], search["slo"] or {}
    cost = "gpus" if any(one["cost_per_hour"] is None for one in ranked if one["summary"]) else "cost_per_hour"
    limits = {"mean_e2e_latency_ms": None} | {f"{tail}_{key}": slo.get(key) for key in ("ttft_ms", "tpot_ms")}
    charts = [_scatter(ranked, cost, key, leaders, limit) for key, limit in limits.items()]
    charts[0].wide = True
    line = {
        "name": "Pareto front",
        "x": [one[cost] for one in front],
        "y": [one["summary"]["mean_e2e_latency_ms"] for one in front],
        "mode": "lines",
        "line": {"shape": "hv", "color": BLUE, "width": 1.5},
        "hoverinfo": "skip",
    }
    if len(front) > 1:
        charts[0].figure["data"].insert(0, line)
    text = "Each point is a candidate that was simulated to the end, numbered as in the tables."
    if any(limits.values()):
        text += " A dashed line is the SLO's limit. A point under it may still miss, as in its worst hour."
    return Section("Cost against latency", [text], charts)


def _scatter(ranked: list[Json], cost: str, key: str, leaders: int, limit: float | None) -> Chart:
    points = {at: one for at, one in enumerate(ranked, 1) if one["summary"] and one["summary"][key]}
    traces = []
    for name, meets, colour in (
        ("no SLO", None, BLUE),
        ("misses the SLO", False, GREY),
        ("meets the SLO", True, GREEN),
    ):
        if chosen := {at: one for at, one in reversed(points.items()) if one["meets_slo"] is meets}:
            traces.append(
                {
                    "name": name,
                    "x": [one[cost] for one in chosen.values()],
                    "y": [one["summary"][key] for one in chosen.values()],
                    "text": [f"#{at}" if at <= leaders else "" for at in chosen],
                    "textposition": [_PLACES[(at - 1) % len(_PLACES)] for at in chosen],
                    "hovertext": [_hover(at, one) for at, one in chosen.items()],
                    "hoverinfo": "x+y+text",
                    "mode": "markers+text",
                    "marker": {
                        "color": colour,
                        "size": [16 if at == 1 else 9 for at in chosen],
                        "symbol": ["star" if at == 1 else "circle" for at in chosen],
                        "opacity": 1,
                    },
                }
            )
    x_axis = axis("GPUs" if cost == "gpus" else "dollars an hour", rangemode="tozero")
    y_axis = latency_axis([limit, *(one["summary"][key] for one in points.values())], _FAR)
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": limit, "y1": limit}
    shapes = [line | {"line": {"color": RED, "width": 1, "dash": "dash"}}] if limit else []
    drawn = plot(traces, x_axis, y_axis, hovermode="closest", height=320, showlegend=True, shapes=shapes)
    return Chart(_FIGURES[key].removesuffix(", ms"), "", drawn)


def _hover(number: int, one: Json) -> str:
    return "<br>".join([f"#{number}", *(label(_shortened(pair, _LONGEST_HOVER)) for pair in pairs(one))])


def _side_by_side(search: Json, leaders: list[int], values: list[tuple[str, ...]]) -> Section:
    finalists = [search["candidates"][at] for at in leaders]
    rows = [list(row) for row in zip(search["search"], *(values[at] for at in leaders), strict=True)]
    columns = [_facts(one, leaders) for one in finalists]
    facts = ([title, *(column[title] for column in columns)] for title in columns[0])
    rows += [row for row in facts if set(row[1:]) != {"-"}]
    commands: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for at, one in enumerate(finalists, 1):
        for key, title in _COMMANDS.items():
            if key in one:
                note = one["benchmark_note"] if key == "benchmark" else None
                commands[title, one[key], note or ""].append(f"#{at}")
    shared = [(f"{', '.join(users)}: {title}", command, note) for (title, command, note), users in commands.items()]
    header = ["", *(f"#{at}" for at in range(1, len(finalists) + 1))]
    return Section("Side by side", table=Table(header, rows, range(len(header)), scrolls=False), commands=shared)


def _speculation(found: Json) -> Section:
    trials = found["trials"]
    lines = [
        {"name": name, "x": [trial["rate"] for trial in trials], "y": [trial[key] for trial in trials]}
        for key, name in (("e2e_ms", "with speculation"), ("plain_e2e_ms", "without"))
    ]
    y_axis = latency_axis(trial[key] for trial in trials for key in ("e2e_ms", "plain_e2e_ms"))
    drawn = plot(lines, axis("requests/s", rangemode="tozero"), y_axis, showlegend=True)
    verdict, at_own_load, *candidate = speculation_lines(found)
    text = f"{' '.join(['Speculation', *candidate])}: it {verdict}; {at_own_load}."
    return Section("When speculation pays", [text], [Chart("Mean end to end", "", drawn, wide=True)])


def _facts(one: Json, numbers: list[int]) -> dict[str, str]:
    summary = one["summary"]
    slo = {True: "met", False: "missed", None: "-"}[one["meets_slo"]]
    alike = [f"#{numbers.index(other) + 1}" for other in one.get("indistinguishable_from", [])]
    return {
        "GPUs": f"{one['gpus']:,}",
        "Cost an hour": _dollars(one),
        "SLO": slo + (", but not at the top of the error bars" if one["at_risk"] else ""),
        "Within the SLO": attained(summary["slo_attainment"]),
        "In the worst hour": attained(summary["worst_hour_attainment"]),
        **{title: f"{figure(summary[key])}\n{interval(summary, key)}".strip() for key, title in _FIGURES.items()},
        "Cache hits": percent(summary["cache_hit_rate"]),
        "Bottleneck": (summary.get("diagnosis") or {}).get("bottleneck", "-"),
        "Cannot be told from": ", ".join(alike) or "-",
        "Not modelled": ", ".join(summary["unmodelled_flags"]) or "-",
    }


def _candidates(search: Json, order: list[int], values: list[tuple[str, ...]]) -> Section:
    keys, figures, total = key_titles(search), tail_titles(search), len(search["candidates"])
    header = ["#", *keys, "GPUs", "an hour", *figures.values(), "within SLO", "why not"]
    rows = []
    for number, at in enumerate(order, 1):
        one = search["candidates"][at]
        summary = one["summary"] or {}
        cells = [*(figure(summary.get(key)) for key in figures), attained(summary.get("worst_hour_attainment"))]
        cost = [str(one["gpus"] or "-"), _dollars(one)]
        rows.append([str(number), *map(_shortened, values[at]), *cost, *cells, one["reason"] or ""])
    text = "Times are in ms. The share within the SLO is the worst hour's."
    text += f" These are the first {len(order):,} of {total:,}; search.json has all." if total > len(order) else ""
    return Section("Candidates", [text], table=Table(header, rows, (*range(1, len(keys) + 1), len(header) - 1)))
