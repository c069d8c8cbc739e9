"""The fast schedulers against the real ones. DRYSERVE_DIFFERENTIAL_CASES says how many scenarios each gets."""

import os
from itertools import count

import pytest
from hypothesis import HealthCheck, given, seed, settings
from real import cases_sglang, cases_vllm
from real.cases import cases, write

from dryserve.report.verdict import format_verdict
from dryserve.scenario.load import load_scenario
from dryserve.verification import verify

COMMANDS = {"vllm": cases_vllm.commands(), "sglang": cases_sglang.commands()}
CASES = int(os.environ.get("DRYSERVE_DIFFERENTIAL_CASES", "40"))


@pytest.mark.parametrize("engine", COMMANDS)
def test_random_scenarios_are_identical_step_by_step(engine, launcher, tmp_path):
    started = launcher(engine)

    passed = set()

    def compare(case):
        if repr(case) not in passed:
            verdict = verify(load_scenario(write(case, tmp_path)), started)
            assert verdict.difference is None, format_verdict(verdict)
            passed.add(repr(case))

    # Within one run Hypothesis mostly varies earlier cases, so each gets a seed of its own, after the plainest case.
    two = settings(max_examples=2, derandomize=False, suppress_health_check=list(HealthCheck))
    for number in count():
        seed(number)(two(given(cases(COMMANDS[engine]))(compare)))()
        if len(passed) >= CASES:
            break
