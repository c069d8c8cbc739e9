"""Why a deployment performs as it does, and what each likely remedy would gain."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dryserve.deployment.deploy import Deployment, deploy
from dryserve.errors import InputError
from dryserve.planning.remedies import remedies
from dryserve.scenario.load import load_scenario
from dryserve.scenario.schema import Scenario
from dryserve.simulation import Progress, run

if TYPE_CHECKING:
    from dryserve.engines.real.launcher import Launcher

_FIGURES = ("mean_e2e_latency_ms", "mean_ttft_ms", "mean_tpot_ms", "p99_itl_ms", "output_throughput")
_KEPT = (*_FIGURES, "gpus", "rejected", "slo_attainment", "meets_slo")
_WORTH_A_TRY = 0.1  # a cause's share of the requests' time


def explain(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Remedies come in order: those that refuse no more requests, and of them the one that shortens requests most."""
    scenario = load_scenario(source, overrides)
    deployment = deploy(scenario)
    tried = []
    with shared_launcher(scenario) as launcher:
        summary = run(scenario, launcher=launcher, deployment=deployment).summary
        likely = _likely(summary["diagnosis"], scenario, deployment)
        for done, (name, changes) in enumerate(likely.items()):
            if progress is not None:
                progress(done / len(likely))
            try:
                changed = load_scenario(source, {**(overrides or {}), **changes})
                after = None if changed == scenario else run(changed, launcher=launcher).summary
            except InputError:  # such as a model that no longer fits
                continue
            if after and after["completed"] and any(after[key] != summary[key] for key in _KEPT):
                tried.append({"remedy": name, "set": changes, **{key: after[key] for key in _KEPT}})
    tried.sort(key=lambda one: (one["rejected"] > summary["rejected"], one["mean_e2e_latency_ms"]))
    return {"diagnosis": summary["diagnosis"], "before": {key: summary[key] for key in _KEPT}, "remedies": tried}


def shared_launcher(scenario: Scenario) -> "AbstractContextManager[Launcher | None]":
    """One for all the runs, as a real engine takes seconds to import."""
    if scenario.scheduler != "real":
        return nullcontext()
    from dryserve.engines.real.launcher import Launcher

    return Launcher(scenario.serve.engine)


def _likely(diagnosis: dict[str, Any] | None, scenario: Scenario, deployment: Deployment) -> dict[str, dict[str, Any]]:
    if diagnosis is None:
        return {}
    return {
        name: changes
        for cause, share in diagnosis["shares"].items()
        if cause == diagnosis["bottleneck"] or (share >= _WORTH_A_TRY and cause != "gpu")
        for name, changes in remedies(cause, scenario, deployment)
    }
