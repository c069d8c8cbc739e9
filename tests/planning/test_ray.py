import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from dryserve.planning.sweep import sweep
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source

SCENARIO = """
gpu: h100-sxm
serve: vllm serve Qwen/Qwen3-8B
workload: {requests: 1000, input_tokens: 500, output_tokens: {min: 20, max: 200}, rate: 40}
slo: {ttft_ms: 300, tpot_ms: 20}
search: {replicas: [1, 2, 3, 4], serve.max-num-seqs: [16, 32, 128]}
"""


@pytest.mark.skipif(find_spec("ray") is None, reason="needs the ray extra")
def test_a_sweep_that_loses_a_ray_node_gives_the_local_result(tmp_path):
    scenario = tmp_path / "search.yaml"
    scenario.write_text(SCENARIO)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray from looking for another address
    }
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # the path of a socket must be short
        command = [sys.executable, Path(__file__).with_name("ray_search.py"), scenario]
        done = subprocess.run(command, env=variables | {"RAY_TMPDIR": folder}, capture_output=True, timeout=180)
    assert done.returncode == 0, done.stderr.decode()
    remote = json.loads(done.stdout.splitlines()[-1])
    with Workers(jobs=1) as workers:
        local = sweep(Source(scenario), workers)
    assert remote["stopped_at"] == [0.25]
    assert remote["found"] == json.loads(json.dumps(local))
