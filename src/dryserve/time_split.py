"""A request's mean time as queue, compute, memory, host and network.

Waits and the lengths of steps are the run's own. What a step's time consists of comes from the cost model, for a
typical decode and a typical prefill: a part's share is how much the step shortens when that part alone does.
"""

from typing import Any, NamedTuple

from msgspec import structs

from dryserve.cost.base import Batch, Cost
from dryserve.cost.linear import LinearCost
from dryserve.cost.physical import PhysicalCost
from dryserve.deployment.deploy import Deployment
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.metrics.meter import Meter
from dryserve.metrics.results import Results
from dryserve.units import SECOND

# The factors of a profile that stand for each part. Compute is the rest, with the least time that each kernel takes.
_FACTORS = {"memory": ("memory", "decode_attention"), "host": ("host", "launch"), "network": ("collectives",)}
_NUDGE = 0.05
_MOST_PROMPTS = 64  # in a typical prefill

Shares = dict[str, float]


class Split(NamedTuple):
    seconds: dict[str, float]  # summed over the completed requests
    collectives: float  # their share of the time that those spent in the GPUs' steps
    intake: float  # the API server's part of the host's seconds

    def means_ms(self, requests: int) -> dict[str, float]:
        return {part: 1000 * time / requests for part, time in self.seconds.items()}


def total_seconds(summary: dict[str, Any], latency: str) -> float:
    return float((summary[f"mean_{latency}_ms"] or 0) * summary["completed"] / 1000)


def share(part: float, whole: float) -> float:
    return min(max(part / whole, 0), 1) if whole > 0 else 0


def split_time(
    summary: dict[str, Any], results: Results, decode: Deployment, prefill: Deployment | None
) -> Split | None:
    if not summary["completed"]:
        return None
    meters = results.timeline.meters
    own = [one for one in meters if not one.prefills_only]
    seconds, first, later = _outside_steps(summary, results, prefill or decode)
    transfers, intake = seconds["network"], seconds["host"]
    batches = _typical_steps(summary, meters, decode)
    decoding, mixed = _step_shares(decode, batches)
    stalled = later * _stalled(summary, own, decode, batches[0], later)
    exposed = exposed_first = _exposed_host(own, decode, batches[0])
    prefilling = mixed
    if prefill is not None:
        (prefilling,) = _step_shares(prefill, batches[1:])
        exposed_first = _exposed_host([one for one in meters if one.prefills_only], prefill, batches[1])
    closed_forms = _gpu_time(decode.cost, batches[0]), _gpu_time((prefill or decode).cost, batches[1])
    added = _added_by_fabric(summary["network"], meters, closed_forms)
    in_steps = 0.0
    for time, shares, waiting in (
        (later - stalled, _stretched(decoding, added[0]), exposed),
        (stalled, _stretched(mixed, added[1]), exposed),
        (first, _stretched(prefilling, added[1]), exposed_first),
    ):
        seconds["host"] += time * waiting
        in_steps += time * (1 - waiting)
        for part, fraction in shares.items():
            seconds[part] += time * (1 - waiting) * fraction
    return Split(seconds, share(seconds["network"] - transfers, in_steps), intake)


def _outside_steps(summary: dict[str, Any], results: Results, front: Deployment) -> tuple[Shares, float, float]:
    """Those parts' seconds, and the seconds that are left before and after the first token."""
    first = total_seconds(summary, "ttft")
    later = max(total_seconds(summary, "e2e_latency") - first, 0)
    completed = share(summary["completed"], int(results.size))
    queue = min(total_seconds(summary, "queue"), first)
    transfers = min(results.transfer_seconds * completed, first - queue)
    intake = min(_intake(summary, front), first - queue - transfers)
    first = max(first - queue - transfers - intake, 0)
    waited = max(sum(sum(one.queued) for one in results.timeline.meters) * completed - queue, 0)
    to_decode = min(waited, first) if summary["prefill"] else 0
    preempted = min(waited - to_decode, later) if summary["preemptions"] else 0
    seconds = {"queue": queue + to_decode + preempted, "compute": 0, "memory": 0, "host": intake, "network": transfers}
    return seconds, first - to_decode, later - preempted


