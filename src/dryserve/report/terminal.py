"""A summary to read at a glance."""

from dryserve.report.text import Json, attained, columns, duration, figure, labelled, printable

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e_latency": "End to end", "queue": "Queue"}
_COLUMNS = ("mean", "median", "p90", "p99")
_INTERVALS = {
    "mean_ttft_ms": ("mean TTFT", " ms"),
    "mean_tpot_ms": ("mean TPOT", " ms"),
    "output_throughput": ("output", " tokens/s"),
}
_BUSY_LINKS = 3
_REASONS = {
    "no-tokens": "with no prompt or no answer",
    "too-long": "longer than the context length",
    "pool-too-small": "too large for the KV pool",
    "queue-full": "that found the queue full",
    "cancelled": "cancelled by their clients",
    "timed-out": "that timed out",
    "no-replica": "for which no replica came back",
}


def format_summary(summary: Json) -> str:
    sections = [
        setup_lines(summary),
        _traffic(summary),
        _latencies(summary),
        _time_split(summary["time_split_ms"]),
        _fabric(summary["network"]),
        _classes(summary),
        trust_lines(summary),
        _caveats(summary),
    ]
    return printable(sections)


def setup_lines(summary: Json) -> list[str]:
    model, node, prefill = summary["model"], summary["node"], summary["prefill"]
    return [
        labelled("Model", f"{model['name']}, {model['precision']}, {model['weights_gb']:,.1f} GB of weights"),
        labelled("Serving", f"{engine_title(summary)}, {pool_size(summary)} (replicas x GPUs)"),
        *([labelled("Prefill", f"{pool_size(prefill)}, apart from those that decode")] if prefill else []),
        labelled("Node", f"{node['gpus']} GPUs on {node['link']}, {node['nics']} x {node['nic_gbps']:g}G NICs"),
        labelled("KV pool", f"{summary['kv_tokens']:,} tokens a replica, {model['kv_precision']}"),
    ]


def engine_title(summary: Json) -> str:
    return f"{_ENGINES[summary['engine']]} {summary['engine_version']}"


def pool_size(side: Json) -> str:
    return f"{side['replicas']:,} x {side['gpus_per_replica']} {side['gpu']}"


def _classes(summary: Json) -> list[str]:
    lines = [columns("Class", ("completed", "rejected", "p99 TTFT", "p99 TPOT", "SLO met"))]
    for name, one in summary["classes"].items():
        counts = (f"{one[key]:,}" for key in ("completed", "rejected"))
        tails = (figure(one[key]) for key in ("p99_ttft_ms", "p99_tpot_ms"))
        lines.append(columns(name[:13], [*counts, *tails, attained(one["slo_attainment"])]))
    return lines if summary["classes"] else []


def _traffic(summary: Json) -> list[str]:
    lines = [labelled("Requests", f"{summary['completed']:,} completed in {duration(summary['duration'])}")]
    lines += [
        labelled("Rejected", f"{count:,} {_REASONS[reason]}") for reason, count in summary["rejected_by_reason"].items()
    ]
    if not summary["completed"]:
        return lines
    rates = [figure(summary[f"{kind}_throughput"]) for kind in ("request", "input", "output")]
    lines.append(labelled("Throughput", "{} requests/s, {} input and {} output tokens/s".format(*rates)))
    hit_rate = summary["cache_hit_rate"]
    unknown = "unknown (the trace says nothing of prefixes; workload.columns.session can name its conversations)"
    hits = unknown if hit_rate is None else f"{hit_rate:.1%} of prompt tokens"
    if summary["host_hit_rate"] or summary["storage_hit_rate"]:
        tiers = (summary[f"{tier}_hit_rate"] for tier in ("device", "host", "storage"))
        hits += " ({:.1%} on the GPU, {:.1%} from the host, {:.1%} from storage)".format(*tiers)
    lines.append(labelled("Cache hits", hits))
    lines.append(labelled("Preemptions", f"{summary['preemptions']:,}"))
    lines += [labelled(label, text) for label, text in feature_facts(summary).items()]
    return lines if summary["slo_attainment"] is None else [*lines, labelled("SLO", _slo(summary))]


def _slo(summary: Json) -> str:
    verdict = "met" if summary["meets_slo"] else "missed" + ", as the queue keeps growing" * summary["queue_grows"]
    overall, worst = attained(summary["slo_attainment"]), attained(summary["worst_hour_attainment"])
    return f"{verdict}: {overall} of requests ({worst} in the worst hour), {figure(summary['goodput'])} a second"


