"""The report of a search."""

from dryserve.report.page import (
    BLUE,
    GREEN,
    GREY,
    Chart,
    Json,
    Page,
    Section,
    Table,
    axis,
    figure,
    interval,
    label,
    latency_axis,
    latency_tile,
    number,
    percent,
)

_MOST_ROWS = 1000
_MOST_POINTS = 3000
_FINALISTS = 4
_LONGEST_SETTING = 200
_LONGEST_HOVER = 60


def search_page(search: Json) -> Page:
    best = search["best"]
    ranked = sorted(search["candidates"], key=lambda one: (one != best, _rank(one)))
    simulated = [one for one in ranked if one["summary"]]
    meeting = sum(bool(one["meets_slo"]) for one in ranked)
    sections = [_front(simulated[:_MOST_POINTS]), _side_by_side(simulated[:_FINALISTS])] if simulated else []
    sections.append(_candidates(ranked))
    if search.get("notes"):
        sections.append(Section("Notes", search["notes"]))
    if best:
        verdict, tone = f"Best: {_settings(best)}.", "good" if best["meets_slo"] else ""
    elif any(one["meets_slo"] is None for one in simulated):
        verdict, tone = "The scenario has no SLO to choose by.", ""
    else:
        closest = f" Closest: {_settings(simulated[0])}." if simulated else ""
        verdict, tone = f"No candidate meets the SLO.{closest}", "bad"
    counts = f"{len(ranked):,} candidates, {len(simulated):,} simulated to the end, {meeting:,} meeting the SLO"
    return Page("Search for a deployment", counts, verdict, tone, _tiles(best) if best else [], sections)


def _rank(one: Json) -> tuple[bool, bool, float, float]:
    """Those that meet the SLO by cost, then the others by how close they came."""
    attained = 1 if one["meets_slo"] else (one["summary"] or {}).get("slo_attainment") or 0
    return not one["meets_slo"], not one["summary"], -attained, one["cost_per_hour"] or one["gpus"] or 0


def _settings(one: Json) -> str:
    return ", ".join(_pairs(one, _LONGEST_SETTING)) or "the scenario as it is"


def _pairs(one: Json, longest: int) -> list[str]:
    pairs = (f"{key}={value}" for key, value in one["settings"].items())
    return [pair if len(pair) <= longest else pair[: longest - 1] + "…" for pair in pairs]


def _tiles(best: Json) -> list[tuple[str, str, str]]:
    summary = best["summary"]
    return [
        ("Cost an hour", _dollars(best), f"{best['gpus']:,} GPUs, {summary['gpu']}"),
        ("Within the SLO", percent(summary["slo_attainment"]), f"{number(summary['goodput'])} requests/s"),
        latency_tile(summary, "ttft", "TTFT"),
        latency_tile(summary, "tpot", "TPOT"),
        ("Output tokens/s", number(summary["output_throughput"]), interval(summary, "output_throughput")),
    ]


def _dollars(one: Json) -> str:
    return "-" if one["cost_per_hour"] is None else f"${one['cost_per_hour']:,.2f}"


def _front(simulated: list[Json]) -> Section:
    cost = "gpus" if any(one["cost_per_hour"] is None for one in simulated) else "cost_per_hour"
    text = "No other candidate is both cheaper and faster than one on the line. Points are numbered as in the tables."
    charts = [
        _scatter(simulated, cost, "p99_ttft_ms", "p99 TTFT"),
        _scatter(simulated, cost, "p99_tpot_ms", "p99 TPOT"),
    ]
    return Section("Cost against latency", [text], charts)


