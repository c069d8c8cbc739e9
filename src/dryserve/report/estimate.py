"""An estimate to read at a glance."""

from typing import Any

from dryserve.report.terminal import _line, _number, _setup

_LIMITS = {"decode": "the decode pool", "prefill": "the prefill pool", "transfer": "the transfer of KV"}


def format_estimate(found: dict[str, Any]) -> str:
    sections = [
        [_line("Estimate", "in closed form, not simulated: no queueing, no tails, and every reusable prefix a hit")],
        _setup(found),
        [*_traffic(found), *_speed(found)],
        [_line("Not modelled", ", ".join(found["unmodelled_flags"]))] if found["unmodelled_flags"] else [],
        [_line("Note", note) for note in found["notes"]],
    ]
    text = "\n\n".join("\n".join(lines) for lines in sections if lines)
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text) + "\n"


def _traffic(found: dict[str, Any]) -> list[str]:
    lengths = f"{found['mean_input_tokens']:,.0f} tokens in and {found['mean_output_tokens']:,.0f} out"
    reuse = found["ideal_cache_hit_rate"]
    fit = f"{found['weights_gb_per_gpu']:,.1f} GB of weights a GPU, and {found['requests_at_once']:,} requests at once"
    return [_line("Mean request", lengths + (f", {reuse:.1%} of it reusable" if reuse else "")), _line("Fits", fit)]


def _speed(found: dict[str, Any]) -> list[str]:
    rates = (_number(found[f"peak_{kind}_throughput"]) for kind in ("request", "output"))
    limit = f", set by {_LIMITS[found['peak_set_by']]}" if found["peak_set_by"] else ""
    return [
        _line(
            "Unloaded", f"TTFT {_number(found['unloaded_ttft_ms'])} ms, TPOT {_number(found['unloaded_tpot_ms'])} ms"
        ),
        _line("Peak", "{} requests/s, {} output tokens/s".format(*rates) + limit),
        _line("Offered", f"{_offered(found)}: TPOT {_number(found['loaded_tpot_ms'])} ms"),
    ]


def _offered(found: dict[str, Any]) -> str:
    if found["load"] is None:
        return f"{found['concurrency']:,} clients" if found["concurrency"] else "every request at once"
    grows = ", so the queue grows" if found["load"] >= 1 else ""
    return f"{_number(found['offered_rate'])} requests/s, {found['load']:.0%} of the peak{grows}"
