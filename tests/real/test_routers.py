"""Routers that read the engines' own schedulers."""

import pytest
from real.cases import MODEL

from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

SERVE = {"vllm": f"vllm serve {MODEL} --max-model-len 1024", "sglang": f"sglang serve --model-path {MODEL}"}
engines = pytest.mark.parametrize("engine", SERVE)


class Watcher:
    """Takes turns, and notes all that it can see."""

    def __init__(self):
        self.loads, self.cached = [], []

    def route(self, request, replicas):
        self.loads.append([(replica.load, replica.queued, round(replica.kv_usage, 9)) for replica in replicas])
        self.cached.append([replica.cached_tokens(request) for replica in replicas])
        return len(self.loads) % 2 ^ 1


def scenario(engine, scheduler, router="round-robin", rate=60):
    prefix = {"groups": 7, "tokens": 256}
    workload = {"requests": 40, "rate": rate, "input_tokens": 400, "output_tokens": 12, "shared_prefix": prefix}
    keys = {"gpu": "h100-sxm", "serve": SERVE[engine], "step_time": {"base_us": 6000, "token_us": 25}}
    return load_scenario(
        keys | {"scheduler": scheduler, "replicas": 2, "kv_tokens": 1600, "router": router, "workload": workload}
    )


@engines
def test_a_router_sees_the_same_load_and_looking_changes_nothing(engine, launcher):
    fast, real = Watcher(), Watcher()
    expected = run(scenario(engine, "fast"), router=fast).requests()
    assert run(scenario(engine, "real"), launcher=launcher(engine), router=real).requests() == expected
    assert run(scenario(engine, "fast")).requests() == expected
    assert real.loads == fast.loads
    assert any(queued for seen in real.loads for _, queued, _ in seen)
    assert {0, 256} <= {tokens for seen in real.cached for tokens in seen}


@engines
@pytest.mark.parametrize(("router", "rate"), [("cache-aware", 60), ("llm-d", 60), ("dynamo-kv", 2)])
def test_routers_choose_as_with_fast_schedulers(engine, router, rate, launcher):
    real = run(scenario(engine, "real", router, rate), launcher=launcher(engine))
    assert real.requests() == run(scenario(engine, "fast", router, rate)).requests()
