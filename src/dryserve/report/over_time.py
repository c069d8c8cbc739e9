"""The report's charts of the whole run over time."""

from dryserve.report.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, axis, latency_axis, plot
from dryserve.report.page import Chart, Section
from dryserve.report.text import Json, time_unit

Series = dict[str, list[float | None]]


def time_section(series: Series, summary: Json) -> Section:
    load = [("arrivals_per_s", "arrive", GREY), ("completions_per_s", "complete", BLUE)]
    load += [("rejections_per_s", "are rejected", RED)] if summary["rejected"] else []
    ttft = [("mean_ttft_ms", "mean", BLUE), ("max_ttft_ms", "longest", ORANGE)]
    count, share = axis("requests", rangemode="tozero"), axis("", tickformat=".0%", range=[0, 1.02])
    charts = [
        _chart(series, "Load", "", axis("requests/s", rangemode="tozero"), load),
        _chart(
            series, "TTFT, by time of arrival", "", latency_axis(series["mean_ttft_ms"] + series["max_ttft_ms"]), ttft
        ),
    ]
    if any(series["busy"]):
        busy = [("kv_usage", "KV in use by requests", ORANGE), ("busy", "GPU busy", BLUE)]
        charts += [
            _chart(series, "Queue", "Summed over replicas", count, [("queued", "waiting", RED)]),
            _chart(series, "Batch", "Summed over replicas", count, [("batch", "running", BLUE)]),
            _chart(series, "KV cache and GPUs", "The mean of all replicas", share, busy),
        ]
    if summary["cache_hit_rate"]:
        tiers = [("device_hit_rate", "GPU", BLUE), ("host_hit_rate", "host", GREEN)]
        tiers.append(("storage_hit_rate", "storage", PURPLE))
        tiers = [tiers[0], *(tier for tier in tiers[1:] if summary[tier[0]])]
        hits = _chart(series, "Cache hits by tier", "Of the prompt tokens that arrive", share, tiers)
        for trace in hits.figure["data"]:
            trace |= {"type": "bar", "marker": {"color": trace.pop("line")["color"]}}
        hits.figure["layout"] |= {"barmode": "stack", "bargap": 0}
        charts.append(hits)
    return Section("Over time", charts=charts)


def _chart(series: Series, title: str, caption: str, y_axis: Json, lines: list[tuple[str, str, str]]) -> Chart:
    middles = [
        (start or 0) + (span or 0) / 2 for start, span in zip(series["time_s"], series["interval_s"], strict=True)
    ]
    end = sum(span or 0 for span in series["interval_s"])
    unit, size = time_unit(end, 3)
    traces = [
        {
            "name": name,
            "x": [middle / size for middle in middles],
            "y": series[key],
            "mode": "lines",
            "connectgaps": True,
            "line": {"color": colour, "width": 1.5},
        }
        for key, name, colour in lines
    ]
    x_axis = axis("seconds" if size == 1 else unit, range=[0, end / size], hoverformat=",.4~r")
    return Chart(title, caption, plot(traces, x_axis, y_axis, showlegend=True))
