"""SGLang's fast scheduler against the real one, with each feature on, and with several."""

import os

import pytest
from real.cases import MODEL, pick, spell, write
from real.cases_features import VISION, featured, with_adapters, with_images, with_schemas
from real.cases_sglang import commands
from real.differential import assert_identical

from dryserve.report.verdict import format_verdict
from dryserve.scenario.load import load_scenario
from dryserve.verification import verify

CASES = int(os.environ.get("DRYSERVE_DIFFERENTIAL_CASES", "12"))
DRAFTER = "meta-llama/Llama-3.2-1B-Instruct"


def speculation(draw, scenario, rows):
    serve = scenario["serve"]
    if "--pp-size" in serve:  # SGLang refuses the two together
        del serve[serve.index("--pp-size") : serve.index("--pp-size") + 2]
    algorithms = ["EAGLE", "EAGLE3", "NEXTN"]
    if "--enable-dp-attention" not in serve:
        algorithms += ["NGRAM"] * 2 + ["STANDALONE"] * ("--enable-lora" not in serve)
    algorithm = draw(pick(*algorithms))
    steps, topk, tokens = draw(pick((3, 1, 4), (1, 1, 2), (5, 1, 6), (5, 4, 8), (4, 2, 3)))
    flags = {"algorithm": algorithm, "num-draft-tokens": tokens}
    if algorithm != "NGRAM":
        flags |= {"draft-model-path": DRAFTER, "num-steps": steps, "eagle-topk": topk}
    serve += spell({f"speculative-{name}": value for name, value in flags.items()})
    scenario["speculation"] = {"acceptance": draw(pick(0.6, 0, 1, 0.3, 0.9))}


def lora(draw, scenario, rows):
    flags = {"enable-lora": True, "max-loras-per-batch": draw(pick(2, 1, 3)), "max-lora-rank": 16}
    scenario["serve"] += spell(flags | {"lora-target-modules": "all"})
    with_adapters(draw, scenario, rows)


def grammars(draw, scenario, rows):
    with_schemas(draw, scenario, rows, (5, 0, 0.4, 3.2, 30, 200))


def images(draw, scenario, rows):
    scenario["serve"][3] = VISION
    scenario["serve"] += ["--mem-fraction-static", "0.85"]  # without chunks, the default leaves an L40S no room
    with_images(draw, scenario, rows, 60, 30)


FEATURES = {"lora": lora, "speculation": speculation, "grammars": grammars, "images": images}


@pytest.mark.parametrize("feature", [*FEATURES, "together"])
def test_random_scenarios_are_identical_step_by_step(feature, launcher, tmp_path):
    assert_identical(
        launcher("sglang"), featured(commands(), FEATURES, feature), lambda case: write(case, tmp_path), CASES
    )


EAGLE = f"--speculative-algorithm EAGLE --speculative-draft-model-path {DRAFTER}"
WORKLOAD = {"requests": 24, "rate": 80, "input_tokens": 400, "output_tokens": 20, "schemas": 4}
WORKLOAD |= {"shared_prefix": {"groups": 3, "tokens": 256}}
FABRIC = {"node": {"gpus": 1, "nics": 1}, "network": {"hosts_per_leaf": 2, "spines": 1, "uplink_gbps": 50, "rails": 2}}


@pytest.mark.parametrize(
    ("variables", "flags", "keys"),
    [
        ("", f"--tp 2 {EAGLE}", FABRIC),
        ("", "--tp 2 --speculative-algorithm NGRAM", FABRIC),
        ("", EAGLE, {"router": "llm-d"}),
        ("SGLANG_ENABLE_PP_SPEC=1", f"--pp 2 {EAGLE}", {}),
    ],
)
def test_drafts_and_grammars_are_identical_in_a_fleet(variables, flags, keys, launcher):
    serve = f"{variables} sglang serve --model-path {MODEL} --context-length 2048 {flags}"
    scenario = {"gpu": "h100-sxm", "serve": serve, "kv_tokens": 4096, "replicas": 2, "workload": WORKLOAD}
    verdict = verify(load_scenario(scenario | keys), launcher("sglang"))
    assert verdict.difference is None, format_verdict(verdict)
    assert verdict.steps > 24
