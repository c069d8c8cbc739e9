import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

import dryserve

LENGTHS = {"requests": 8, "input_tokens": 200, "output_tokens": 4}
WORKLOADS = [
    LENGTHS | {"rate": 2.5, "burstiness": 0.5},
    LENGTHS,
    LENGTHS | {"concurrency": 2, "shared_prefix": {"groups": 2, "tokens": 100}},
    {"agents": {"preset": "chat", "programs": 2, "turns": 3, "rate": 1}},
]
ENGINES = {
    "vllm": (
        """vllm serve Qwen/Qwen3-8B --api-key k --port 8001 --served-model-name 'a b' -cc '{"mode": 3}'""",
        {"serve.max-num-batched-tokens": [2048], "serve.enable-chunked-prefill": [True, False]},
        "prefix_repetition",
    ),
    "sglang": (
        "sglang serve --model-path Qwen/Qwen3-8B --api-key k --port 8001 --served-model-name 'a b'",
        {"serve.chunked-prefill-size": [2048], "serve.disable-overlap-schedule": [True, False]},
        "generated-shared-prefix",
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_launch_and_benchmark_commands_pass_the_real_parsers(engine, engine_python, tmp_path):
    python = engine_python(engine)
    serve, flags, shared = ENGINES[engine]
    search = {"workload": WORKLOADS, "serve.tensor-parallel-size": [2], "serve.context-length": [2048], **flags}
    if engine == "vllm":
        search["serve.max-model-len"] = search.pop("serve.context-length")
    slo = {"ttft_ms": 500, "tpot_ms": 40.5, "e2e_ms": 1e6}
    candidates = dryserve.sweep({"gpu": "h100", "serve": serve, "slo": slo, "search": search}, jobs=1)["candidates"]
    commands = json.dumps([[shlex.split(one[key]) for key in ("serve", "benchmark")] for one in candidates])
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    script = [python, "-P", Path(__file__).with_name("parse_commands.py"), engine]
    parsed = subprocess.run(script, input=commands, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert parsed.returncode == 0, parsed.stderr
    assert json.loads(parsed.stdout.splitlines()[-1]) == [[2, "random"]] * 4 + [[2, shared]] * 4
