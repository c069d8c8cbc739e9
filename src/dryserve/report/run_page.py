"""The report of a run."""

from collections import defaultdict

from dryserve.metrics.meter import Meter
from dryserve.metrics.results import CACHED, INPUT, REPLICA, TTFT, Results
from dryserve.report.bottleneck import bottleneck_section, network_section
from dryserve.report.latencies import latency_section, warmth_section
from dryserve.report.over_time import time_section
from dryserve.report.page import Page, Section, Table, Tile, speed_tiles
from dryserve.report.series import column, completed_by, mean, replica_name, time_series
from dryserve.report.steps import step_section
from dryserve.report.terminal import engine_title, feature_facts, pool_size
from dryserve.report.text import Json, attained, figure, percent
from dryserve.simulation import Result

_MOST_REPLICAS = 1000


def run_page(result: Result) -> Page:
    summary, results = result.summary, result.results
    knows_prefixes = summary["cache_hit_rate"] is not None
    sections = [bottleneck_section(summary), network_section(summary["network"])]
    if summary["completed"]:
        sections += [
            time_section(time_series(results, knows_prefixes), summary),
            latency_section(summary, results),
            warmth_section(results) if summary["cache_hit_rate"] else None,
            step_section(results.timeline),
            _replicas(results, summary["duration"], knows_prefixes),
        ]
    sections += [_classes(summary["classes"]), _setup(summary)]
    pools = pool_size(summary)
    pools += f", and {pool_size(summary['prefill'])} for prefill" if summary["prefill"] else ""
    subtitle = f"Simulated by dryserve: {engine_title(summary)}, {pools}"
    tone = {True: "good", False: "bad", None: "bad" if summary["queue_grows"] else ""}[summary["meets_slo"]]
    shown = [section for section in sections if section]
    return Page(summary["model"]["name"], subtitle, _verdict(summary), tone, _tiles(summary), shown)


def _verdict(summary: Json) -> str:
    if summary["meets_slo"] is None:
        sentences = ["No SLO was given."]
    else:
        sentences = [
            f"The SLO is {'met' if summary['meets_slo'] else 'missed'}: {attained(summary['slo_attainment'])} of "
            f"requests are within it, and {attained(summary['worst_hour_attainment'])} in the worst hour."
        ]
    if summary["queue_grows"]:
        sentences.append("The queue keeps growing, so a longer run would have longer waits.")
    if summary["rejected"]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary["rejected_by_reason"].items())
        sentences.append(f"Rejected: {reasons}.")
    if summary["unmodelled_flags"]:
        sentences.append(f"Not modelled: {', '.join(summary['unmodelled_flags'])}.")
    return " ".join(sentences)


def _tiles(summary: Json) -> list[Tile]:
    rates = f"{figure(summary['request_throughput'])} a second\npreemptions: {summary['preemptions']:,}"
    tiles = [("Requests completed", f"{summary['completed']:,}", rates)]
    if not summary["completed"]:
        return tiles
    hits = "The trace says nothing of prefixes"
    if summary["cache_hit_rate"] is not None:
        tiers = {"on the GPU": "device", "from the host": "host", "from storage": "storage"}
        shares = {where: summary[f"{tier}_hit_rate"] for where, tier in tiers.items()}
        found = [f"{share:.1%} {where}" for where, share in shares.items() if share]
        hits = "\n".join(found) if len(found) > 1 else "of prompt tokens"
    return [*tiles, *speed_tiles(summary), ("Cache hits", percent(summary["cache_hit_rate"]), hits)]


def _replicas(results: Results, duration: float, knows_prefixes: bool) -> Section:
    served = completed_by(results, column(results, REPLICA))
    meters = defaultdict(list)
    for meter in results.timeline.meters:
        meters[meter.prefills_only, int(meter.replica)].append(meter)
    replicas = sorted({*meters, *((False, replica) for replica in served)})
    table = []
    for prefills_only, replica in replicas[:_MOST_REPLICAS]:
        rows = [] if prefills_only else served.get(replica, [])
        ttft, cached, prompt = (mean(results, offset, rows) for offset in (TTFT, CACHED, INPUT))
        table.append(
            [
                replica_name(replica, prefills_only),
                "-" if prefills_only else f"{len(rows):,}",
                figure(ttft / 1e6 if rows else None),
                percent(cached / prompt if prompt and knows_prefixes else None),
                *_work(meters[prefills_only, replica], duration),
            ]
        )
    header = ["", "completed", "mean TTFT, ms", "cache hits", "GPU busy", "in prefills", "waits for host", "peak KV"]
    cut = [f"The first {_MOST_REPLICAS:,} of {len(replicas):,}."] if len(replicas) > _MOST_REPLICAS else []
    return Section("Replicas", cut, table=Table(header, table))


def _work(meters: list[Meter], duration: float) -> list[str]:
    available = duration * len({int(one.rank) for one in meters})
    if not meters or not available:
        return ["-"] * 4
    times = zip(*((one.busy, one.prefill_busy, one.exposed_host) for one in meters), strict=True)
    shares = [sum(seconds) / available for seconds in times]
    return [percent(share) for share in (*shares, max(one.peak_kv_usage for one in meters))]


def _classes(classes: dict[str, Json]) -> Section | None:
    latencies = {"median_ttft_ms": "median TTFT, ms", "p99_ttft_ms": "p99 TTFT, ms", "p99_tpot_ms": "p99 TPOT, ms"}
    header = ["", "completed", "rejected", *latencies.values(), "cache hits", "within SLO"]
    rows = [
        [
            name,
            *(f"{one[key]:,}" for key in ("completed", "rejected")),
            *(figure(one[key]) for key in latencies),
            percent(one["cache_hit_rate"]),
            attained(one["slo_attainment"]),
        ]
        for name, one in classes.items()
    ]
    return Section("Classes", table=Table(header, rows)) if rows else None


def _setup(summary: Json) -> Section:
    model = summary["model"]
    notes = [
        f"{model['weights_gb']:,.1f} GB of {model['precision']} weights, and a KV pool of "
        f"{summary['kv_tokens']:,} {model['kv_precision']} tokens a replica.",
        *(f"{name}: {text}." for name, text in feature_facts(summary).items()),
        *summary["notes"],
    ]
    if summary["scheduler"] == "real":
        notes.append("Queue, batch, KV and steps are recorded only under scheduler: fast.")
    if reasons := (summary["error_bars"] or {}).get("reasons"):
        notes.append(" ".join(["What widens the error bars:", *reasons]))
    commands = [("Launch command", summary["serve"], "")]
    if summary["prefill"]:
        commands.append(("Launch command for prefill", summary["prefill"]["serve"], ""))
    return Section("Setup and notes", notes, commands=commands)
