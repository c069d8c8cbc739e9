"""The answer of a search, to read at a glance."""

from collections.abc import Sequence

from dryserve.report.candidates import (
    GOALS,
    choices,
    key_titles,
    latency_titles,
    load,
    searched,
    settings,
    speculation_lines,
    tail_titles,
    what_none_does,
)
from dryserve.report.terminal import engine_title, note_lines, pool_size, trust_lines, unmodelled_lines
from dryserve.report.text import Json, attained, figure, labelled, printable, prose, table, terminal_width, unbroken

_MOST_ROWS = 12
_MOST_POINTS = 100
_LAUNCHES = {"serve": "Launch", "prefill_serve": "Prefill"}
_WIDEST_TABLE = 200  # with no terminal to fit
_INDENT = 8  # of what stands under a row
_LEGEND = "Times are in ms. The share within the SLO is the worst hour's, with * if it is met."


def format_search(search: Json) -> str:
    candidates = search["candidates"]
    leaders = {f"Finalist {rank}": candidates[at] for rank, at in enumerate(search["finalists"], 1)}
    leaders |= {"Closest": search["closest"]} if search["closest"] else {}
    checks: dict[str, str] = {}
    sections = [_verdict(search), *(_finalist(title, one, search, checks) for title, one in leaders.items())]
    tables = [_front(search), _others(search)]
    sections += [*tables, _legend(search) if any(tables) else []]
    return printable([*sections, _speculation(search.get("speculation")), note_lines(search)])


def format_sweep(search: Json) -> str:
    """Every point in the order of `search`, so that a key's effect can be read down a column."""
    count = len(search["candidates"])
    statistics = ("median", *([] if search["goal"] == "no-slo" else [search["percentile"]]), "p99")
    titles = latency_titles(*statistics) | {"output_throughput": "tokens/s"}
    rows = _table(search, range(min(count, _MOST_POINTS)), titles, plain=("It costs", "Only"))
    sections = [[*rows, *_more(count - _MOST_POINTS)], _legend(search), _verdict(search)]
    if chosen := search["best"] or search["closest"]:
        title = "Finalist 1" if search["best"] else "Closest"
        sections.append(_finalist(title, {**chosen, "indistinguishable_from": []}, search, {}))
    return printable([*sections, note_lines(search)])


def format_capacity(found: Json) -> str:
    best, missed = found["best"], found["first_miss"]
    lines = [labelled("Capacity", load(best) if best else "none: the SLO is missed even at the lightest load tried")]
    if missed:
        lines += [labelled("Missed at", load(missed)), labelled("", missed["reason"])]
    sections: list[Sequence[str]] = [lines]
    if best:
        summary = best["summary"]
        result = labelled("At that load", _figures(summary, found["percentile"]))
        sections.append(
            [labelled("Serving", _serving(summary)), result, *trust_lines(summary), *unmodelled_lines(summary)]
        )
    return printable([*sections, _speculation(found["speculation"]), note_lines(found)])


def _speculation(found: Json | None) -> list[str]:
    lines = speculation_lines(found) if found else []
    return [labelled("" if at else "Speculation", line) for at, line in enumerate(lines)]


def _verdict(search: Json) -> list[str]:
    if best := search["best"]:
        lines = [labelled("Best", settings(best)), labelled("", f"{_price(best)}: {GOALS[search['goal']]}")]
    else:
        lines = [labelled("Best", f"none: no candidate {what_none_does(search)}")]
    return [*lines, labelled("Searched", searched(search["candidates"]))]


def _finalist(title: str, one: Json, search: Json, checks: dict[str, str]) -> list[str]:
    """`checks` has the benchmarks that were shown before, each with its finalist's title."""
    summary = one["summary"]
    lines = [
        labelled(title, settings(one)),
        labelled("Serving", f"{_serving(summary)}, {_price(one)}"),
        labelled("Result", _figures(summary, search["percentile"])),
        *([labelled("Why it misses", one["reason"])] if one["meets_slo"] is False else []),
        *trust_lines(summary)[:1],
    ]
    if one["at_risk"]:
        lines.append(labelled("At risk", "it misses the SLO if real latencies lie at the top of those ranges"))
    if alike := [f"finalist {search['finalists'].index(at) + 1}" for at in one.get("indistinguishable_from", [])]:
        text = f"cannot be told apart from {' or '.join(alike)}: the error bars cover the gap"
        lines.append(labelled("Too close", text))
    lines += unmodelled_lines(summary)
    lines += [unbroken(label, one[key]) for key, label in _LAUNCHES.items() if key in one]
    if (first := checks.setdefault(one["benchmark"], title)) != title:
        lines.append(labelled("Check with", f"the same as {first.lower()}"))
    else:
        lines.append(unbroken("Check with", one["benchmark"]))
    if (note := one["benchmark_note"]) and checks.setdefault(note, title) == title:
        lines.append(labelled("", note))
    return lines


