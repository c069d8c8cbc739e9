"""What a deployment would do, in closed form and without simulating it."""

from math import inf
from typing import Any

from msgspec import structs

from dryserve.deployment.deploy import Deployment, deploy
from dryserve.deployment.transfer import PortTransfers
from dryserve.errors import InputError
from dryserve.fleet import deploy_prefill
from dryserve.planning import bounds
from dryserve.planning.demand import Demand, Takes, demand
from dryserve.planning.fluid import Pool
from dryserve.scenario.schema import Scenario
from dryserve.simulation import workload_of
from dryserve.units import SECOND


def estimate(scenario: Scenario, sample: bool = False) -> dict[str, Any]:
    """The figures of docs/estimates.md, for the whole fleet. A deployment that cannot start raises InputError.

    A simulation may beat or miss any of them, so only `bounds` is safe to prune with. With `sample`, a long generated
    workload is cut short.
    """
    workload = workload_of(scenario)
    main = deploy(scenario)
    apart = deploy_prefill(scenario, main)
    asked = demand(workload, scenario.seed, sample, _takes(main))
    if not asked.requests:
        raise InputError("No request of the workload has both a prompt and an answer. Check workload.columns.")
    replicas = scenario.replicas + sum(event.join or 0 for event in scenario.events)
    sides = [main] if apart is None else [main, apart]
    pools = _pools(scenario, sides, replicas, asked)
    gpus, prefill, transfer_s = replicas * main.gpus, None, 0.0
    if apart is not None and scenario.prefill is not None:
        gpus += scenario.prefill.replicas * apart.gpus
        prefill = _side(apart, scenario.prefill.replicas)
        transfer_s = _transfer_s(scenario, apart, main, gpus, pools[0].prompt)
    longest_fits = all(asked.longest <= pool.longest for pool in pools)
    safe = longest_fits and not (asked.sampled or asked.impatient) and scenario.predictor == "physical"
    fastest = pools
    if safe and main.fabric.model != "analytic" and scenario.step_time is None:
        fastest = _pools(scenario, [_without_collectives(side) for side in sides], replicas, asked)
    return {
        "estimate": True,
        **_side(main, replicas),
        "gpus": gpus,
        "prefill": prefill,
        "engine": scenario.serve.engine,
        "engine_version": scenario.serve.version,
        "weights_gb_per_gpu": main.replica.weight_bytes() / 1e9,
        "longest_fits": longest_fits,
        **_traffic(pools[-1].demand),
        **_figures(pools, asked, transfer_s),
        "bounds": _bounds(fastest, asked) if safe else None,
        "unmodelled_flags": list(dict.fromkeys(flag for side in sides for flag in side.replica.command.unmodelled)),
        "notes": [*dict.fromkeys(note for side in sides for note in side.notes), *_notes(scenario, asked, pools)],
    }


def _takes(deployment: Deployment) -> Takes:
    lora, encoder = deployment.settings.features.lora, deployment.settings.features.encoder
    tower, most_images = (deployment.replica.model.vision, encoder.most_images) if encoder else (None, 0)
    return Takes(tower, most_images, lora.names if lora else None)


def _pools(scenario: Scenario, sides: list[Deployment], replicas: int, asked: Demand) -> list[Pool]:
    pools = [Pool(sides[0], replicas, asked, prefills=scenario.prefill is None)]
    if scenario.prefill is not None:
        pools.append(Pool(sides[1], scenario.prefill.replicas, asked, decodes=False))
    return pools


def _without_collectives(side: Deployment) -> Deployment:
    """A simulated fabric may be faster than the closed forms, so a bound cannot count on those."""
    return structs.replace(side, cost=side.physical_cost(structs.replace(side.scales, collectives=0)))


def _side(deployment: Deployment, replicas: int) -> dict[str, Any]:
    sizes = {"replicas": replicas, "gpus_per_replica": deployment.gpus, "kv_tokens": deployment.kv_tokens}
    return sizes | deployment.facts


