"""A search's candidates in words, for the terminal and the page alike."""

import json
from collections import Counter
from itertools import product
from typing import Any

from dryserve.report.text import Json, figure

GOALS = {
    "cost": "the cheapest that meets the SLO",
    "goodput": "the highest goodput on the GPUs that you own",
    "no-slo": "the cheapest that keeps up, as there is no SLO",
}
_STATUS_WORDS = {
    "simulated": "simulated to the end",
    "stopped-early": "stopped early",
    "ruled-out": "ruled out without a run",
    "cannot-run": "cannot run",
    "not-simulated": "left aside",
}


def searched(candidates: list[Json]) -> str:
    counts = Counter(one["status"] for one in candidates)
    parts = (f"{counts[status]:,} {words}" for status, words in _STATUS_WORDS.items() if counts[status])
    return f"{len(candidates):,} candidate{'s' * (len(candidates) != 1)}: {', '.join(parts)}"


def what_none_does(search: Json) -> str:
    if all(one["status"] == "cannot-run" for one in search["candidates"]):
        return "can run"
    return "keeps up" if search["goal"] == "no-slo" else "meets the SLO"


def choices(search: Json) -> list[tuple[str, ...]]:
    """For each candidate, the value of each searched key. Unlike their `settings`, all have the same keys."""
    return list(product(*(_told_apart(key, values) for key, values in search["search"].items())))


def _told_apart(key: str, values: list[Any]) -> list[str]:
    """Of several mappings, such as speculative configs, only the entries in which they differ."""
    mappings = [value for value in values if isinstance(value, dict)]

    def text(value: Any) -> str:
        entries = value.items() if isinstance(value, dict) else ()
        own = [
            f"{name}={_value(name, item)}" for name, item in entries if any(one.get(name) != item for one in mappings)
        ]
        return ", ".join(own) or _value(key, value)

    return list(map(text, values))


def key_titles(search: Json) -> list[str]:
    """Short, and with places to break."""
    return [key.removeprefix("serve.").replace(".", " ") for key in search["search"]]


def pairs(one: Json) -> list[str]:
    return [f"{key}={_value(key, value)}" for key, value in one["settings"].items()] or ["the scenario as it is"]


def settings(one: Json) -> str:
    return ", ".join(pairs(one))


def _value(key: str, value: Any) -> str:
    if value is None:
        return "none" if key == "prefill" else "default"
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict | list) else str(value)


def latency_titles(*statistics: str) -> dict[str, str]:
    """By their keys in a summary."""
    titles = {one: "p50" if one == "median" else one for one in statistics}
    return {f"{one}_{name.lower()}_ms": f"{titles[one]} {name}" for name in ("TTFT", "TPOT") for one in titles}


def tail_titles(search: Json) -> dict[str, str]:
    """Of the SLO's percentile, of p99, and of what the Pareto front compares."""
    tails = latency_titles("p95" if search["percentile"] == "p95" else "p90", "p99")
    return tails | {"mean_e2e_latency_ms": "mean E2E"}


def load(trial: Json) -> str:
    peak = f" ({figure(rate)} in the busiest hour)" if (rate := trial.get("peak_hour_rate")) else ""
    times = f"{trial['scale']:.3g} times the scenario's load"
    return f"{figure(trial['rate'])} requests/s{peak}, {times} ({settings(trial)})"


def speculation_lines(found: Json) -> list[str]:
    pays, stops = found["pays_at"], found["stops_at"]
    if pays and stops:
        verdict = f"stops paying at {load(stops)}"
    elif pays:
        verdict = f"pays at every load tried, up to {load(pays)}" + ", which saturates it" * pays["saturated"]
    else:
        verdict = f"pays at no load tried, down to {load(stops)}"
    own = next(trial for trial in found["trials"] if trial["scale"] == 1)
    latencies = f"{figure(own['e2e_ms'])} ms with it and {figure(own['plain_e2e_ms'])} ms without"
    return [
        verdict,
        f"at the scenario's load, a request takes {latencies}",
        *([f"for {settings(found)}"] if "settings" in found else []),
    ]
