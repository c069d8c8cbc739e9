"""Why a deployment performs as it does: what each likely remedy would gain, and where one request's time went."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dryserve.deployment.deploy import Deployment, deploy
from dryserve.engines.base import Listener, Row
from dryserve.errors import InputError
from dryserve.planning.remedies import remedies
from dryserve.scenario.load import load_scenario
from dryserve.scenario.schema import Scenario
from dryserve.simulation import Progress, run
from dryserve.units import MS, SECOND, US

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
    with _launcher(scenario) as launcher:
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


def _launcher(scenario: Scenario) -> "AbstractContextManager[Launcher | None]":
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


class _Steps(Listener):
    def __init__(self, replica: int, start: int, end: int) -> None:
        super().__init__(True)
        self.replica = replica
        self.steps_from, self.steps_until = start, end
        self.by_rank: dict[int, list[tuple[int, int, list[Row]]]] = defaultdict(list)

    def step(self, replica: int, rank: int, start: int, end: int, rows: list[Row]) -> None:
        if replica == self.replica and self.steps_from <= end and start <= self.steps_until:
            self.by_rank[rank].append((start, end, rows))


def explain_request(scenario: Scenario, number: int) -> dict[str, Any]:
    """The request's row, and `parts_ms`, which add up to its time from end to end."""
    with _launcher(scenario) as launcher:
        result = run(scenario, launcher=launcher)
        if not 0 <= number < result.results.size:
            raise InputError(f"--request {number}: the workload's requests are 0 to {result.results.size - 1}.")
        row = result.requests()[number]
        start = round(row["arrival_s"] * SECOND)
        steps = _Steps(row["replica"], start - US, start + round(row["e2e_ms"] * MS) + US)
        run(scenario, launcher=launcher, listener=steps)
    speculation = deploy(scenario).settings.features.speculation
    parts: dict[str, float] = defaultdict(float)
    if row["queue_ms"] is not None:
        parts["waiting in the queue"] = row["queue_ms"]
    for taken in steps.by_rank.values():
        _add_steps(parts, taken, row, speculation.verified if speculation else 1)
    elsewhere = "the prefill pool, moving KV, " if scenario.prefill else ""
    parts[f"{elsewhere}the API server and the host"] = max(row["e2e_ms"] - sum(parts.values()), 0)
    return row | {"parts_ms": {name: round(time, 6) for name, time in parts.items() if time > 1e-6}}


def _add_steps(
    parts: dict[str, float], steps: list[tuple[int, int, list[Row]]], row: dict[str, Any], verified: int
) -> None:
    """A decode has up to `verified` tokens, and its context falls back when drafts are rejected."""
    own = [next((one for one in rows if one[0] == row["request"]), None) for _, _, rows in steps]
    taken = [at for at, one in enumerate(own) if one is not None]
    if not taken:
        return
    counted, finish = 0, round(row["arrival_s"] * SECOND + row["e2e_ms"] * MS)
    computed = 0
    for at in range(taken[0], taken[-1] + 1):
        (start, end, rows), mine = steps[at], own[at]
        prefills = any(new > verified for _, new, _ in rows)
        if mine is None:
            part = "held up by others' prefills" if prefills else "waiting to run again"
        elif mine[2] <= computed and not (mine[1] == verified > 1 and mine[2] > row["input_tokens"]):
            part = "computing again after a preemption"
        elif mine[2] <= row["input_tokens"]:
            part = "its prefill"
        else:
            part = "decoding beside others' prefills" if prefills else "decoding"
        computed = max(computed, mine[2] if mine else 0)
        parts[part] += max(min(end, finish) - max(start, counted), 0) / MS  # a pipeline's steps overlap
        counted = max(counted, end)
