"""vLLM's fast scheduler against the real one, with each feature on, and with several."""

import json
import os

import pytest
from hypothesis import strategies as st
from real.cases import MIXTURE, MODEL, pick, spell, write
from real.cases_features import SIDE, VISION, featured, with_adapters, with_images, with_schemas
from real.cases_vllm import commands
from real.differential import assert_identical
from real.test_hybrid_vllm import hybrid_cases, scenario_of, states, windows

CASES = int(os.environ.get("DRYSERVE_DIFFERENTIAL_CASES", "12"))
DRAFTERS = {MODEL: "meta-llama/Llama-3.2-1B-Instruct", MIXTURE: "Qwen/Qwen3-0.6B", VISION: VISION}


def number(scenario, flag, default=1 << 30):
    serve = scenario["serve"]
    return int(serve[serve.index(f"--{flag}") + 1]) if f"--{flag}" in serve else default


def change(scenario, flags):
    serve = scenario["serve"]
    for flag in flags:
        if f"--{flag}" in serve:
            del serve[serve.index(f"--{flag}") : serve.index(f"--{flag}") + 2]
    serve += spell(flags)


def widen(scenario, tokens):
    """vLLM hangs, or fails an assertion, where no chunk can have that many."""
    for flag in ("max-num-batched-tokens", "max-num-scheduled-tokens", "long-prefill-token-threshold"):
        if number(scenario, flag) < tokens:
            change(scenario, {flag: tokens})


def speculation(draw, scenario, rows, methods=("eagle", "ngram", "draft_model", "eagle3")):
    method, depth = draw(pick(*methods)), draw(pick(3, 1, 2, 5))
    config = {"method": method, "num_speculative_tokens": depth}
    if method != "ngram":
        config["model"] = DRAFTERS[scenario["serve"][2]]
    change(scenario, {"speculative-config": json.dumps(config)})
    widen(scenario, depth + 2)
    scenario["speculation"] = {"acceptance": draw(pick(0.6, 0, 1, 0.3, 0.9))}


def lora(draw, scenario, rows):
    change(scenario, {"enable-lora": True, "max-loras": draw(pick(1, 2, 3))})
    if "speculation" in scenario:  # vLLM then wants a budget for the drafts of a full batch
        seqs = min(number(scenario, "max-num-seqs"), 12)
        change(scenario, {"max-num-seqs": seqs})
        budget = max(number(scenario, "max-num-batched-tokens", 0), 6 * seqs)
        change(scenario, {"max-num-batched-tokens": budget if number(scenario, "max-num-batched-tokens", 0) else None})
    with_adapters(draw, scenario, rows)


def grammars(draw, scenario, rows):
    with_schemas(draw, scenario, rows, (5, 0, 0.4, 30, 600))


def images(draw, scenario, rows):
    scenario["serve"][2] = VISION
    most, whole = draw(pick(12, 30)), draw(pick(None, None, True))
    change(scenario, {"mm-processor-kwargs": json.dumps({"max_pixels": most * SIDE**2})})
    if "--no-enable-chunked-prefill" not in scenario["serve"]:  # the encoder's budget and cache are as large
        change(scenario, {"max-num-batched-tokens": draw(pick(32, 12, 48, 100))})
    if whole:
        change(scenario, {"disable-chunked-mm-input": True})
        widen(scenario, most + 3)
    scenario["encoder"] = {"encode_ms": 0.7, "preprocess_ms": draw(pick(0, 0.3))}
    with_images(draw, scenario, rows, most, most)


FEATURES = {"images": images, "speculation": speculation, "lora": lora, "grammars": grammars}


@st.composite
def hybrid_with_drafts(draw):
    config, (scenario, rows) = draw(hybrid_cases(windows() | states()))
    scenario["serve"][:0] = ["vllm", "serve", MODEL]
    speculation(draw, scenario, rows, ("eagle", "ngram"))
    del scenario["serve"][:3]
    return config, (scenario, rows)


@pytest.mark.parametrize("feature", [*FEATURES, "together", "hybrid"])
def test_random_scenarios_are_identical_step_by_step(feature, launcher, tmp_path_factory):
    strategy, written = (
        (hybrid_with_drafts(), scenario_of) if feature == "hybrid" else (featured(commands(), FEATURES, feature), write)
    )
    assert_identical(launcher("vllm"), strategy, lambda case: written(case, tmp_path_factory.mktemp("case")), CASES)
