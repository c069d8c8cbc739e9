"""What limits a deployment: the requests' time, shared out among its causes.

A queue that the GPU cannot keep up with is charged to whatever fills the GPU's time.
"""

from typing import Any

from dryserve.cost.base import Batch
from dryserve.cost.scales import Scales
from dryserve.deployment.cost import replica_cost
from dryserve.deployment.deploy import Deployment
from dryserve.metrics.meter import COMPUTE, MEMORY, SLOTS, Meter
from dryserve.metrics.results import Results

_STANDS_OUT = 0.15  # of the requests' time
_EXPLANATIONS = {
    "queueing": "Requests spend {} of their time waiting for their turn",
    "kv-capacity": "Requests spend {} of their time waiting for room in the KV cache",
    "cache-misses": "Computing prompt tokens that had been seen before takes {} of the requests' time",
    "host": "GPUs that wait for the host to prepare a step take {} of the requests' time",
    "prefill-stalls": "Requests spend {} of their time held up by others' prefills while they decode",
    "network": "Moving data between GPUs takes {} of the requests' time",
    "gpu": "Nothing stands out: {} of the requests' time is the GPU's own work on them",
}


def diagnose(
    summary: dict[str, Any], results: Results, deployment: Deployment, physical: bool
) -> dict[str, Any] | None:
    """Only the `physical` cost model knows the share of collectives."""
    total = _seconds(summary, "e2e_latency")
    if not total:
        return None
    meters = results.timeline.meters
    waits = _waits(summary, meters)
    transfers = results.transfer_seconds
    prefill = max(_seconds(summary, "ttft") - _seconds(summary, "queue") - transfers, 0)
    on_gpus = max(total - waits[MEMORY] - waits[SLOTS] - transfers, 0)
    host = _share(sum(one.exposed_host for one in meters), sum(one.busy + one.exposed_host for one in meters))
    collectives = (1 - host) * _collectives(meters, deployment) if physical and meters else 0
    work = 1 - host - collectives
    misses = _avoidable(summary, results)
    stalls = sum(_stalled(one) for one in meters)
    seconds = {
        "queueing": work * (1 - misses) * waits[COMPUTE] + waits[SLOTS],
        "kv-capacity": waits[MEMORY],
        "cache-misses": work * misses * (prefill + stalls + waits[COMPUTE]),
        "host": host * on_gpus,
        "prefill-stalls": work * (1 - misses) * stalls,
        "network": collectives * on_gpus + transfers,
    }
    whole = max(total, sum(seconds.values()))  # requests that did not complete have waited too
    shares = {cause: round(time / whole, 4) for cause, time in seconds.items()}
    largest = max(shares, key=lambda cause: shares[cause])
    bottleneck = largest if shares[largest] >= _STANDS_OUT else "gpu"
    shares["gpu"] = round(max(1 - sum(shares.values()), 0), 4)
    at_limit = bottleneck == "queueing" and 2 * waits[SLOTS] > seconds["queueing"]
    explanation = _EXPLANATIONS[bottleneck].format(f"{shares[bottleneck]:.0%}")
    explanation += ", mostly at the limit on running requests." if at_limit else "."
    return {"bottleneck": bottleneck, "explanation": explanation, "shares": shares}


def _seconds(summary: dict[str, Any], latency: str) -> float:
    return float((summary[f"mean_{latency}_ms"] or 0) * summary["completed"] / 1000)


def _share(part: float, whole: float) -> float:
    return min(max(part / whole, 0), 1) if whole > 0 else 0


def _waits(summary: dict[str, Any], meters: list[Meter]) -> list[float]:
    """By what kept the queue. A wait that no meter saw is one for the step under way."""
    waits = [sum(one.queued[cause] for one in meters) for cause in (COMPUTE, MEMORY, SLOTS)]
    waits[COMPUTE] += max(_seconds(summary, "queue") - sum(waits), 0)
    return waits


def _avoidable(summary: dict[str, Any], results: Results) -> float:
    """The share of the prompt tokens computed that a perfect cache would have had."""
    tokens = summary["total_input_tokens"]
    cached = (summary["cache_hit_rate"] or 0) * tokens
    return _share(
        float(results.reusable_tokens) * _share(summary["completed"], int(results.size)) - cached, tokens - cached
    )


def _stalled(meter: Meter) -> float:
    """A decode that shares a step with a prefill loses only what the prefill adds to it."""
    plain_steps = int(meter.steps - meter.prefill_steps)
    usual = (meter.busy - meter.prefill_busy) / plain_steps if plain_steps else 0
    return max(meter.stalled - float(meter.mixed_decodes) * usual, 0)


def _collectives(meters: list[Meter], deployment: Deployment) -> float:
    """Their share of the GPUs' time, from a typical decode and a typical prefill priced with and without them."""
    if deployment.gpus == 1:
        return 0
    costs = [
        replica_cost(deployment.replica, deployment.node, deployment.settings, Scales(collectives=factor))
        for factor in (1.0, 0.01)
    ]
    decode, prefill = Batch(costs[0].window), Batch(costs[0].window)
    decodes, steps = sum(int(one.decodes) for one in meters), sum(int(one.steps) for one in meters)
    context = round(sum(one.decode_context for one in meters) / max(decodes, 1))
    for _ in range(max(round(decodes / max(steps, 1)), 1)):
        decode.add(1, max(context, 1))
    chunk = sum(int(one.prefill_tokens) for one in meters) // max(sum(int(one.prefill_steps) for one in meters), 1)
    prefill.add(max(chunk, 1), max(chunk, 1))
    in_prefills = _share(sum(one.prefill_busy for one in meters), sum(one.busy for one in meters))
    return sum(
        weight * (1 - int(costs[1].gpu_time(batch)[0]) / int(costs[0].gpu_time(batch)[0]))
        for batch, weight in ((decode, 1 - in_prefills), (prefill, in_prefills))
    )
