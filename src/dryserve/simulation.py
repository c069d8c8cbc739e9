"""Builds the parts from a scenario, and runs them."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from math import inf
from typing import TYPE_CHECKING, Any

from dryserve.cluster.changes import run_to_the_end
from dryserve.cluster.clients import Clients
from dryserve.deployment.deploy import Deployment, deploy
from dryserve.deployment.trust import error_bars
from dryserve.diagnosis import diagnose
from dryserve.engines.base import Engine, Listener
from dryserve.errors import InputError
from dryserve.fleet import Fleet, Start
from dryserve.metrics.results import Results
from dryserve.metrics.rows import request_rows
from dryserve.metrics.summary import Targets, summarise
from dryserve.metrics.verdict import verdict
from dryserve.replicas import PREFILL, Runners, fast_schedulers, real_schedulers, start_replica
from dryserve.runtime import hot_section
from dryserve.scenario.load import load_scenario
from dryserve.scenario.schema import Scenario, Slo
from dryserve.time_split import split_time
from dryserve.workload.open import open_traffic
from dryserve.workload.request import Traffic
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support

if TYPE_CHECKING:
    from dryserve.engines.real.launcher import Launcher
    from dryserve.network.shared.goal import GoalTrace

Progress = Callable[[float], None]
Watch = Callable[[Results, list[Targets | None]], None]


class Result:
    """`summary` is what `dryserve run --json` prints."""

    def __init__(self, summary: dict[str, Any], results: Results) -> None:
        self.summary = summary
        self.results = results

    def requests(self) -> list[dict[str, Any]]:
        """The rows of `requests.csv`."""
        return request_rows(self.results)


def simulate(
    scenario: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    router: object = None,
) -> Result:
    """Simulate a scenario, given as a YAML file or a dict. Bad input raises InputError.

    The keys of `overrides` are dotted, as for `--set`: `replicas`, `workload.rate`, `serve.max-num-seqs`.
    A `router` of your own takes the place of the scenario's.
    """
    return run(load_scenario(scenario, overrides), router=router)


def run(
    scenario: Scenario,
    progress: Progress | None = None,
    listener: Listener | None = None,
    spans: bool = True,
    launcher: "Launcher | None" = None,
    deployment: Deployment | None = None,
    router: object = None,
    watch: Watch | None = None,
    goal: "GoalTrace | None" = None,
) -> Result:
    """`progress` hears now and then what share is done. Without `spans`, every step is taken by itself.

    Real schedulers come from `launcher`, which saves several runs the time to import the engine.
    A `deployment` stands in for the scenario's own, as when other constants are tried.
    `watch` sees the results so far and each class's targets every few requests, and may end the run by raising.
    `goal` takes down what crosses a flow or packet fabric.
    """
    spec = workload_of(scenario)
    deployment = deployment or deploy(scenario)
    with ExitStack() as stack, hot_section():
        traffic = open_traffic(spec, scenario.seed, support_of(deployment))
        targets = _class_targets(traffic, scenario.slo)

        def pulse() -> None:
            if watch is not None:
                watch(results, targets)
            if progress is not None:
                taken = sum(workload.progress() for workload in traffic.workloads) / len(traffic.workloads)
                progress(taken * int(results.size) / max(int(clients.sent), 1))

        often = watch or deployment.fabric.chosen_model != "analytic"
        results = Results(pulse, 1 if scenario.scheduler == "real" else 8 if often else 4096)
        results.classes = [one.name for one in traffic.classes]
        fleet = build_fleet(scenario, deployment, results, stack, listener, spans, launcher, router, goal)
        clients = Clients(traffic, fleet.service, fleet.clock, results, pulse)
        run_to_the_end(fleet.clock, fleet.service, results)
        return conclude(scenario, deployment, fleet, results, traffic)


def workload_of(scenario: Scenario) -> WorkloadSpec:
    if scenario.workload is None:
        raise InputError("The scenario has no workload. Give a trace, or describe synthetic requests under `workload`.")
    return scenario.workload


def support_of(deployment: Deployment) -> Support:
    features = deployment.settings.features
    most_images = features.encoder.most_images if features.encoder else 0
    adapters = features.lora.names if features.lora else ()
    experts = deployment.replica.model.routing
    return Support(deployment.image_tokens, features.lora is not None, most_images, adapters, experts)


def build_fleet(
    scenario: Scenario,
    deployment: Deployment,
    results: Results,
    stack: ExitStack,
    listener: Listener | None = None,
    spans: bool = True,
    launcher: "Launcher | None" = None,
    router: object = None,
    goal: "GoalTrace | None" = None,
) -> Fleet:
    """The processes of real schedulers end when the stack closes."""

    def starter(side: Deployment, sink: Results, role: str) -> Start:
        if scenario.scheduler == "real":
            schedulers = real_schedulers(scenario, side, sink, launcher, stack)
        else:
            schedulers = fast_schedulers(side, sink, role, spans)

        def start(number: int, runners: Runners | None) -> Engine:
            engine = start_replica(number, side, schedulers, scenario.seed, runners)
            if listener is not None and role != PREFILL:
                engine.listen(listener)
            return engine

        return start

    return Fleet(scenario, deployment, results, starter, router, goal)


def conclude(scenario: Scenario, deployment: Deployment, fleet: Fleet, results: Results, traffic: Traffic) -> Result:
    summary = _figures(results, traffic, _class_targets(traffic, scenario.slo))
    summary |= _setup(scenario, deployment, fleet)
    summary["network"] = fleet.wiring and fleet.wiring.summary(summary["duration"] or 0)
    if summary["network"] and not summary["network"]["links"]:
        summary["notes"].append("Nothing crosses the fabric: no step and no KV transfer takes time between nodes.")
    physical = scenario.step_time is None and scenario.predictor == "physical"  # the only one whose errors are known
    split = split_time(summary, results, deployment, fleet.prefill)
    summary["time_split_ms"] = split and split.means_ms(summary["completed"])
    summary["diagnosis"] = diagnose(summary, results, split)
    summary["error_bars"] = error_bars(deployment, summary, deployment.evidence) if physical else None
    summary["notes"] += _notes_on_traffic(scenario, results, traffic, physical)
    return Result(summary, results)


def _notes_on_traffic(scenario: Scenario, results: Results, traffic: Traffic, physical: bool) -> list[str]:
    notes = list(dict.fromkeys(note for workload in traffic.workloads for note in workload.notes))
    if any(workload.has_routes for workload in traffic.workloads):
        if not physical:
            notes.append("With step_time or another predictor, the recorded experts change nothing.")
        elif scenario.experts:
            notes.append("The recorded experts take the place of experts.skew.")
    if results.cut_short:
        notes.append(f"The context length or the KV pool cut {results.cut_short:,} answers short.")
    return notes


def _class_targets(traffic: Traffic, slo: Slo | None) -> list[Targets | None]:
    return [_targets(slo if one.slo is None else Slo(**one.slo)) for one in traffic.classes] or [_targets(slo)]


def _figures(results: Results, traffic: Traffic, targets: list[Targets | None]) -> dict[str, Any]:
    knows_prefixes = any(workload.knows_prefixes for workload in traffic.workloads)
    summary = summarise(results, targets, knows_prefixes)
    summary |= verdict(results, targets, any(not workload.concurrency for workload in traffic.workloads))
    summary["retries"] = results.retries
    summary |= sorted(results.counts.items())
    steps = int(results.speculated_steps)
    summary["accept_length"] = int(results.speculated_tokens) / steps if steps else None
    summary["classes"] = {
        one.name: summarise(results, targets, knows_prefixes, group) for group, one in enumerate(traffic.classes)
    }
    return summary


def _targets(slo: Slo | None) -> Targets | None:
    if slo is None:
        return None
    ttft, tpot, e2e = (inf if limit is None else float(limit) for limit in (slo.ttft_ms, slo.tpot_ms, slo.e2e_ms))
    return Targets(ttft, tpot, e2e, float(slo.attainment))


def _setup(scenario: Scenario, deployment: Deployment, fleet: Fleet) -> dict[str, Any]:
    command = scenario.serve
    sides = [deployment] if fleet.prefill is None else [deployment, fleet.prefill]
    prefill = None
    if scenario.prefill is not None:
        prefill = {"replicas": scenario.prefill.replicas, **_side(sides[1])}
    return {
        **_side(deployment),
        "gpus": fleet.gpus,
        "unmodelled_flags": list(dict.fromkeys(flag for side in sides for flag in side.replica.command.unmodelled)),
        "replicas": scenario.replicas,
        "prefill": prefill,
        "scheduler": scenario.scheduler,
        "engine": command.engine,
        "engine_version": command.version,
        "notes": list(dict.fromkeys(note for side in sides for note in side.notes)),
    }


def _side(deployment: Deployment) -> dict[str, Any]:
    return {
        "kv_tokens": deployment.kv_tokens,
        "gpus_per_replica": deployment.gpus,
        "serve": deployment.replica.command.text,
        **deployment.facts,
    }
