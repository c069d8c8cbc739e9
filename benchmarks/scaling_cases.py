"""What scaling.py times. Each case writes its files for a size, and gives the words that follow `dryserve`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

from speed import COMMANDS, FEATURES, MODEL

Words = list[str]
LENGTHS = {"input_tokens": {"median": 900, "sigma": 0.6}, "output_tokens": {"median": 150, "sigma": 0.7}}
PREFIXES = {"input_tokens": {"min": 800, "max": 2400}, "shared_prefix": {"groups": 50, "tokens": 700}}
SLO = {"slo": {"ttft_ms": 400, "tpot_ms": 25}}
COLUMNS = {"arrival": "at", "input": "prompt", "output": "answer", "session": "thread"}
ROUTERS = ("round-robin", "random", "least-loaded", "power-of-two", "sticky", "cache-aware", "dynamo-kv", "llm-d")
POLICIES = ("fcfs", "lpm", "dfs-weight", "lof", "random", "hrrn", "shortest-prefill-first", "routing-key")
# Each engine's flags, and keys of the scenario.
DEPLOYMENTS = {
    "plain": ("", "", {}),
    "host tier": (
        "--kv-offloading-size 32 --max-model-len 16k",
        "--enable-hierarchical-cache --page-size 16",
        {"kv_tokens": 30_000},
    ),
    "pipeline": ("-pp 2", "--pp-size 2", {}),
    "data parallel": ("-dp 2", "--dp 2", {}),
    "prefill pool": ("", "", {"prefill": {"replicas": 2}}),
    "failures": ("", "", {"replicas": 3, "events": [{"at_s": 60, "fail": 0, "for_s": 30}]}),
}
FABRICS = {
    "flow": {"model": "flow"},
    "packet": {"transport": "dcqcn"},
    "dragonfly": {"topology": "dragonfly"},
    "nic and pcie": {"nic": {}, "pcie": {"generation": 4}},
    "scale-up": {"scale_up": {}},
}


@dataclass
class Case:
    usual: int
    prepare: Callable[[Path, int], Words]


def write(path: Path, lines: Iterator[str] | list[str]) -> str:
    path.write_text("".join(f"{line}\n" for line in lines))
    return str(path)


def scenario(folder: Path, serve: str, workload: dict, **keys: object) -> str:
    return write(folder / "s.yaml", [json.dumps({"gpu": "h100-sxm", "serve": serve, "workload": workload, **keys})])


def traffic(requests: int, **keys: object) -> dict:
    return {"requests": requests, "rate": 8, **LENGTHS, **keys}


def running(usual: int, serve: str, workload: Callable[[int], dict], *words: str, **keys: object) -> Case:
    command, *options = words or ("run", "--json")
    return Case(usual, lambda folder, size: [command, scenario(folder, serve, workload(size), **keys), *options])


def burst(requests: int) -> dict:
    return {"requests": requests, **LENGTHS, **PREFIXES}


def engine_cases(engine: str) -> Iterator[tuple[str, Case]]:
    serve, own = COMMANDS[engine], engine == "sglang"
    for name, (*flags, keys) in DEPLOYMENTS.items():
        yield f"{name}, requests", running(5000, f"{serve} {flags[own]}", lambda n: traffic(n, **PREFIXES), **keys)
    for name, (model, *flags, keys) in FEATURES.items():
        featured = f"{serve.replace(MODEL, model)} {flags[own]}"
        yield f"{name}, requests", running(5000, featured, lambda n, keys=keys: traffic(n, rate=4, **keys))
    yield "agents, programs", running(200, serve, lambda n: {"agents": {"preset": "coding-agent", "programs": n}})
    yield "closed loop, requests", running(5000, serve, lambda n: {"requests": n, "concurrency": 48, **LENGTHS})
    long = serve.replace(MODEL, "meta-llama/Llama-4-Scout-17B-16E-Instruct") + " --tensor-parallel-size 8"
    long += " --context-length 1100000" if own else " --max-model-len 1100000"
    yield "tokens in a prompt", running(100_000, long, lambda n: traffic(200, input_tokens=n), gpu="h200-sxm")
    for policy in POLICIES if own else ("fcfs",):
        queueing = f"{serve} {'--schedule-policy' if own else '--scheduling-policy'} {policy}"
        yield f"{policy}, requests waiting", running(5000, queueing, burst)
    ranking = f"{serve} {'--enable-priority-scheduling' if own else '--scheduling-policy priority'}"
    yield (
        "priorities, requests waiting",
        running(5000, ranking, lambda n: burst(n) | {"priority": {"min": 0, "max": 9}}),
    )


def fleet(router: str) -> Case:
    def prepare(folder: Path, replicas: int) -> Words:
        workload = traffic(100 * replicas, rate=6 * replicas, **PREFIXES)
        return ["run", scenario(folder, COMMANDS["vllm"], workload, replicas=replicas, router=router), "--json"]

    return Case(50, prepare)


def gateway_log(folder: Path, rows: int) -> str:
    dice, start = Random(0), datetime(2026, 3, 2, tzinfo=UTC)
    lines = (
        f"{start + timedelta(seconds=row / 8):%Y-%m-%dT%H:%M:%S.%fZ},{dice.randint(200, 3000)},"
        f"{dice.randint(20, 300)},t{row // 40}-{dice.randrange(8)}"
        for row in range(rows)
    )
    return write(folder / "log.csv", [",".join(COLUMNS.values()), *lines])


def block_trace(folder: Path, rows: int) -> str:
    def line(row: int) -> str:
        blocks = [0, 1 + row % 97, 100 + row // 6, 10 * rows + 100 + row]
        return json.dumps({"timestamp": 125 * row, "input_length": 2000, "output_length": 90, "hash_ids": blocks})

    return write(folder / "trace.jsonl", map(line, range(rows)))


def on_log(usual: int, command: str, *options: str, **keys: object) -> Case:
    def prepare(folder: Path, rows: int) -> Words:
        workload = {"trace": gateway_log(folder, rows), "columns": COLUMNS}
        path = scenario(folder, COMMANDS["vllm"], workload, **keys)
        return [command, path, *(option.format(folder) for option in options)]

    return Case(usual, prepare)


def on_trace(folder: Path, rows: int) -> Words:
    return ["run", scenario(folder, COMMANDS["sglang"], {"trace": block_trace(folder, rows)}), "--json"]


def searching(command: str) -> Case:
    def prepare(folder: Path, points: int) -> Words:
        search = {"replicas": [1, 2], "serve.max-num-seqs": list(range(8, 8 + points // 2))}
        return [command, scenario(folder, COMMANDS["vllm"], traffic(500), search=search, **SLO), "--json"]

    return Case(40, prepare)


def measured_runs(command: str) -> Case:
    def line(number: int) -> str:
        clients = 4 + 7 * number % 60
        workload = {"requests": 5 * clients, "concurrency": clients, "input_tokens": 1000, "output_tokens": 200}
        run = {"gpu": "h100-sxm", "serve": COMMANDS["vllm"], "workload": workload}
        return json.dumps({"scenario": run, "measured": {"mean_tpot_ms": 7 + clients / 8, "mean_ttft_ms": 9 * clients}})

    def prepare(folder: Path, runs: int) -> Words:
        options = ["--out", f"{folder}/profile.json"] if command == "calibrate" else []
        return [command, write(folder / "runs.jsonl", map(line, range(runs))), *options]

    return Case(10, prepare)


def flows(model: str, gap_us: float) -> Case:
    def prepare(folder: Path, count: int) -> Words:
        dice = Random(0)
        pairs = (dice.sample(range(128), 2) for _ in range(count))
        lines = [
            f"{source}->{target} id {n + 1} start {round(n * gap_us * 1e6)} size {dice.randint(4_000, 400_000)}"
            for n, (source, target) in enumerate(pairs)
        ]
        matrix = write(folder / "flows.cm", ["Nodes 128", f"Connections {count}", *lines])
        fabric = {"model": model, "topology": "clos", "hosts_per_leaf": 16, "oversubscription": 2}
        return ["net", matrix, "--fabric", write(folder / "fabric.yaml", [json.dumps(fabric)]), "--json"]

    return Case(5000, prepare)


def training(folder: Path, ranks: int) -> Words:
    job = {"gpu": "h100-sxm", "model": "meta-llama/Llama-3.1-70B", "sequence_length": 4096, "tp": 8, "pp": 4}
    return ["train", write(folder / "job.yaml", [json.dumps(job | {"dp": ranks, "global_batch": 32 * ranks})])]


def graph(folder: Path, requests: int) -> Words:
    return ["graph", scenario(folder, COMMANDS["vllm"], traffic(1)), "--decode", str(requests), "--json"]


CASES = {
    "help": Case(1, lambda folder, size: ["--help"]),
    **{f"{engine}: {name}": case for engine in COMMANDS for name, case in engine_cases(engine)},
    **{f"{router}: replicas, and requests with them": fleet(router) for router in ROUTERS},
    **{
        f"{name} fabric: requests": running(
            200, COMMANDS["vllm"] + " -tp 4", traffic, network=network, node={"gpus": 2, "nics": 2}
        )
        for name, network in FABRICS.items()
    },
    "run: rows of JSONL": Case(20_000, on_trace),
    "run: rows of CSV": on_log(20_000, "run", "--json"),
    "run --out: rows": on_log(20_000, "run", "--out", "{}/out"),
    "run --estimate: rows": on_log(20_000, "run", "--estimate"),
    "trace: rows": Case(20_000, lambda folder, rows: ["trace", block_trace(folder, rows), "--json"]),
    "explain: rows": on_log(5000, "explain"),
    "capacity: rows": on_log(5000, "capacity", **SLO),
    "plan: rows": on_log(5000, "plan", search={"replicas": [1, 2, 3], "gpu": ["l40s", "h100-sxm"]}, **SLO),
    "plan: points": searching("plan"),
    "sweep: points": searching("sweep"),
    "compare: runs": measured_runs("compare"),
    "calibrate: runs": measured_runs("calibrate"),
    **{f"net, {model}: flows": flows(model, 1) for model in ("flow", "packet")},
    **{f"net, {model}: flows at once": flows(model, 0) for model in ("flow", "packet")},
    "graph: requests": Case(20, graph),
    "train: data-parallel ranks": Case(8, training),
}
