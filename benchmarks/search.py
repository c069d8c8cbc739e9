"""`plan` beside `sweep` on five spaces, and beside `aisimulate recommend` on one: CPU time of whole processes.

Run it with the Python of a compiled install. docs/speed.md says how to get the peer.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measure import run_once

MODEL = "meta-llama/Meta-Llama-3.1-8B"
QWEN = "Qwen/Qwen3-32B"
SPREAD = {"input_tokens": {"median": 1500, "sigma": 0.7}, "output_tokens": {"median": 200, "sigma": 0.6}}
SPACES = {
    "GPUs and engines": {
        "workload": {"rate": 40, "input_tokens": 1024, "output_tokens": 256},
        "slo": {"ttft_ms": 300, "tpot_ms": 20},
        "search": {
            "gpu": ["l40s", "a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200", "mi300x", "rtx-pro-6000"],
            "serve": [f"vllm serve {MODEL}", f"sglang serve --model-path {MODEL}"],
            "serve.tensor-parallel-size": [1, 2, 4],
            "replicas": {"min": 1, "max": 12},
        },
    },
    "Engine flags": {
        "gpu": "h100-sxm",
        "serve": f"vllm serve {QWEN}",
        "workload": {"rate": 12, **SPREAD},
        "slo": {"ttft_ms": 1000, "tpot_ms": 35},
        "search": {
            "serve.tensor-parallel-size": [1, 2, 4],
            "serve.max-num-seqs": [16, 64, 256],
            "serve.max-num-batched-tokens": [512, 1024, 2048, 8192],
            "serve.kv-cache-dtype": ["auto", "fp8"],
            "replicas": {"min": 1, "max": 8},
        },
    },
    "Prefill and decode": {
        "gpu": "h200-sxm",
        "serve": f"vllm serve {QWEN}",
        "workload": {"rate": 10, "input_tokens": 4000, "output_tokens": 300},
        "slo": {"ttft_ms": 1500, "tpot_ms": 25},
        "search": {
            "serve.tensor-parallel-size": [1, 2, 4],
            "prefill.serve.tensor-parallel-size": [1, 2, 4],
            "prefill.replicas": {"min": 1, "max": 8},
            "replicas": {"min": 1, "max": 8},
        },
    },
    "Routers and tiers": {
        "gpu": "l40s",
        "serve": "sglang serve --model-path Qwen/Qwen3-8B --enable-hierarchical-cache",
        "workload": {
            "rate": 10,
            "input_tokens": 8500,
            "output_tokens": 100,
            "shared_prefix": {"groups": 20, "tokens": 8000},
        },
        "slo": {"ttft_ms": 1200, "tpot_ms": 60, "attainment": 0.8},
        "search": {
            "gpu": ["l40s", "a100-sxm-80gb", "h100-sxm"],
            "router": ["round-robin", "least-loaded", "sticky", "cache-aware", "dynamo-kv"],
            "serve.hicache-ratio": [1.2, 2, 3],
            "replicas": {"min": 1, "max": 12},
        },
    },
    "A large model, closed loop": {
        "serve": "vllm serve meta-llama/Llama-3.1-70B-Instruct --max-model-len 32k",
        "workload": {"concurrency": 64, **SPREAD},
        "slo": {"tpot_ms": 30, "attainment": 0.95},
        "search": {
            "gpu": ["a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200"],
            "serve.tensor-parallel-size": [1, 2, 4, 8],
            "serve.quantization": [None, "fp8"],
            "router": ["round-robin", "least-loaded"],
            "replicas": {"min": 1, "max": 8},
        },
    },
}
LENGTHS = {"input_tokens": 1024, "output_tokens": 256}
# 34 of 40 requests a second is an attainment of 0.85. The peer's `itl_ms` is a request's mean gap, so its TPOT.
OURS = {
    "gpu": "h100-sxm",
    "serve": f"vllm serve {MODEL}",
    "workload": {"requests": 1000, "rate": 40, **LENGTHS},
    "slo": {"ttft_ms": 200, "tpot_ms": 15, "attainment": 0.85},
    "seed": 1,
}
THEIRS = {
    "traffic": {
        "source": {"type": "synthetic", **LENGTHS},
        "load": {"type": "poisson", "requests_per_second": 40, "seed": 1},
        "stop": {"requests": 1000},
    },
    "engine": {
        "mode": "aggregated",
        "model": MODEL,
        "hardware": "h100_sxm",
        "backend": "vllm",
        "workers": {"aggregated": {"parallelism": {"preset": "default"}}},
    },
    "evaluation": {"sla": {"ttft_ms": 200, "itl_ms": 15}},
    "optimization": {"target": "min_gpus", "constraints": {"max_candidate_gpus": 8, "min_goodput_rps": 34}},
    "optimizer": {"max_trials": 12, "parallelism": 1, "algorithm": "bayesian"},
    "execution": {"resources": {"initialization_timeout_seconds": 400}},
}


def search(command: str, scenario: dict, folder: Path) -> tuple[float, dict]:
    (folder / "ours.yaml").write_text(json.dumps(scenario))
    usage = run_once([sys.executable, "-m", "dryserve", command, f"{folder}/ours.yaml", "--json", "--jobs", "1"])
    return usage.cpu_s, json.loads(usage.output)


def against_sweep(name: str, requests: int, folder: Path) -> bool:
    scenario = SPACES[name] | {"workload": SPACES[name]["workload"] | {"requests": requests}}
    (plan_s, planned), (sweep_s, swept) = (search(command, scenario, folder) for command in ("plan", "sweep"))
    found, best = (result["best"]["cost_per_hour"] for result in (planned, swept))
    cells = [name, len(swept["candidates"]), f"{best:.2f}", f"{found:.2f}", f"{sweep_s:.1f}", f"{plan_s:.2f}"]
    print("|", " | ".join(map(str, cells)), f"| {sweep_s / plan_s:.1f}x |", flush=True)
    return found == best and 5 * plan_s <= sweep_s


def against_peer(aisimulate: str | None, folder: Path) -> bool:
    ours_s, planned = search("plan", OURS, folder)
    best = planned["best"]
    print(f"dryserve plan: {ours_s:.2f} CPU s for {len(planned['candidates'])} candidates.")
    print(f"Best: {best['gpus']} GPUs, goodput {best['summary']['goodput']:.1f}, {best['settings']}", flush=True)
    if aisimulate is None:
        return True
    (folder / "theirs.yaml").write_text(json.dumps(THEIRS))
    theirs = run_once([aisimulate, "recommend", "-c", f"{folder}/theirs.yaml", "--output-dir", f"{folder}/out"])
    print(f"aisimulate recommend: {theirs.cpu_s:.0f} CPU s, {theirs.cpu_s / ours_s:.0f}x.\n{theirs.output[-2000:]}")
    return 20 * ours_s <= theirs.cpu_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aisimulate", help="the peer's executable; without it, only dryserve's side is timed")
    parser.add_argument("--spaces", type=int, nargs="*", default=range(len(SPACES)), help="by number, from 0")
    parser.add_argument("--requests", type=int, default=1000, help="in each run of those spaces")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        search("plan", OURS, Path(folder))  # caches the bytecode
        print("| space | points | sweep's best, $/h | plan's | sweep, CPU s | plan, CPU s | ratio |")
        met = [against_sweep(list(SPACES)[number], arguments.requests, Path(folder)) for number in arguments.spaces]
        met.append(against_peer(arguments.aisimulate, Path(folder)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
