"""Builds the parts from a scenario, and runs them."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from math import inf
from typing import TYPE_CHECKING, Any

from dryserve.cluster.loop import serve
from dryserve.cluster.routers import RoundRobin
from dryserve.deployment.deploy import Deployment, deploy
from dryserve.deployment.trust import error_bars
from dryserve.engines.base import Listener
from dryserve.errors import InputError
from dryserve.metrics.results import Results
from dryserve.metrics.rows import request_rows
from dryserve.metrics.summary import Targets, summarise
from dryserve.replicas import build_replicas, fast_schedulers, real_schedulers
from dryserve.runtime import hot_section
from dryserve.scenario.load import load_scenario
from dryserve.scenario.schema import Scenario, Slo
from dryserve.workload.open import open_workload

if TYPE_CHECKING:
    from dryserve.engines.real.launcher import Launcher

Progress = Callable[[float], None]


class Result:
    """`summary` is what `dryserve run --json` prints."""

    def __init__(self, summary: dict[str, Any], results: Results) -> None:
        self.summary = summary
        self.results = results

    def requests(self) -> list[dict[str, Any]]:
        """The rows of `requests.csv`."""
        return request_rows(self.results)


def simulate(
    scenario: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Result:
    """Simulate a scenario, given as a YAML file or a dict. Bad input raises InputError.

    The keys of `overrides` are dotted, as for `--set`: `replicas`, `workload.rate`, `serve.max-num-seqs`.
    """
    return run(load_scenario(scenario, overrides))


def run(
    scenario: Scenario,
    progress: Progress | None = None,
    listener: Listener | None = None,
    spans: bool = True,
    launcher: "Launcher | None" = None,
    deployment: Deployment | None = None,
) -> Result:
    """`progress` hears now and then what share is done. Without `spans`, every step is taken by itself.

    Real schedulers come from `launcher`, which saves several runs the time to import the engine.
    A `deployment` stands in for the scenario's own, as when other constants are tried.
    """
    if scenario.workload is None:
        raise InputError("The scenario has no workload. Give a trace, or describe synthetic requests under `workload`.")
    deployment = deployment or deploy(scenario)
    with ExitStack() as stack, hot_section():
        workload = open_workload(scenario.workload, scenario.seed)

        def pulse() -> None:
            if progress is not None:
                taken = results.size + sum(engine.load() for engine in engines)
                progress(workload.progress() * int(results.size) / max(int(taken), 1))

        real = scenario.scheduler == "real"
        results = Results(pulse, 1 if real else 4096)
        if real:
            schedulers = real_schedulers(scenario, deployment, results, workload.ignore_eos, launcher, stack)
        else:
            schedulers = fast_schedulers(deployment, results, workload.ignore_eos, spans)
        engines = build_replicas(scenario, deployment, schedulers)
        if listener is not None:
            for engine in engines:
                engine.listen(listener)
        serve(workload, engines, RoundRobin(scenario.replicas), pulse)
        summary = summarise(results, _targets(scenario.slo), workload.knows_prefixes)
    summary |= _setup(scenario, deployment)
    physical = scenario.step_time is None and scenario.predictor == "physical"  # the only one whose errors are known
    summary["error_bars"] = error_bars(deployment, summary, deployment.evidence) if physical else None
    summary["notes"] += workload.notes
    if results.cut_short:
        summary["notes"].append(f"The context length or the KV pool cut {results.cut_short:,} answers short.")
    return Result(summary, results)


def _targets(slo: Slo | None) -> Targets | None:
    if slo is None:
        return None
    return Targets(*(inf if limit is None else float(limit) for limit in (slo.ttft_ms, slo.tpot_ms, slo.e2e_ms)))


def _setup(scenario: Scenario, deployment: Deployment) -> dict[str, Any]:
    command = scenario.serve
    return {
        "kv_tokens": deployment.kv_tokens,
        "gpus": deployment.gpus * scenario.replicas,
        "unmodelled_flags": command.unmodelled,
        "replicas": scenario.replicas,
        "scheduler": scenario.scheduler,
        "engine": command.engine,
        "engine_version": command.version,
        "serve": command.text,
        **deployment.facts,
        "notes": list(deployment.notes),
    }
