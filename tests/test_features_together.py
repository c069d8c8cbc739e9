"""Any two features together: the run ends, conserves requests and memory, and repeats to the byte."""

import json
import os
from collections import Counter
from itertools import combinations
from random import Random

import pytest
from msgspec import Struct

import dryserve
from dryserve import simulation
from dryserve.engines import data_parallel
from dryserve.engines.vllm.offloading import OffloadingVllm
from dryserve.errors import InputError

ENGINES = {
    "vllm": "vllm serve {} --max-model-len 4096 --max-num-batched-tokens 1024 --max-num-seqs 8",
    "sglang": "sglang serve --model-path {} --context-length 4096 --chunked-prefill-size 1024 --max-running-requests 8",
}
# The first that has all that is needed is served.
MODELS = {
    "Qwen/Qwen3-VL-2B-Instruct": {"vision"},
    "Qwen/Qwen3-30B-A3B-FP8": {"experts"},
    "Qwen/Qwen3-VL-30B-A3B-Instruct": {"vision", "experts"},
    "google/gemma-3-4b-it": {"vision", "window"},
    "openai/gpt-oss-20b": {"experts", "window"},
    "Qwen/Qwen3.5-35B-A3B-FP8": {"vision", "experts", "state"},
}
REQUESTS = 24
SYNTHETIC = {
    "requests": REQUESTS,
    "rate": 150,
    "input_tokens": {"min": 700, "max": 2200},
    "output_tokens": {"min": 1, "max": 24},
    "shared_prefix": {"groups": 5, "tokens": 700},
}
AGENTS = {
    "programs": 3,
    "rate": 100,
    "system_tokens": 600,
    "turns": 2,
    "think_s": 0.01,
    "answer_tokens": {"min": 1, "max": 16},
    "tool_calls": 1,
    "tool_s": 0.01,
    "tool_result_tokens": 400,
    "subagent_share": 0.5,
    "subagent_tool_calls": 1,
    "context_tokens": 2500,
    "summary_tokens": 20,
}


class Feature(Struct):
    kind: str = ""  # two of a kind are alternatives
    vllm: str = ""
    sglang: str = ""
    keys: dict = {}
    workload: dict = {}
    needs: str = ""


def routed(name):
    return Feature("router", keys={"router": name, "replicas": 2})


def on_fabric(kind, **network):
    """With a GPU in each node, whatever passes between two GPUs crosses the fabric."""
    return Feature(kind, "-tp 2", "--tp 2", {"network": network, "node": {"gpus": 1, "nics": 1}})


def drafted(vllm, sglang):
    return Feature("drafts", vllm, sglang, {"speculation": {"acceptance": 0.6}})


HICACHE = "--enable-hierarchical-cache --hicache-ratio 1.5 --page-size 16"
ROUTERS = ("random", "least-loaded", "power-of-two", "sticky", "cache-aware", "dynamo-kv", "llm-d")
FEATURES = {
    "host tier": Feature("tier", "--kv-offloading-size 2", HICACHE),
    "storage tier": Feature("tier", sglang=HICACHE + " --hicache-storage-backend file"),
    **{name: routed(name) for name in ROUTERS},
    "prefill pool": Feature(keys={"prefill": {"replicas": 2}}),
    "ngram": drafted("--spec-method ngram --spec-tokens 3", "--speculative-algorithm NGRAM"),
    "eagle": drafted(
        "--spec-method eagle3 --spec-model org/drafter --spec-tokens 3",
        "--speculative-algorithm EAGLE3 --speculative-draft-model-path org/drafter",
    ),
    "window": Feature("hybrid", needs="window"),
    "state": Feature("hybrid", needs="state"),
    "lora": Feature(
        vllm="--enable-lora --max-loras 2",
        sglang="--enable-lora --max-loras-per-batch 2 --max-lora-rank 16 --lora-target-modules all",
        workload={"adapters": {"count": 4, "share": 0.8}},
    ),
    "images": Feature(
        sglang="--enable-multimodal",
        workload={"images": {"sizes": ["448x448"], "distinct": 4, "share": 0.6}},
        needs="vision",
    ),
    "schemas": Feature(workload={"schemas": {"count": 3, "share": 0.6}}),
    "samples": Feature(workload={"n": {"min": 1, "max": 3}}),
    "programs": Feature("arrivals", workload=dict.fromkeys(SYNTHETIC) | {"agents": AGENTS}),
    "closed loop": Feature("arrivals", workload={"rate": None, "concurrency": 10}),
    "priorities": Feature(
        vllm="--scheduling-policy priority",
        sglang="--enable-priority-scheduling",
        workload={"priority": {"min": -30, "max": 30}},
    ),
    "failures": Feature(
        keys={
            "replicas": 2,
            "retry_s": 0.01,
            "events": [{"at_s": 0.09, "fail": 0, "for_s": 0.05}, {"at_s": 0.1, "join": 1}, {"at_s": 0.12, "drain": 1}],
        }
    ),
    "cancels": Feature(workload={"cancel": {"share": 0.5, "within_s": 0.15}, "timeout_s": 1}),
    "data parallel": Feature("data", "-dp 2", "--dp 2"),
    "lockstep": Feature(
        "data", "-dp 2 --enable-expert-parallel", "--tp 2 --dp 2 --enable-dp-attention", needs="experts"
    ),
    "pipeline": Feature(vllm="-pp 2", sglang="--pp-size 2"),
    "analytic": on_fabric("model", model="analytic"),
    "flow": on_fabric("model", model="flow"),
    "packet": on_fabric("model", model="packet", mtu_bytes=65536),
    "dragonfly": on_fabric("", topology="dragonfly"),
    "nic": on_fabric("", nic={}),
    "pcie": on_fabric("", pcie={"generation": 4}),
    "gpu parts": on_fabric("", gpu={}),
    "scale-up": Feature("", "-tp 2", "--tp 2", {"network": {"scale_up": {}}}),
}
DEVICES = ("dragonfly", "nic", "pcie", "scale-up")
NOT_FOR_DECODE = {"vllm": ("host tier", "pipeline"), "sglang": ("pipeline",)}  # these go in prefill.serve
REFUSED = {
    **{(engine, "analytic", part): "no effect with model: analytic" for engine in ENGINES for part in DEVICES},
    ("sglang", "ngram", "lockstep"): "SGLang would not start",
    ("sglang", "ngram", "pipeline"): "SGLang would not start",
    ("sglang", "eagle", "pipeline"): "SGLang would not start",
}