def _serving(summary: Json) -> str:
    prefill = f" and {pool_size(summary['prefill'])} for prefill" if summary["prefill"] else ""
    return f"{engine_title(summary)}, {pool_size(summary)} (replicas x GPUs){prefill}"


def _price(one: Json) -> str:
    gpus = f"{one['gpus']:,} GPU{'s' * (one['gpus'] != 1)}"
    return gpus if one["cost_per_hour"] is None else f"{gpus} for ${one['cost_per_hour']:,.2f} an hour"


def _figures(summary: Json, tail: str) -> str:
    text = f"{tail} TTFT {figure(summary[f'{tail}_ttft_ms'])} ms, {tail} TPOT {figure(summary[f'{tail}_tpot_ms'])} ms"
    if summary["slo_attainment"] is None:
        return text
    overall, worst = attained(summary["slo_attainment"]), attained(summary["worst_hour_attainment"])
    return f"{text}, {overall} within the SLO ({worst} in the worst hour), goodput {figure(summary['goodput'])}/s"


def _front(search: Json) -> list[str]:
    if len(search["pareto"]) < 2:
        return []
    return [
        "Pareto front of cost against mean end-to-end latency",
        *_table(search, search["pareto"], tail_titles(search)),
    ]


def _others(search: Json) -> list[str]:
    """Those that come nearest to the best in cost."""
    candidates, shown = search["candidates"], {*search["finalists"], *search["pareto"]}
    others = [at for at, one in enumerate(candidates) if at not in shown and one != search["closest"]]
    if not others:
        return []
    aim = _cost(search["best"] or search["closest"] or {})

    def distance(at: int) -> tuple[bool, float]:
        return candidates[at]["status"] in ("ruled-out", "not-simulated"), abs(_cost(candidates[at]) - aim)

    nearest = sorted(sorted(others, key=distance)[:_MOST_ROWS], key=lambda at: _cost(candidates[at]))
    return ["Other candidates", *_table(search, nearest, tail_titles(search)), *_more(len(others) - _MOST_ROWS)]


def _cost(one: Json) -> float:
    return float(one.get("cost_per_hour") or one.get("gpus") or 0)


def _more(count: int) -> list[str]:
    return [f"... and {count:,} more, which --json lists."] if count > 0 else []


def _legend(search: Json) -> list[str]:
    if not any(one["summary"] for one in search["candidates"]):
        return []
    return [prose("Times are in ms." if search["goal"] == "no-slo" else _LEGEND)]


def _table(
    search: Json, positions: Sequence[int], figures: dict[str, str], plain: tuple[str, ...] = ("It costs",)
) -> list[str]:
    """A column for each searched key, or where those do not fit, the settings under each row.

    A reason that starts with one of `plain` is left out, as the figures give it.
    """
    candidates = [search["candidates"][at] for at in positions]
    judged = search["goal"] != "no-slo"
    titles = ["$/hour", "GPUs", *figures.values(), *["within SLO"] * judged]
    cells = [_cells(one, figures, judged) for one in candidates]
    keys, values = key_titles(search), choices(search)
    wide = [[*values[at], *row] for at, row in zip(positions, cells, strict=True)]
    lines, rows = table([*keys, *titles], wide, len(keys))
    if narrow := max(map(len, lines + rows)) > (terminal_width() or _WIDEST_TABLE):
        lines, rows = table(titles, cells)
    earlier = None
    for one, row in zip(candidates, rows, strict=True):
        lines += [row, *[prose(settings(one), _INDENT)] * narrow]
        if (reason := one["reason"]) and not (one["summary"] and reason.startswith(plain)):
            lines.append(prose("Likewise." if reason == earlier else reason, _INDENT))
        earlier = reason
    return lines


def _cells(one: Json, figures: dict[str, str], judged: bool) -> list[str]:
    summary = one["summary"] or {}
    cost = "-" if one["cost_per_hour"] is None else f"{one['cost_per_hour']:,.2f}"
    slo = attained(summary.get("worst_hour_attainment")) + ("*" if one["meets_slo"] else " ")
    return [cost, str(one["gpus"] or "-"), *(figure(summary.get(key)) for key in figures), *[slo] * judged]
