"""The summary of a graph's timeline."""

import re

from dryserve.cost.graph.tasks import Graph, Timeline
from dryserve.report.text import Json
from dryserve.units import MS

_LAYER = re.compile(r" \d+[ab]?$")
_SHOWN = 20


def summarise(graph: Graph, timeline: Timeline) -> Json:
    """Tasks whose names differ only in the layer are added up."""
    work: dict[tuple[str, str], Json] = {}
    for task, start, end, alone in zip(graph.tasks, timeline.starts, timeline.ends, timeline.alone, strict=True):
        name = _LAYER.sub("", task.name)
        row = work.setdefault(
            (name, task.kind), {"name": name, "kind": task.kind, "tasks": 0, "alone_ps": 0, "shared_ps": 0}
        )
        row["tasks"] += 1
        row["alone_ps"] += alone
        row["shared_ps"] += end - start
    return {
        "tasks": len(graph.tasks),
        "total_ps": timeline.total,
        "communication_ps": timeline.communication,
        "exposed_ps": timeline.exposed,
        "work": sorted((row for row in work.values() if row["shared_ps"]), key=lambda row: -row["shared_ps"]),
    }


def format_graph(summary: Json) -> str:
    lines = [
        f"The step takes {summary['total_ps'] / MS:,.3f} ms, in {summary['tasks']:,} tasks.",
        f"Communication takes {summary['communication_ps'] / MS:,.3f} ms, "
        f"of which {summary['exposed_ps'] / MS:,.3f} ms is exposed.",
        "",
        f"{'work':<20}{'kind':<12}{'tasks':>6}{'alone ms':>12}{'shared ms':>12}",
    ]
    for row in summary["work"][:_SHOWN]:
        name = row["name"] if row["name"].isprintable() else ascii(row["name"])
        times = f"{row['alone_ps'] / MS:>12,.3f}{row['shared_ps'] / MS:>12,.3f}"
        lines.append(f"{name:<19} {row['kind']:<12}{row['tasks']:>6}{times}")
    if len(summary["work"]) > _SHOWN:
        lines.append(f"and {len(summary['work']) - _SHOWN:,} more, which --json lists")
    return "\n".join(lines) + "\n"
