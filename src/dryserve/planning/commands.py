"""The commands that start a candidate and check it on real GPUs."""

import shlex
from functools import lru_cache
from itertools import takewhile
from typing import Any

from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario
from dryserve.scenario.secrets import HIDDEN
from dryserve.workload.spec import Spread, WorkloadSpec

_MOST_PROMPTS = 10_000  # where the benchmark only imitates the traffic


def launch_command(command: Command) -> str:
    """Safe to paste into a shell. A key is read from a variable named after its flag."""
    return _requoted(command.text)


@lru_cache(maxsize=1024)
def _requoted(text: str) -> str:
    words = shlex.split(text)
    variables = [word.partition("=") for word in takewhile(lambda word: "=" in word, words)]
    quoted = [f"{name}={shlex.quote(value)}" for name, _, value in variables]
    for word in words[len(variables) :]:
        is_key = word == HIDDEN and quoted[-1].startswith("--")
        quoted.append(f'"${quoted[-1][2:].upper().replace("-", "_")}"' if is_key else shlex.quote(word))
    return " ".join(quoted)


class _Traffic:
    """The workload as a benchmark client can send it: its own keys, or else the means of its run."""

    def __init__(self, spec: WorkloadSpec, summary: dict[str, Any]) -> None:
        count = max(summary["completed"], 1)
        self.input = max(round(summary["total_input_tokens"] / count), 1)
        self.output = max(round(summary["total_output_tokens"] / count), 1)
        self.prompts = spec.requests or min(count, _MOST_PROMPTS)
        self.concurrency = spec.concurrency
        self.rate = spec.requests_per_second if spec.requests else summary["request_throughput"] or 1
        self.groups, self.prefix = 1, 0
        if spec.shared_prefix:
            self.groups, self.prefix = min(spec.shared_prefix.groups, self.prompts), spec.shared_prefix.tokens
        elif not spec.requests:
            self.prefix = round((summary["cache_hit_rate"] or 0) * self.input)
        self.suffix = max(self.input - self.prefix, 1)
        spreads = any(isinstance(one, Spread) for one in (spec.input_tokens, spec.output_tokens))
        self.exact = bool(spec.requests) and not spreads


def benchmark_command(scenario: Scenario, summary: dict[str, Any]) -> tuple[str, str | None]:
    """For the address of the server or of its router; and where its traffic differs from the scenario's."""
    spec, command = scenario.workload, scenario.serve
    assert spec is not None
    traffic = _Traffic(spec, summary)
    flags = {"model": command.model}
    if names := command.flags.get("served_model_name"):
        flags["served-model-name"] = names[0] if isinstance(names, list) else names
    if port := command.flags.get("port"):
        flags["port"] = port
    load = {"max-concurrency": traffic.concurrency} if traffic.concurrency else {"request-rate": f"{traffic.rate:.6g}"}
    if command.engine == "vllm":
        words = ["vllm", "bench", "serve", *_words(flags | _vllm_dataset(traffic) | load), "--ignore-eos"]
        words += _words({"burstiness": spec.burstiness} if spec.burstiness and spec.requests else {})
    else:
        words = ["python", "-m", "sglang.benchmark.serving", "--backend", "sglang"]
        words += _words(flags | _sglang_dataset(traffic) | load)
    limits = {"ttft": "ttft_ms", "tpot": "tpot_ms", "e2el": "e2e_ms"}
    if goodput := [f"{name}:{ms:g}" for name, key in limits.items() if (ms := getattr(scenario.slo, key, None))]:
        words += ["--goodput", *goodput]
    return shlex.join(words), _difference(spec, traffic, command)


def _difference(spec: WorkloadSpec, traffic: _Traffic, command: Command) -> str | None:
    if not spec.requests:
        return "It sends your traffic's mean lengths, load and share of cached tokens, not its peaks or long requests."
    if not traffic.exact:
        return "It sends the mean lengths, not their spread."
    if spec.burstiness not in (None, 1) and command.engine == "sglang":
        return "SGLang's client has no burstiness: it sends Poisson arrivals."
    return None


def _vllm_dataset(traffic: _Traffic) -> dict[str, Any]:
    if traffic.prefix:
        lengths = {"num-prefixes": traffic.groups, "prefix-len": traffic.prefix, "suffix-len": traffic.suffix}
        flags = {f"prefix-repetition-{key}": value for key, value in (lengths | {"output-len": traffic.output}).items()}
        return {"dataset-name": "prefix_repetition", **flags, "num-prompts": traffic.prompts}
    return {"dataset-name": "random", **_random(traffic)}


def _sglang_dataset(traffic: _Traffic) -> dict[str, Any]:
    if traffic.prefix:
        return {
            "dataset-name": "generated-shared-prefix",
            "gsp-num-groups": traffic.groups,
            "gsp-prompts-per-group": traffic.prompts // traffic.groups,
            "gsp-system-prompt-len": traffic.prefix,
            "gsp-question-len": traffic.suffix,
            "gsp-output-len": traffic.output,
        }
    # This client's default ratio draws lengths from 1 upwards.
    return {"dataset-name": "random", **_random(traffic), "random-range-ratio": 1}


def _random(traffic: _Traffic) -> dict[str, Any]:
    return {"random-input-len": traffic.input, "random-output-len": traffic.output, "num-prompts": traffic.prompts}


def _words(flags: dict[str, Any]) -> list[str]:
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]
