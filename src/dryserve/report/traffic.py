"""What `dryserve trace` prints and writes."""

from dryserve.report.terminal import note_lines
from dryserve.report.text import Json, columns, labelled, printable, time_unit
from dryserve.traffic.matching import Match

WORKLOAD_HEADER = "# Written by dryserve trace"
_COLUMNS = ("mean", "min", "median", "p90", "p99", "max")
_CHART_ROWS = 6
_CURVE_WIDTH = 40


def format_description(found: Json) -> str:
    sections = [_rate(found), _chart(found["rate"]), _spreads(found), _extras(found), _classes(found)]
    return printable([*sections, _cache(found["cache"]), note_lines(found)])


def format_workload(match: Match) -> str:
    import yaml

    hits = "unknown" if match.hit_rate is None else f"{match.hit_rate:.1%}"
    lines = [
        f"{WORKLOAD_HEADER}, to match {match.requests:,} requests in {_duration(match.seconds)}.",
        f"# Mean prompt {match.mean_input_tokens:,.1f} tokens, mean answer {match.mean_output_tokens:,.1f}, "
        f"prefix hit rate {hits}.",
        *(f"# {note}" for note in match.notes),
    ]
    return "\n".join([*lines, yaml.safe_dump({"workload": match.workload}, sort_keys=False)])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{_number(seconds / size)} {unit}"


def _rate(found: Json) -> list[str]:
    rate, count = found["rate"], f"{found['requests']:,}"
    if rate is None:
        return [labelled("Requests", f"{count}, {'with no times' if found['span_s'] is None else 'all at once'}")]
    lines = [labelled("Requests", f"{count} in {_duration(found['span_s'])}, {_number(rate['mean_per_s'])} a second")]
    for name in ("minute", "hour"):
        if peak := rate[f"peak_{name}"]:
            text = f"{peak['requests']:,} requests, {_number(peak['per_s'])} a second"
            lines.append(labelled(f"Peak {name}", f"{text}, from {_duration(peak['start_s'])}"))
    shape = rate["burstiness"]
    even = shape is None or shape > 1e6
    return [
        *lines,
        labelled("Burstiness", "evenly spaced" if even else f"{shape:.2g} (1 is Poisson, less is burstier)"),
    ]


def _chart(rate: Json | None) -> list[str]:
    if rate is None or len(counts := rate["requests_per_interval"]) < 2:
        return []
    most, width = max(counts), rate["interval_s"]
    halves = [max(round(2 * _CHART_ROWS * count / most), min(count, 1)) for count in counts]
    lines = []
    for row in reversed(range(_CHART_ROWS)):
        label = f"{_number(most / width)}/s" if row == _CHART_ROWS - 1 else ""
        bars = "".join(" .#"[max(0, min(2, height - 2 * row))] for height in halves)
        lines.append(f"{label:>12} |{bars}".rstrip())
    return [*lines, f"{0:>12} +{'-' * len(counts)}", labelled("", f"{_duration(width)} a column")]


def _spreads(found: Json) -> list[str]:
    programs = found["programs"]
    rows = {"Prompt tokens": found["input_tokens"], "Answer tokens": found["output_tokens"]}
    if programs:
        rows |= {"Calls/program": programs["calls"], "Wait, s": programs["wait_s"]}
        rows["Program, s"] = programs["duration_s"]
    lines = [columns("", _COLUMNS, 10)]
    for label, spread in rows.items():
        if spread:
            lines.append(columns(label, (_number(spread[column]) for column in _COLUMNS), 10))
    if programs:
        lines.append(labelled("Programs", f"{programs['count']:,}, with {programs['forks']:,} calls that fork"))
    return lines


def _extras(found: Json) -> list[str]:
    texts = {}
    for key in ("adapters", "schemas"):
        if names := found[key]:
            texts[key] = f"{names['distinct']:,} distinct, {names['commonest_share']:.0%} of them for "
            texts[key] += names["commonest"][:40]
    if images := found["images"]:
        texts["images"] = (
            f"{_number(images['per_request']['mean'])} each, {images['distinct']:,} distinct of {images['count']:,}, "
            f"median {_number(images['pixels']['median'] / 1e6)} megapixels"
        )
    if samples := found["samples"]:
        texts["samples"] = f"{_number(samples['per_request']['mean'])} answers each"
    return [labelled(key.title(), f"{found[key]['share']:.1%} of requests; {text}") for key, text in texts.items()]


def _classes(found: Json) -> list[str]:
    lines = [columns("Class", ("requests", "mean prompt", "mean answer"), 13)]
    for name, one in found["classes"].items():
        means = [_number(one[key]["mean"]) if one[key] else "-" for key in ("input_tokens", "output_tokens")]
        lines.append(columns(name, (f"{one['requests']:,}", *means), 13))
    return lines if found["classes"] else []


def _cache(cache: Json | None) -> list[str]:
    if cache is None:
        return [
            labelled("Hit rate", "unknown: the trace says nothing of prefixes. Name hash_ids or session in columns")
        ]
    if not (best := cache["unlimited_hit_rate"]):
        return [labelled("Hit rate", "0% at any cache size: no prompt repeats earlier tokens")]
    enough = f"{cache['tokens_for_90_percent']:,} tokens reach 90% of that"
    lines = [
        labelled("Hit rate", f"{best:.2%} with an unlimited cache; {enough}"),
        labelled(" Cache tokens", "hit rate"),
    ]
    for point in cache["curve"]:
        bar = "#" * round(_CURVE_WIDTH * point["hit_rate"] / best)
        lines.append(f"{point['tokens']:>13,} {point['hit_rate']:>8.2%} {bar}".rstrip())
    return lines
