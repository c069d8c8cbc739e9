"""The searches, called from Python. Each takes what `simulate` does, and returns what `--json` prints."""

import os
from collections.abc import Mapping
from typing import Any

from dryserve.planning.capacity import capacity as find_capacity
from dryserve.planning.plan import plan as find_plan
from dryserve.planning.sweep import sweep as run_sweep
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source

Written = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Mapping[str, Any] | None


def sweep(
    scenario: Written, overrides: Overrides = None, jobs: int | None = None, ray: str | None = None
) -> dict[str, Any]:
    """Simulate every point of the scenario's `search`."""
    with Workers(ray, jobs) as workers:
        return run_sweep(Source(scenario, overrides), workers)


def plan(
    scenario: Written, overrides: Overrides = None, jobs: int | None = None, ray: str | None = None
) -> dict[str, Any]:
    """Find the cheapest deployment that meets the scenario's `slo`."""
    with Workers(ray, jobs) as workers:
        return find_plan(Source(scenario, overrides), workers)


def capacity(scenario: Written, overrides: Overrides = None) -> dict[str, Any]:
    """Find the highest load at which the deployment meets its `slo`."""
    with Workers(jobs=1) as workers:
        return find_capacity(Source(scenario, overrides), workers)
