"""The report's account of what limits a run: the diagnosis, the time split, and the busiest links."""

from dryserve.report.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, axis, plot, share_bars
from dryserve.report.page import Chart, Section
from dryserve.report.terminal import fabric_facts
from dryserve.report.text import Json, figure, percent

_PART_COLOURS = {"queue": GREY, "compute": BLUE, "memory": GREEN, "host": PURPLE, "network": ORANGE}


def bottleneck_section(summary: Json) -> Section | None:
    if not (diagnosis := summary["diagnosis"]):
        return None
    causes, shares = zip(*sorted(diagnosis["shares"].items(), key=lambda item: item[1]), strict=True)
    mark = BLUE if diagnosis["bottleneck"] == "gpu" else RED
    names = ["their own steps" if cause == "gpu" else cause for cause in causes]
    colours = [mark if cause == diagnosis["bottleneck"] else GREY for cause in causes]
    drawn = share_bars("share of the requests' time", names, shares, [f"{share:.0%}" for share in shares], colours)
    charts = [Chart("", "", drawn, True), _time_split(summary["time_split_ms"])]
    return Section(f"Bottleneck: {diagnosis['bottleneck']}", [diagnosis["explanation"]], charts)


def _time_split(split: dict[str, float]) -> Chart:
    total = sum(split.values())
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "x": [time],
            "y": [""],
            "name": f"{part}: {figure(time)} ms",
            "text": [f"{time / total:.0%}" if time >= 0.03 * total else ""],
            "textposition": "inside",
            "insidetextanchor": "middle",
            "hoverinfo": "skip",
            "marker": {"color": _PART_COLOURS[part]},
        }
        for part, time in split.items()
    ]
    drawn = plot(bars, axis("ms", range=[0, total], tickformat=",~f"), axis(""), height=130, barmode="stack")
    return Chart("The mean request", "From end to end. Here the host includes the API server.", drawn, True)


def network_section(network: Json | None) -> Section | None:
    if network is None:
        return None
    facts = [f"{name}: {text}." for name, text in fabric_facts(network).items()]
    if not (links := network["links"][::-1]):
        return Section("Network", [*facts, "Nothing crosses the fabric."])
    names, shares = ([link[key] for link in links] for key in ("name", "utilization"))
    texts = [f"{percent(link['utilization'])}, {figure(link['gb'])} GB" for link in links]
    drawn = share_bars("share of the link's rate, over the whole run", names, shares, texts, [ORANGE] * len(links))
    return Section("Network", facts, [Chart("The busiest links", "Each direction counts by itself.", drawn, True)])
