"""What `dryserve explain` found."""

import shlex

from dryserve.report.text import Json, figure, printable, prose, table

_TITLES = {
    "mean_e2e_latency_ms": "E2E",
    "mean_ttft_ms": "TTFT",
    "mean_tpot_ms": "TPOT",
    "p99_itl_ms": "p99 ITL",
    "output_throughput": "tokens/s",
}
_BAR = 20


def format_explanation(found: Json) -> str:
    if (diagnosis := found["diagnosis"]) is None:
        return "No request completed. `dryserve run` says why.\n"
    shares = sorted(diagnosis["shares"].items(), key=lambda item: -item[1])
    bars = [_bar(cause, share, f"{share:.0%}") for cause, share in shares if share > 0.005]
    return printable([[prose(diagnosis["explanation"])], bars, _remedies(found["before"], found["remedies"])])


def _remedies(before: Json, remedies: list[Json]) -> list[str]:
    """Each name has a line of its own, so that the figures fit a narrow terminal."""
    cells = [["as it is", *(figure(before[key]) for key in _TITLES), *_cost(before)]]
    for one in remedies:
        changes = (f"{one[key] / before[key] - 1:+z.0%}" if one[key] and before[key] else "-" for key in _TITLES)
        cells.append(["", *changes, *_cost(one)])
    head, rows = table(["Means, ms", *_TITLES.values(), "GPUs", "SLO"], cells, words=1)
    lines = [*head, rows[0]]
    for one, row in zip(remedies, rows[1:], strict=True):
        words = (f"--set {shlex.quote(f'{key}={str(value).lower()}')}" for key, value in one["set"].items())
        refuses = f" (rejects {one['rejected']:,} requests)" if one["rejected"] > before["rejected"] else ""
        lines += [f"{one['remedy']}{refuses}:  {' '.join(words)}", row]
    return lines


def format_request(found: Json) -> str:
    replica = "no replica" if found["replica"] is None else f"replica {found['replica']}"
    facts = [
        f"Request {found['request']} arrived at {found['arrival_s']:,.3f} s and ended as {found['status']} after "
        f"{found['e2e_ms']:,.1f} ms.",
        f"It had {found['input_tokens']:,} tokens in ({found['cached_tokens']:,} of them cached) and "
        f"{found['output_tokens']:,} out, on {replica}, with {found['preemptions']} preemptions.",
    ]
    parts = sorted(found["parts_ms"].items(), key=lambda item: -item[1])
    bars = [_bar(part, time / found["e2e_ms"], f"{time:,.1f} ms") for part, time in parts]
    return printable([list(map(prose, facts)), bars])


def _cost(figures: Json) -> list[str]:
    return [str(figures["gpus"]), {True: "met", False: "missed", None: "-"}[figures["meets_slo"]]]


def _bar(name: str, share: float, text: str) -> str:
    lead = f"{text:>14}  {'#' * round(_BAR * share):<{_BAR}}  "
    return prose(name, len(lead), lead)
