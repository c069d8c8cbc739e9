"""The commands that start a candidate and check it on real GPUs."""

import json
import shlex
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Any

from dryserve.deployment.deploy import deploy
from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario
from dryserve.scenario.secrets import HIDDEN
from dryserve.workload.spec import Choices, Spread, WorkloadSpec

_MOST_PROMPTS = 10_000  # where the benchmark only imitates the traffic
_PREFIXES_A_REPLICA = 16  # with one prefix in all, a router that follows caches would use one replica
_USES_OF_A_PREFIX = 20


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

    def __init__(self, spec: WorkloadSpec, summary: dict[str, Any], peak_hour_rate: float | None) -> None:
        count = max(summary["completed"], 1)
        self.samples = round(((spec.n.min or 1) + (spec.n.max or 1)) / 2) if isinstance(spec.n, Spread) else spec.n or 1
        self.input = max(round(summary["total_input_tokens"] / count), 1)
        self.output = max(round(summary["total_output_tokens"] / count / self.samples), 1)
        self.prompts = spec.requests or min(count, _MOST_PROMPTS)
        self.concurrency = spec.concurrency
        self.at_peak = bool(peak_hour_rate) and not spec.concurrency
        # What is measured is rounded, so that candidates that differ little share a benchmark.
        measured = float(f"{peak_hour_rate or summary['request_throughput'] or 1:.3g}")
        self.rate = spec.requests_per_second if spec.requests else measured
        self.groups, self.prefix = 1, 0
        if spec.shared_prefix:
            self.groups, self.prefix = min(spec.shared_prefix.groups, self.prompts), spec.shared_prefix.tokens
        elif not spec.requests:
            self.prefix = min(round(float(f"{(summary['cache_hit_rate'] or 0) * self.input:.2g}")), self.input - 1)
            replicas = (summary["prefill"] or summary)["replicas"]
            self.groups = max(min(_PREFIXES_A_REPLICA * replicas, self.prompts // _USES_OF_A_PREFIX), 1)
        self.suffix = max(self.input - self.prefix, 1)
        spreads = any(isinstance(one, Spread) for one in (spec.input_tokens, spec.output_tokens, spec.n))
        self.exact = bool(spec.requests) and not spreads


def benchmark_command(
    scenario: Scenario, summary: dict[str, Any], peak_hour_rate: float | None
) -> tuple[str, str | None]:
    """For the address of the server or of its router; and where its traffic differs from the scenario's."""
    spec, command = scenario.workload, scenario.serve
    assert spec is not None
    traffic = _Traffic(spec, summary, peak_hour_rate)
    flags = {"model": command.model}
    if names := command.flags.get("served_model_name"):
        flags["served-model-name"] = names[0] if isinstance(names, list) else names
    if port := command.flags.get("port"):
        flags["port"] = port
    load = {"max-concurrency": traffic.concurrency} if traffic.concurrency else {"request-rate": f"{traffic.rate:.6g}"}
    adapters = _adapters(scenario, spec, summary)
    body = json.dumps({"n": traffic.samples}) if traffic.samples > 1 else None
    if command.engine == "vllm":
        words = ["vllm", "bench", "serve", *_words(flags | _vllm_dataset(traffic) | load), "--ignore-eos"]
        words += _words({"burstiness": spec.burstiness} if spec.burstiness and spec.requests else {})
        words += ["--extra-body", body] if body else []
        words += ["--lora-modules", *adapters] if adapters else []
    else:
        # The native backend would take `n` only in place of all its sampling parameters.
        words = ["python", "-m", "sglang.benchmark.serving", "--backend", "sglang-oai" if body else "sglang"]
        words += _words(flags | _sglang_dataset(traffic) | load)
        words += ["--extra-request-body", body] if body else []
        words += ["--lora-name", *adapters] if adapters else []
    limits = {"ttft": "ttft_ms", "tpot": "tpot_ms", "e2el": "e2e_ms"}
    if goodput := [f"{name}:{ms:g}" for name, key in limits.items() if (ms := getattr(scenario.slo, key, None))]:
        words += ["--goodput", *goodput]
    notes = [_difference(spec, traffic, command), *_left_out(spec, summary, adapters)]
    return shlex.join(words), " ".join(filter(None, notes)) or None


def _adapters(scenario: Scenario, spec: WorkloadSpec, summary: dict[str, Any]) -> list[str]:
    """The workload's names for them, or else the launch command's."""
    if not summary.get("adapter_loads"):
        return []
    given = (spec.adapters.names or spec.adapters.count) if isinstance(spec.adapters, Choices) else spec.adapters
    if isinstance(given, list):
        return given
    lora = deploy(scenario).settings.features.lora
    return list(lora.names[:given]) if lora else []


def _left_out(spec: WorkloadSpec, summary: dict[str, Any], adapters: list[str]) -> Iterator[str]:
    if summary.get("adapter_loads") and not adapters:
        yield "It uses no adapters, as neither the workload nor the launch command names them."
    elif adapters and not isinstance(spec.adapters, list):
        yield "Every request draws one of those adapters, each as likely as the others."
    if summary.get("images"):
        yield "It sends text in place of the images' tokens, so the vision encoder does not run."
    if summary.get("grammars_compiled"):
        yield "It asks for no structured output."
    if "n" in spec.roles() or any(one.n for one in (spec.classes or {}).values()):
        yield "It asks for one answer, as long as a request's `n` answers together."


def _difference(spec: WorkloadSpec, traffic: _Traffic, command: Command) -> str | None:
    if not spec.requests and traffic.at_peak:
        return "It sends your traffic's mean lengths and share of cached tokens, steadily at its busiest hour's rate."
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