def pairs():
    for engine in ENGINES:
        names = [name for name in FEATURES if (engine, name) != ("vllm", "storage tier")]
        for one, other in combinations(names, 2):
            if not FEATURES[one].kind or FEATURES[one].kind != FEATURES[other].kind:
                yield engine, one, other


def drawn_pairs():
    """Each feature at least once for each engine."""
    every = list(pairs())
    if os.environ.get("HYPOTHESIS_PROFILE") == "thorough":
        return every
    drawn, seen = [], Counter()
    for engine, one, other in Random(0).sample(every, len(every)):
        if not (seen[engine, one] and seen[engine, other]):
            drawn.append((engine, one, other))
            seen.update([(engine, one), (engine, other)])
    return drawn


def command(engine, model, names):
    return " ".join([ENGINES[engine].format(model), *dict.fromkeys(getattr(FEATURES[name], engine) for name in names)])


def scenario_of(engine, names, seed=0):
    features = [FEATURES[name] for name in names]
    needs = {feature.needs for feature in features} - {""}
    model = next(model for model, has in MODELS.items() if needs <= has)
    scenario = {"gpu": "h200-sxm", "serve": command(engine, model, names), "seed": seed}
    scenario["kv_tokens"] = 8192  # so that requests evict one another's prefixes, and wait for room
    workload = dict(SYNTHETIC)
    for feature in features:
        workload |= feature.workload
        for key, value in feature.keys.items():
            scenario[key] = scenario.get(key, {}) | value if isinstance(value, dict) else value
    if "prefill" in scenario and set(names) & set(NOT_FOR_DECODE[engine]):
        scenario["prefill"]["serve"] = scenario["serve"]
        scenario["serve"] = command(engine, model, [name for name in names if name not in NOT_FOR_DECODE[engine]])
    return scenario | {"workload": {key: value for key, value in workload.items() if value is not None}}


def run(scenario):
    """The result, and each replica that is left, with the settings of its pool."""
    members, conclude = [], simulation.conclude

    def keep_members(scenario, deployment, fleet, *rest):
        members.extend((member, deployment.settings) for member in fleet.service.pool.members if not member.failed)
        if fleet.prefill is not None:
            members.extend((member, fleet.prefill.settings) for member in fleet.service._prefill.members)
        return conclude(scenario, deployment, fleet, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "conclude", keep_members)
        return dryserve.simulate(scenario), members


def assert_the_laws_hold(scenario):
    result, members = run(scenario)
    rows = result.requests()
    assert len(rows) == scenario["workload"].get("requests", len(rows))
    assert sorted(result.results.table[at] for at in result.results.order()) == list(range(len(rows)))
    leaving = {"cancelled", "timed-out"} if "cancel" in scenario["workload"] else set()
    assert {row["status"] for row in rows} <= {"completed", *leaving}
    for member, settings in members:
        assert (member.load, member.engine.load(), member.engine.queued()) == (0, 0, 0)
        assert member.engine.kv_usage() == 0
        for rank in getattr(member.engine, "ranks", [member.engine]):
            assert_second_pools_are_free(rank, settings)
    again = dryserve.simulate(scenario)
    assert json.dumps([again.summary, again.requests()]) == json.dumps([result.summary, rows])


def assert_second_pools_are_free(rank, settings):
    if states := getattr(rank.memory, "states", None):
        assert states.second_room() == states.second_size
    if isinstance(rank, OffloadingVllm):
        assert rank.host.free + rank.host.evictable == settings.host_blocks


@pytest.mark.parametrize(("engine", "one", "other"), drawn_pairs())
def test_two_features_together(engine, one, other):
    scenario = scenario_of(engine, [one, other])
    if (engine, one, other) in REFUSED:
        with pytest.raises(InputError, match=REFUSED[engine, one, other]):
            dryserve.simulate(scenario)
    else:
        assert_the_laws_hold(scenario)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "name",
    ["closed loop", "programs", "cancels", "samples", "prefill pool", "failures", "dynamo-kv", "llm-d", "host tier"],
)
def test_ranks_that_run_only_when_due_give_what_ranks_in_step_give(engine, name, monkeypatch):
    scenario = scenario_of(engine, ["data parallel", name])
    rows = dryserve.simulate(scenario).requests()
    monkeypatch.setattr(data_parallel, "Independent", data_parallel.DataParallel)
    assert dryserve.simulate(scenario).requests() == rows
