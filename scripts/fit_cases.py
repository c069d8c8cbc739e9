"""Measured cases, simulated with any constants, and a quick stand-in for the simulation that the fit steers by.

The stand-in prices a few typical steps of a case. A mean's logarithm is taken to move with theirs, each weighted by
how far the simulated mean moves when all the steps of that kind are slowed.
"""

import json
from pathlib import Path

import msgspec
import numpy as np
import replay_runs
from msgspec import structs

from dryserve.cost.base import Batch, Cost
from dryserve.cost.constants import Constants
from dryserve.cost.scales import Scales
from dryserve.deployment.cost import replica_cost
from dryserve.deployment.deploy import deploy
from dryserve.deployment.trust import METRICS
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

DECODE, LIGHT, HEAVY, HOST, BUSY, LATENCY = KINDS = range(6)  # a heavy step holds more than about one prompt
SLOWER = 1.2
TOTALS = [name for name in dir(Batch(0)) if name.startswith(("decode", "prefill"))]


class Probe(Cost):
    """Slows one kind of time, or with none keeps the steps that it prices."""

    def __init__(self, cost, heavy, slowed=None):
        super().__init__(cost.window)
        self.cost, self.heavy = cost, heavy
        self.factors = [SLOWER if kind == slowed else 1 for kind in KINDS]
        self.steps = [[], [], []] if slowed is None else None

    def _factor(self, batches):
        tokens = max(batch.prefill_tokens for batch in batches)
        kind = HEAVY if tokens > self.heavy else LIGHT if tokens else DECODE
        if self.steps is not None:
            self.steps[kind].append([[getattr(batch, name) for name in TOTALS] for batch in batches])
        return self.factors[kind]

    def gpu_time(self, batch):
        first, slope, steps = self.cost.gpu_time(batch)
        factor = self._factor([batch])
        return int(first * factor), int(slope * factor), steps

    def lockstep_time(self, batches):
        return int(self.cost.lockstep_time(batches) * self._factor(batches))

    def host_time(self, batch):
        return int(self.cost.host_time(batch) * self.factors[HOST])

    def intake_time(self, input_tokens, streams):
        busy, latency = self.cost.intake_time(input_tokens, streams)
        return int(busy * self.factors[BUSY]), int(latency * self.factors[LATENCY])


class Case:
    def __init__(self, record, scales=None):
        self.record = record
        self.id, self.group = record["id"], record["group"]
        self.scales = scales or Scales()
        self.scenario = load_scenario(record["scenario"])
        self.deployment = deploy(self.scenario)
        self.setup = (self.scenario.serve.text, self.scenario.serve.version, self.deployment.replica.gpu.name)
        self.measured = np.log([record["measured"].get(metric, np.nan) for metric in METRICS])
        self.summary = {}

    def cost(self, constants):
        deployment = self.deployment
        return replica_cost(deployment.replica, deployment.node, deployment.settings, self.scales, constants)

    def simulate(self, cost):
        """The logarithms of the metrics. Streaming each token changes no mean, and is quicker to simulate."""
        settings = structs.replace(self.deployment.settings, stream_interval=1)
        deployment = structs.replace(self.deployment, cost=cost, settings=settings)
        self.summary = run(self.scenario, deployment=deployment).summary
        return np.log([self.summary[metric] for metric in METRICS])

    def probe(self, cost):
        """What the stand-in needs, fit for JSON."""
        self.simulate(cost)
        prompt = self.summary["total_input_tokens"] // self.summary["completed"]
        keeper = Probe(cost, 1.5 * prompt)
        base = self.simulate(keeper)
        weights = np.zeros((len(KINDS), len(METRICS)))
        for kind in KINDS[1:]:
            if kind > HEAVY or keeper.steps[kind]:
                weights[kind] = (self.simulate(Probe(cost, 1.5 * prompt, kind)) - base) / np.log(SLOWER)
        weights[DECODE] = [1, 1, -1] - weights.sum(axis=0)  # slowing everything slows the means alike
        if "trace" in self.record["scenario"]["workload"]:  # but not where requests arrive by a clock
            weights[DECODE] = (self.simulate(Probe(cost, 1.5 * prompt, DECODE)) - base) / np.log(SLOWER)
        typical = []
        for steps, shares in zip(keeper.steps, ((0.55,), (0.55,), (0.3, 0.8)), strict=True):
            steps.sort(key=lambda step: sum(map(sum, step)))
            typical.append([steps[int(share * len(steps))] for share in shares if steps])
        return {"prompt": prompt, "weights": weights.tolist(), "typical": typical}

    def adopt(self, probed):
        self.prompt, self.weights = probed["prompt"], np.array(probed["weights"])
        self.typical = [[[self._batch(totals) for totals in step] for step in steps] for steps in probed["typical"]]

    def _batch(self, totals):
        batch = Batch(self.deployment.cost.window)
        for name, total in zip(TOTALS, totals, strict=True):
            setattr(batch, name, total)
        return batch

    def estimate(self, cost):
        """The logarithms of the metrics, less a constant."""
        times = [
            sum(cost.lockstep_time(step) if len(step) > 1 else cost.gpu_time(step[0])[0] for step in steps) or 1
            for steps in self.typical
        ]
        batch = next(steps for steps in self.typical if steps)[0][0]
        times += [cost.host_time(batch), *cost.intake_time(self.prompt, batch.decodes)]
        return np.log(np.array(times, dtype=float)) @ self.weights


def load_cases(folder: Path, scratch: Path) -> list[Case]:
    """The published cases, then the runs that were recorded request by request. Run it inside `folder`."""
    cases = [Case(json.loads(line)) for line in (folder / "cases.jsonl").read_text().splitlines()]
    for timed in sorted(folder.glob("runs/*/requests.csv")):
        name = timed.parent.name
        record = {
            "id": name,
            "group": "rtx-pro-6000/{}/bf16/vllm".format(name.split("_")[1]),
            "scenario": replay_runs.scenario(timed.parent, scratch),
            "measured": replay_runs.measured(timed.parent),
        }
        cases.append(Case(record, Scales(intake=replay_runs.NO_INTAKE)))
    return cases


def priced(cases: list[Case], table: dict):
    """Each case with its cost under the constants of `table`. Cases of one set-up share it."""
    constants = msgspec.convert(table, Constants)
    costs = {}
    for case in cases:
        if case.setup not in costs:
            costs[case.setup] = case.cost(constants)
        yield case, costs[case.setup]


def simulate(cases: list[Case], table: dict) -> np.ndarray:
    return np.array([case.simulate(cost) for case, cost in priced(cases, table)])


def estimate(cases: list[Case], table: dict) -> np.ndarray:
    return np.array([case.estimate(cost) for case, cost in priced(cases, table)])