def _traffic(asked: Demand) -> dict[str, Any]:
    return {
        "mean_input_tokens": asked.input_tokens / asked.requests,
        "mean_output_tokens": asked.decodes / asked.answers + 1,
        "ideal_cache_hit_rate": 1 - asked.fresh_tokens / asked.input_tokens if asked.knows_prefixes else None,
        "offered_rate": asked.rate,
        "peak_hour_rate": None if asked.sampled else asked.peak_hour_rate,
        "concurrency": asked.concurrency or None,
    }


def _figures(pools: list[Pool], asked: Demand, transfer_s: float) -> dict[str, Any]:
    """The first pool decodes, and the last prefills."""
    decode = pools[0]
    limits = {"decode" if pool.decodes else "prefill": pool.peak() * pool.schedulers for pool in pools}
    if transfer_s:
        limits["transfer"] = min(pool.schedulers / pool.ranks for pool in pools) / transfer_s
    peak = min(limits.values())
    return {
        "requests_at_once": decode.at_once * decode.schedulers,
        "unloaded_ttft_ms": 1000 * (pools[-1].ttft() + transfer_s + (decode.handover() if len(pools) > 1 else 0)),
        "unloaded_tpot_ms": 1000 * decode.tpot(1) if decode.decodes else None,
        "loaded_tpot_ms": 1000 * decode.tpot(_running(pools, asked, peak)) if decode.decodes else None,
        "peak_request_throughput": peak,
        "peak_output_throughput": peak * (asked.decodes + asked.answers) / asked.requests,
        "peak_total_throughput": peak * (asked.input_tokens + asked.decodes + asked.answers) / asked.requests,
        "peak_set_by": min(limits, key=limits.__getitem__) if len(pools) > 1 else None,
        "load": None if asked.rate is None else asked.rate / peak,
    }


def _running(pools: list[Pool], asked: Demand, peak: float) -> float:
    """In one batch of decodes at the offered load. A decode pool gets no more than the others let through."""
    decode = pools[0]
    rate = min(asked.rate or inf, peak if len(pools) > 1 else inf)
    answers = asked.concurrency * asked.answers / asked.requests
    clients = answers / decode.schedulers if answers and asked.rate is None else inf
    return max(1, min(decode.running_at(rate / decode.schedulers), clients))


def _bounds(pools: list[Pool], asked: Demand) -> dict[str, float | None]:
    busy_s = max(*map(bounds.least_busy, pools), 1 / SECOND)
    return {
        "min_tpot_ms": 1000 * bounds.least_step(pools[0]),
        "min_mean_ttft_ms": 1000 * bounds.least_mean_ttft(pools[-1]),
        "min_busy_s": busy_s,
        "max_request_throughput": asked.requests / busy_s,
        "max_output_throughput": (asked.decodes + asked.answers) / busy_s,
        "min_load": busy_s / asked.span_s if asked.span_s else None,
        "min_drain_s": max(busy_s - asked.span_s, 0),
    }


def _transfer_s(scenario: Scenario, prefill: Deployment, decode: Deployment, gpus: int, tokens: int) -> float:
    """How long a prompt's KV takes to send while it has the ports to itself."""
    transfers = PortTransfers(scenario, prefill, decode, gpus)
    transfers.send((0, 0), (0, 0), tokens, 0)
    return transfers.network.next_event() / SECOND


def _notes(scenario: Scenario, asked: Demand, pools: list[Pool]) -> list[str]:
    notes = []
    if asked.longest > (limit := min(pool.longest for pool in pools)):
        notes.append(
            f"The longest request has {asked.longest:,} tokens, but only {limit:,} fit. "
            "A run refuses such requests or cuts them short; the estimate counts them whole."
        )
    if asked.has_extras:
        notes.append(
            "The estimate counts images' tokens, but not the time for adapters, the encoder or grammars, "
            "nor recorded choices of experts."
        )
    if asked.sampled:
        notes.append(f"The workload's means come from a sample of {asked.requests:,} requests.")
    if scenario.network is not None and (model := scenario.network.model) != "analytic":
        notes.append(f"The estimate takes every link as idle and at its full rate. A run uses the {model} model.")
    if scenario.events:
        notes.append("Every replica that ever joins is counted for the whole time, and none fails or drains.")
    return notes
