"""An estimate to read at a glance."""

from dryserve.report.terminal import note_lines, setup_lines, unmodelled_lines
from dryserve.report.text import Json, figure, labelled, printable

_LIMITS = {"decode": "the decode pool", "prefill": "the prefill pool", "transfer": "the transfer of KV"}


def format_estimate(found: Json) -> str:
    sections = [
        [labelled("Estimate", "in closed form, not simulated: no queueing, no tails, and every reusable prefix a hit")],
        setup_lines(found),
        [*_traffic(found), *_speed(found)],
        unmodelled_lines(found),
        note_lines(found),
    ]
    return printable(sections)


def _traffic(found: Json) -> list[str]:
    lengths = f"{found['mean_input_tokens']:,.0f} tokens in and {found['mean_output_tokens']:,.0f} out"
    reuse = found["ideal_cache_hit_rate"]
    fit = f"{found['weights_gb_per_gpu']:,.1f} GB of weights a GPU, and {found['requests_at_once']:,} requests at once"
    return [
        labelled("Mean request", lengths + (f", {reuse:.1%} of it reusable" if reuse else "")),
        labelled("Fits", fit),
    ]


def _speed(found: Json) -> list[str]:
    rates = (figure(found[f"peak_{kind}_throughput"]) for kind in ("request", "output"))
    limit = f", set by {_LIMITS[found['peak_set_by']]}" if found["peak_set_by"] else ""
    return [
        labelled(
            "Unloaded", f"TTFT {figure(found['unloaded_ttft_ms'])} ms, TPOT {figure(found['unloaded_tpot_ms'])} ms"
        ),
        labelled("Peak", "{} requests/s, {} output tokens/s".format(*rates) + limit),
        labelled("Offered", f"{_offered(found)}: TPOT {figure(found['loaded_tpot_ms'])} ms"),
        *_busiest_hour(found),
    ]


def _busiest_hour(found: Json) -> list[str]:
    if not (rate := found["peak_hour_rate"]):
        return []
    load = rate / found["peak_request_throughput"]
    return [labelled("Busiest hour", f"{figure(rate)} requests/s, {load:.0%} of the peak")]


def _offered(found: Json) -> str:
    if found["load"] is None:
        return f"{found['concurrency']:,} clients" if found["concurrency"] else "every request at once"
    grows = ", so the queue grows" if found["load"] >= 1 else ""
    return f"{figure(found['offered_rate'])} requests/s, {found['load']:.0%} of the peak{grows}"
