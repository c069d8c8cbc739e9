"""What `dryserve net` prints."""

from dryserve.network.keys.scale_up import PRESETS
from dryserve.report.text import Json, columns, figure, labelled, printable

_COLUMNS = ("min", "median", "p99", "max")


def format_network(summary: Json) -> str:
    shape = f"Clos of {summary['leaves']:,} x {summary['spines']:,} (leaves x spines)" if summary["spines"] else "star"
    if summary["topology"] == "dragonfly":
        shape = "dragonfly (routers: {routers:,}, groups: {groups:,})".format_map(summary)
    if summary["topology"] in PRESETS:
        shape = f"{summary['topology']} domain"
    lines = [
        labelled("Fabric", f"{summary['hosts']:,} hosts on a {shape}"),
        labelled("Model", ", ".join(filter(None, (summary["model"], summary["transport"])))),
        labelled("Flows", f"{summary['flows']:,}, with {summary['bytes']:,} bytes"),
        labelled("Duration", f"{summary['duration_us']:,.3f} us"),
        "",
        columns("", _COLUMNS),
    ]
    for title, name in (("Flow time, us", "fct_us"), ("Slowdown", "slowdown")):
        lines.append(columns(title, (figure(summary[f"{column}_{name}"]) for column in _COLUMNS)))
    if summary["packets"] is not None:
        lines += [
            "",
            labelled("Packets", "{packets:,} sent, {drops:,} dropped, {marks:,} marked".format_map(summary)),
            labelled(
                "Queues", "up to {max_queue_bytes:,} bytes a port, {max_buffer_bytes:,} a switch".format_map(summary)
            ),
            labelled("Pauses", "{pauses:,}, for {paused_us:,.1f} us over all links".format_map(summary)),
            labelled("Timeouts", f"{summary['timeouts']:,}"),
        ]
    for at, link in enumerate(summary["busiest_links"]):
        text = "{link}: {utilization:.1%} busy, {bytes:,} bytes".format_map(link)
        lines += [labelled("", text)] if at else ["", labelled("Busiest links", text)]
    return printable([lines])