def feature_facts(summary: Json) -> dict[str, str]:
    facts = {}
    if length := summary.get("accept_length"):
        facts["Accept length"] = f"{length:.2f} tokens a step"
    if "adapter_loads" in summary:
        reads = summary.get("adapter_disk_reads", 0)
        facts["Adapters"] = f"{summary['adapter_loads']:,} loaded onto a GPU, {reads:,} read from disk"
    if "images" in summary:
        facts["Images"] = f"{summary['images']:,} received, {summary.get('images_encoded', 0):,} encoded"
    if "grammars_compiled" in summary:
        facts["Grammars"] = f"{summary['grammars_compiled']:,} compiled"
    if summary["retries"]:
        facts["Retries"] = f"{summary['retries']:,} after replicas failed"
    return facts


def latency_names(summary: Json) -> dict[str, str]:
    return LATENCIES | ({"task": "Whole task"} if summary["completed_tasks"] else {})


def _latencies(summary: Json) -> list[str]:
    if not summary["completed"]:
        return []
    lines = [columns("Latency, ms", _COLUMNS)]
    for key, label in latency_names(summary).items():
        lines.append(columns(label, (figure(summary[f"{column}_{key}_ms"]) for column in _COLUMNS)))
    return lines


def _time_split(split: dict[str, float] | None) -> list[str]:
    if not split or not (total := sum(split.values())):
        return []
    return [
        columns("Time in", split),
        columns("Mean, ms", map(figure, split.values())),
        columns("Share", (f"{time / total:.0%}" for time in split.values())),
    ]


def _fabric(network: Json | None) -> list[str]:
    if network is None:
        return []
    lines = [labelled(label, text) for label, text in fabric_facts(network).items()]
    for at, link in enumerate(network["links"][:_BUSY_LINKS]):
        text = f"{link['name']}: {link['utilization']:.1%} used, {figure(link['gb'])} GB"
        lines.append(labelled("" if at else "Busy links", text))
    return lines


def fabric_facts(network: Json) -> dict[str, str]:
    shape = f"a star (hosts: {network['hosts']:,})"
    if network["topology"] == "clos":
        shape = "a Clos (hosts: {hosts:,}, leaves: {leaves:,}, spines: {spines:,})".format(**network)
    elif network["topology"] == "dragonfly":
        shape = "a dragonfly (hosts: {hosts:,}, routers: {routers:,}, groups: {groups:,})".format(**network)
    transport = f" with {network['transport']}" if network["transport"] else ""
    facts = {"Network": f"the {network['model']} model{transport}, on {shape}"}
    if scale_up := network.get("scale_up"):
        facts["Network"] += f", and {scale_up} wiring in each node"
    if steps := network["step_seconds"]:
        ends = "GPUs" if scale_up else "nodes"
        facts["Exchanges"] = (
            f"{network['exchange_seconds'] / steps:.1%} of the steps' time is between {ends} "
            f"({(network['exchange_seconds'] - network['extra_seconds']) / steps:.1%} on idle links); "
            f"{network['simulated_exchanges']:,} simulated, {network['reused_exchanges']:,} reused"
        )
    if network["model"] == "packet":
        counts = ", ".join(f"{network[name]:,} {name}" for name in ("drops", "marks", "pauses", "timeouts"))
        facts["Congestion"] = f"{counts}; queues of up to {(network['max_queue_bytes'] or 0) / 1000:,.0f} KB"
    return facts


def trust_lines(summary: Json) -> list[str]:
    bars = summary["error_bars"] or {}
    ranges = [
        f"{label} {figure(bars[key][0])} to {figure(bars[key][1])}{unit}"
        for key, (label, unit) in _INTERVALS.items()
        if bars.get(key)
    ]
    if not ranges:
        return []
    return [
        labelled(f"{bars['level']:.0%} likely", ", ".join(ranges)),
        *(labelled("", reason) for reason in bars["reasons"]),
    ]


def _caveats(summary: Json) -> list[str]:
    lines = [labelled("Diagnosis", summary["diagnosis"]["explanation"])] if summary["diagnosis"] else []
    return [*lines, *unmodelled_lines(summary), *note_lines(summary)]


def unmodelled_lines(summary: Json) -> list[str]:
    return [labelled("Not modelled", ", ".join(flags))] if (flags := summary["unmodelled_flags"]) else []


def note_lines(found: Json) -> list[str]:
    return [labelled("Note", note) for note in found["notes"]]