def _intake(summary: dict[str, Any], side: Deployment) -> float:
    count = summary["completed"]
    streams = total_seconds(summary, "e2e_latency") / (summary["duration"] or 1) / summary["replicas"]
    return float(count * sum(side.cost.intake_time(summary["total_input_tokens"] // count, round(streams))) / SECOND)


def _typical_steps(summary: dict[str, Any], meters: list[Meter], decode: Deployment) -> list[Batch]:
    """A decode and a prefill. Real schedulers have no meters, so theirs follow from the requests."""
    prompt = max(summary["total_input_tokens"] // summary["completed"], 1)
    fresh = max(round(prompt * (1 - (summary["cache_hit_rate"] or 0))), 1)
    if meters:
        decodes = sum(int(one.decodes) for one in meters)
        running = decodes / max(sum(int(one.steps) for one in meters if not one.prefills_only), 1)
        context = sum(one.decode_context for one in meters) / max(decodes, 1)
        prefill_steps = max(sum(int(one.prefill_steps) for one in meters), 1)
        chunk = max(sum(int(one.prefill_tokens) for one in meters) // prefill_steps, 1)
        mixed = sum(int(one.mixed_decodes) for one in meters) / prefill_steps
    else:
        layout = decode.replica.layout
        decoding = total_seconds(summary, "e2e_latency") - total_seconds(summary, "ttft")
        running = decoding / (summary["duration"] or 1) / (summary["replicas"] * layout.schedulers * layout.pp)
        context, chunk, mixed = prompt + summary["total_output_tokens"] / summary["completed"] / 2, fresh, 0
    steps = [Batch(decode.cost.window), Batch(decode.cost.window)]
    speculation = decode.settings.features.speculation
    verified = speculation.verified if speculation else 1
    beside_prefills = verified if isinstance(decode.settings, VllmSettings) else 1
    for batch, count, new in zip(steps, (max(running, 1), mixed), (verified, beside_prefills), strict=True):
        for _ in range(round(count)):
            batch.add_verify(new, max(round(context), 1))
    prompts = min(max(round(chunk / fresh), 1), _MOST_PROMPTS)
    new = chunk // prompts
    for _ in range(prompts):
        steps[1].add(new, max(prompt - (fresh - new) // 2, new))
    return steps


def _step_shares(side: Deployment, batches: list[Batch]) -> list[Shares]:
    """Another predictor's steps are taken to consist of what the physical model's do."""
    if isinstance(side.cost, LinearCost):
        return [_linear_shares(side.cost, batch) for batch in batches]
    scales = side.scales
    cost = side.cost if isinstance(side.cost, PhysicalCost) else side.physical_cost(scales)
    whole = [_gpu_time(cost, batch) for batch in batches]
    found: list[Shares] = [{} for _ in batches]
    for part, factors in _FACTORS.items():
        if part != "network" or side.gpus > 1:
            nudged = {name: getattr(scales, name) * (1 - _NUDGE) for name in factors}
            cost = side.physical_cost(structs.replace(scales, **nudged))
            for shares, batch, time in zip(found, batches, whole, strict=True):
                shares[part] = min(share(time - _gpu_time(cost, batch), _NUDGE * time), 1 - sum(shares.values()))
    return [shares | {"compute": max(1 - sum(shares.values()), 0)} for shares in found]


def _linear_shares(cost: Cost, batch: Batch) -> Shares:
    """What grows with the contexts is memory."""
    tokens = Batch(0)
    tokens.decodes, tokens.drafts, tokens.prefill_tokens = batch.decodes, batch.drafts, batch.prefill_tokens
    memory = share(_gpu_time(cost, batch) - _gpu_time(cost, tokens), _gpu_time(cost, batch))
    return {"memory": memory, "compute": 1 - memory}


def _gpu_time(cost: Cost, batch: Batch) -> int:
    return int(cost.gpu_time(batch)[0])


def _added_by_fabric(network: dict[str, Any] | None, meters: list[Meter], closed_forms: tuple[int, int]) -> list[float]:
    """The share of decodes' time and of prefills' beyond the closed forms.

    The fabric knows only the sum, which goes to each as far as its steps took longer than a typical one would.
    """
    if not network or not network["step_seconds"]:
        return [0, 0]
    overall = network["extra_seconds"] / network["step_seconds"]
    prefill_busy, prefills = sum(one.prefill_busy for one in meters), sum(int(one.prefill_steps) for one in meters)
    busy = sum(one.busy for one in meters) - prefill_busy, prefill_busy
    steps = sum(int(one.steps) for one in meters) - prefills, prefills
    over = [max((busy[at] - steps[at] * closed_forms[at] / SECOND) * overall, 0) for at in (0, 1)]
    if not sum(over) or min(busy) <= 0:
        return [overall, overall]
    return [min(overall * sum(busy) / busy[at] * over[at] / sum(over), 1) for at in (0, 1)]


def _stretched(shares: Shares, added: float) -> Shares:
    """What a fabric adds is the network's, and so is what it saves."""
    if not added:
        return shares
    others = {part: fraction * (1 - added) for part, fraction in shares.items() if part != "network"}
    total = sum(others.values())
    return {part: fraction / max(total, 1) for part, fraction in others.items()} | {"network": max(1 - total, 0)}


def _exposed_host(meters: list[Meter], side: Deployment, batch: Batch) -> float:
    """The share of the steps' time in which the GPUs waited for the scheduler."""
    if meters:
        return share(sum(one.exposed_host for one in meters), sum(one.busy + one.exposed_host for one in meters))
    period = _period(side, batch)
    return share(period - _gpu_time(side.cost, batch), period)


def _stalled(summary: dict[str, Any], meters: list[Meter], side: Deployment, batch: Batch, decoding: float) -> float:
    """The share of the decoding requests' time in steps with a prefill."""
    if meters:
        return share(sum(one.stalled for one in meters), sum(one.decoding for one in meters))
    steps = (summary["total_output_tokens"] - summary["completed"]) / (summary["accept_length"] or 1)
    return share(decoding - steps * _period(side, batch) / SECOND, decoding)


def _period(side: Deployment, batch: Batch) -> int:
    gpu, host = _gpu_time(side.cost, batch), int(side.cost.host_time(batch))
    return max(gpu, host) if side.settings.overlaps else gpu + host