def _scatter(simulated: list[Json], cost: str, key: str, name: str) -> Chart:
    points = [(one[cost], one["summary"][key], at, one) for at, one in enumerate(simulated, 1) if one["summary"][key]]
    front: list[tuple[float, float]] = []
    for x, y, _, one in sorted(points):
        # Refusing requests is no way to be fast.
        if (one["meets_slo"] or not one["summary"]["rejected"]) and (not front or y < front[-1][1]):
            front.append((x, y))
    traces: list[Json] = [
        {
            "name": "Pareto front",
            "x": [x for x, _ in front],
            "y": [y for _, y in front],
            "mode": "lines",
            "line": {"shape": "hv", "color": BLUE, "width": 1.5},
            "hoverinfo": "skip",
        }
    ]
    for title, meets, colour in (("no SLO", None, BLUE), ("misses the SLO", False, GREY), ("meets it", True, GREEN)):
        if chosen := [point for point in points if point[3]["meets_slo"] is meets]:
            traces.append(
                {
                    "name": title,
                    "x": [point[0] for point in chosen],
                    "y": [point[1] for point in chosen],
                    "text": [f"#{at}" if at <= _FINALISTS else "" for _, _, at, _ in chosen],
                    "hovertext": [
                        "<br>".join([f"#{at}", *map(label, _pairs(one, _LONGEST_HOVER))]) for _, _, at, one in chosen
                    ],
                    "mode": "markers+text",
                    "textposition": "top right",
                    "marker": {"color": colour, "size": 9, "line": {"color": "#fff", "width": 1}},
                    "hoverinfo": "x+y+text",
                }
            )
    x_axis = axis("GPUs" if cost == "gpus" else "dollars an hour", rangemode="tozero")
    return Chart(
        name, "", figure(traces, x_axis, latency_axis(point[1] for point in points), hovermode="closest", height=340)
    )


def _side_by_side(finalists: list[Json]) -> Section:
    summaries = [one["summary"] for one in finalists]
    keys = dict.fromkeys(key for one in finalists for key in one["settings"])
    rows = [[key, *(str(one["settings"].get(key, "-")) for one in finalists)] for key in keys]
    rows.append(["GPUs", *(f"{one['gpus']:,} x {one['summary']['gpu']}" for one in finalists)])
    rows.append(["Cost an hour", *map(_dollars, finalists)])
    rows.append(["SLO", *map(_outcome, finalists)])
    for title, key in (("Within the SLO", "slo_attainment"), ("Cache hits", "cache_hit_rate")):
        rows.append([title, *(percent(one[key]) for one in summaries)])
    for title, key in (
        ("Mean TTFT, ms", "mean_ttft_ms"),
        ("p99 TTFT, ms", "p99_ttft_ms"),
        ("Mean TPOT, ms", "mean_tpot_ms"),
        ("p99 TPOT, ms", "p99_tpot_ms"),
        ("Output tokens/s", "output_throughput"),
    ):
        rows.append([title, *(f"{number(one[key])} ({interval(one, key)})".removesuffix(" ()") for one in summaries)])
    rows.append(["Bottleneck", *((one.get("diagnosis") or {}).get("bottleneck") or "-" for one in summaries)])
    rows.append(["Not modelled", *(", ".join(one["unmodelled_flags"]) or "-" for one in summaries)])
    commands = [
        (f"#{at}: {title}", one[key])
        for at, one in enumerate(finalists, 1)
        for title, key in (("launch", "serve"), ("check with", "benchmark"))
        if one.get(key)
    ]
    header = ["", *(f"#{at}" for at in range(1, len(finalists) + 1))]
    return Section("Side by side", table=Table(header, rows, range(len(header))), commands=commands)


def _candidates(ranked: list[Json]) -> Section:
    header = ["#", "settings", "GPUs", "an hour", "p99 TTFT, ms", "p99 TPOT, ms", "tokens/s", "within SLO", "outcome"]
    rows = []
    for at, one in enumerate(ranked[:_MOST_ROWS], 1):
        summary = one["summary"] or {}
        figures = [number(summary.get(key)) for key in ("p99_ttft_ms", "p99_tpot_ms", "output_throughput")]
        figures.append(percent(summary.get("slo_attainment")))
        outcome = one.get("reason") or _outcome(one)
        rows.append([str(at), _settings(one), str(one["gpus"] or "-"), _dollars(one), *figures, outcome])
    cut = [f"The first {_MOST_ROWS:,} of {len(ranked):,}. The JSON has them all."] if len(ranked) > _MOST_ROWS else []
    return Section("Candidates", cut, table=Table(header, rows, (1, 8)))


def _outcome(one: Json) -> str:
    if not one["summary"]:
        return "not simulated"
    return "-" if one["meets_slo"] is None else "met" if one["meets_slo"] else "missed"
