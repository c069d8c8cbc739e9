"""What `dryserve explain` found."""

import shlex
from typing import Any

_TITLES = {
    "mean_e2e_latency_ms": "end to end",
    "mean_ttft_ms": "TTFT",
    "mean_tpot_ms": "TPOT",
    "p99_itl_ms": "p99 ITL",
    "output_throughput": "tokens/s",
}


def format_explanation(found: dict[str, Any]) -> str:
    diagnosis, before = found["diagnosis"], found["before"]
    if diagnosis is None:
        return "No request completed. `dryserve run` says why.\n"
    shares = sorted(diagnosis["shares"].items(), key=lambda item: -item[1])
    lines = [
        diagnosis["explanation"],
        "",
        *(_bar(cause, share, f"{share:.0%}") for cause, share in shares if share >= 0.005),
    ]
    lines += ["", _row("Means, in ms", [*_TITLES.values(), "GPUs", "SLO"])]
    lines.append(
        _row("as it is", [*("-" if before[key] is None else f"{before[key]:,.1f}" for key in _TITLES), *_cost(before)])
    )
    for one in found["remedies"]:
        changes = [f"{one[key] / before[key] - 1:+.0%}" if one[key] and before[key] else "-" for key in _TITLES]
        words = (f"--set {shlex.quote(f'{key}={str(value).lower()}')}" for key, value in one["set"].items())
        lines += [_row(one["remedy"], changes + _cost(one)), f"  {' '.join(words)}"]
    return "\n".join(lines) + "\n"


def format_request(found: dict[str, Any]) -> str:
    lines = [
        f"Request {found['request']} arrived at {found['arrival_s']:,.3f} s and ended as {found['status']} after "
        f"{found['e2e_ms']:,.1f} ms.",
        f"It had {found['input_tokens']:,} tokens in ({found['cached_tokens']:,} of them cached) and "
        f"{found['output_tokens']:,} out, on replica {found['replica']}, with {found['preemptions']} preemptions.",
        "",
    ]
    parts = sorted(found["parts_ms"].items(), key=lambda item: -item[1])
    return "\n".join(lines + [_bar(part, time / found["e2e_ms"], f"{time:,.1f} ms") for part, time in parts]) + "\n"


def _cost(figures: dict[str, Any]) -> list[str]:
    return [str(figures["gpus"]), {True: "met", False: "missed", None: "-"}[figures["meets_slo"]]]


def _bar(name: str, share: float, figure: str) -> str:
    return f"{figure:>14}  {'#' * round(30 * share):<30}  {name}"


def _row(name: str, cells: list[str]) -> str:
    return f"{name:<48}" + "".join(f"{cell:>{11 if at < len(_TITLES) else 7}}" for at, cell in enumerate(cells))
