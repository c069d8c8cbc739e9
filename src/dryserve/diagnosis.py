"""What limits a deployment: the requests' time, shared out among its causes.

A queue that the GPU cannot keep up with is charged to whatever fills the GPU's time.
"""

from typing import Any

from dryserve.metrics.meter import COMPUTE, MEMORY, SLOTS, Meter
from dryserve.metrics.results import Results
from dryserve.time_split import Split, share, total_seconds

_STANDS_OUT = 0.15  # of the requests' time
_NOTICED = 0.05  # of the steps' time
_EXPLANATIONS = {
    "queueing": "Requests spend {} of their time waiting for their turn",
    "kv-capacity": "Requests spend {} of their time waiting for room in the KV cache",
    "cache-misses": "Computing prompt tokens that had been seen before takes {} of the requests' time",
    "host": "GPUs that wait for the host to prepare a step take {} of the requests' time",
    "prefill-stalls": "Requests spend {} of their time held up by others' prefills while they decode",
    "network": "Moving data between GPUs takes {} of the requests' time",
    "gpu": "Nothing stands out: {} of the requests' time goes to their own prefill and decoding",
}


def diagnose(summary: dict[str, Any], results: Results, split: Split | None) -> dict[str, Any] | None:
    total = total_seconds(summary, "e2e_latency")
    if not total or split is None:
        return None
    meters = results.timeline.meters
    waits = _waits(summary, meters)
    transfers = results.transfer_seconds
    prefill = max(total_seconds(summary, "ttft") - total_seconds(summary, "queue") - transfers, 0)
    on_gpus = max(total - waits[MEMORY] - waits[SLOTS] - transfers, 0)
    host = share(sum(one.exposed_host for one in meters), sum(one.busy + one.exposed_host for one in meters))
    collectives = (1 - host) * split.collectives
    work = 1 - host - collectives
    misses = _avoidable(summary, results)
    stalls = sum(_stalled(one) for one in meters)
    seconds = {
        "queueing": work * (1 - misses) * waits[COMPUTE] + waits[SLOTS],
        "kv-capacity": waits[MEMORY],
        "cache-misses": work * misses * (prefill + stalls + waits[COMPUTE]),
        "host": host * on_gpus,
        "prefill-stalls": work * (1 - misses) * stalls,
        "network": collectives * max(on_gpus - split.intake, 0) + transfers,
    }
    whole = max(total, sum(seconds.values()))  # requests that did not complete have waited too
    shares = {cause: round(time / whole, 4) for cause, time in seconds.items()}
    largest = max(shares, key=lambda cause: shares[cause])
    bottleneck = largest if shares[largest] >= _STANDS_OUT else "gpu"
    shares["gpu"] = round(max(1 - sum(shares.values()), 0), 4)
    at_limit = bottleneck == "queueing" and 2 * waits[SLOTS] > seconds["queueing"]
    explanation = _EXPLANATIONS[bottleneck].format(f"{shares[bottleneck]:.0%}")
    explanation += ", mostly at a limit on running requests or adapters, or for a grammar." if at_limit else "."
    if bottleneck == "network":
        explanation += _on_the_links(summary["network"])
    return {"bottleneck": bottleneck, "explanation": explanation, "shares": shares}


def _on_the_links(network: dict[str, Any] | None) -> str:
    if not network or not network["links"]:
        return ""
    busiest = network["links"][0]
    text = f" The busiest link is {busiest['name']}, at {busiest['utilization']:.0%} of its rate over the run."
    added = share(network["extra_seconds"], network["step_seconds"])
    return text + (f" Slow or shared links account for {added:.0%} of the steps' time." if added >= _NOTICED else "")


def _waits(summary: dict[str, Any], meters: list[Meter]) -> list[float]:
    """By what kept the queue. A wait that no meter saw is one for the step under way."""
    waits = [sum(one.queued[cause] for one in meters) for cause in (COMPUTE, MEMORY, SLOTS)]
    waits[COMPUTE] += max(total_seconds(summary, "queue") - sum(waits), 0)
    return waits


def _avoidable(summary: dict[str, Any], results: Results) -> float:
    """The share of the prompt tokens computed that a perfect cache would have had."""
    tokens = summary["total_input_tokens"]
    cached = (summary["cache_hit_rate"] or 0) * tokens
    return share(
        float(results.reusable_tokens) * share(summary["completed"], int(results.size)) - cached, tokens - cached
    )


def _stalled(meter: Meter) -> float:
    """A decode that shares a step with a prefill loses only what the prefill adds to it."""
    plain_steps = int(meter.steps - meter.prefill_steps)
    usual = (meter.busy - meter.prefill_busy) / plain_steps if plain_steps else 0
    return max(meter.stalled - float(meter.mixed_decodes) * usual, 0)
