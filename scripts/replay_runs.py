"""Replays per-request records of real vLLM runs, and prints the prediction beside the measurement.

    python scripts/replay_runs.py ../shared/accuracy/runs

Each folder has a `setup.json`. The models' configs are in `models`, beside the folder of runs.
"""

import argparse
import csv
import gzip
import json
import tempfile
from pathlib import Path
from statistics import mean

from msgspec import structs

from dryserve.cost.scales import Scales
from dryserve.deployment.deploy import deploy
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

GPUS = {
    "RTX PRO 6000": "rtx-pro-6000",
    "RTX A6000": {
        "name": "rtx-a6000",
        "generation": "ampere",
        "memory_gb": 48,
        "bandwidth_gb_s": 768,
        "bf16_tflops": 154.8,
        "pcie": "pcie4",
    },
}
# The runs were timed inside the engine, with no API server. This is the least that a factor may be.
NO_INTAKE = 0.01


def scenario(folder: Path, scratch: Path) -> dict:
    """The run as a scenario, whose trace is written into `scratch`."""
    setup = json.loads((folder / "setup.json").read_text())
    trace = scratch / f"{folder.name}.jsonl"
    trace.write_text("".join(json.dumps(request) + "\n" for request in _requests(folder)))
    serve = ["vllm", "serve", str(folder.parents[1] / "models" / setup["model"].replace("/", "--"))]
    for name, value in setup["engine_args"].items():
        if name != "model" and value is not None and value is not False:
            serve += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return {
        "gpu": GPUS[setup["gpu"]],
        "serve": serve,
        "engine_version": setup["engine_version"],
        "kv_tokens": (setup["kv_cache"] or {}).get("num_kv_tokens"),
        "workload": {
            "trace": str(trace),
            "columns": {"arrival": "sent_s", "input": "input", "output": "output", "hash_ids": "blocks"},
            "block_size": setup["prefix_block_size"],
            "ignore_eos": True,
        },
    }


def replay(folder: Path, scales: Scales | None = None) -> dict:
    """The summary of the simulated run."""
    with tempfile.TemporaryDirectory() as scratch:
        loaded = load_scenario(scenario(folder, Path(scratch)))
        deployment = deploy(loaded, structs.replace(scales or Scales(), intake=NO_INTAKE))
        return run(loaded, deployment=deployment).summary


def measured(folder: Path) -> dict[str, float]:
    rows = _timed_rows(folder)
    return {
        "mean_ttft_ms": 1e3 * mean(row["ttft_s"] for row in rows),
        "mean_tpot_ms": 1e3 * mean((row["e2e_s"] - row["ttft_s"]) / (row["output_tokens"] - 1) for row in rows),
        "duration": max(row["queued_s"] + row["e2e_s"] for row in rows) - min(row["queued_s"] for row in rows),
    }


def cache_hits(summary: dict) -> int:
    return round(summary["cache_hit_rate"] * summary["total_input_tokens"])


def _requests(folder: Path) -> list[dict]:
    if (folder / "requests.csv").exists():
        blocks = {row["request_id"]: row["block_ids"] for row in _lines(folder / "prefix_blocks.jsonl.gz")}
        rows = [row | {"block_ids": blocks[row["request_id"]]} for row in _timed_rows(folder)]
    else:
        rows = _lines(folder / "requests.jsonl.gz")
    return [
        {
            "sent_s": row.get("queued_s", row["planned_arrival_s"]),
            "input": int(row["input_tokens"]),
            "output": int(row["output_tokens"]),
            "blocks": row["block_ids"],
        }
        for row in rows
    ]


def _timed_rows(folder: Path) -> list[dict[str, float]]:
    with (folder / "requests.csv").open(newline="") as file:
        return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def _lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    for setup in sorted(parser.parse_args().runs.resolve().glob("*/setup.json")):
        folder = setup.parent
        summary = replay(folder)
        print(folder.name)
        if (folder / "requests.csv").exists():
            for name, value in measured(folder).items():
                error = summary[name] / value - 1
                print(f"  {name:<14} measured {value:9.2f}  predicted {summary[name]:9.2f}  {error:+.1%}")
        else:
            hits = json.loads(setup.read_text())["measured"]["prefix_cache_hits"]
            print(f"  {'cache hits':<14} measured {hits:9,}  predicted {cache_hits(summary):9,}")


if __name__ == "__main__":
    main()
