"""The scenario as a JSON Schema, for editors: the typed scenario, widened to what `load` accepts."""

from typing import Any

import msgspec

from dryserve.catalog.hardware import Gpu, gpus
from dryserve.network.keys.fabric import Fabric
from dryserve.scenario.conform import SHORT_FORMS
from dryserve.scenario.schema import Scenario
from dryserve.workload.spec import PRESETS

Schema = dict[str, Any]

_MEANINGS = {
    "gpu": "A GPU's name, or a mapping of data-sheet figures.",
    "node": "The machine that holds the GPUs; by default the GPU's usual one.",
    "serve": "The launch command of vLLM or SGLang, as text or a list of words.",
    "engine_version": "The release that you run. It selects that release's defaults and speed.",
    "scheduler": "`real` runs the engine's own scheduler.",
    "kv_tokens": "The KV pool's size, from a real server's log.",
    "replicas": "Copies of the server.",
    "router": "A router's name, or a mapping with its name and settings.",
    "prefill": "A separate prefill pool. The top level then describes the decode pool.",
    "tiers": "The hardware under the cache tiers that the launch command turns on.",
    "network": "The links between nodes, and the devices in them.",
    "experts": "How unevenly tokens go to experts.",
    "speculation": "How many drafts are accepted.",
    "lora": "What adapters cost.",
    "encoder": "What an image costs.",
    "structured_output": "What grammars cost.",
    "events": "Replicas that join, drain and fail.",
    "retry_s": "How long a client waits to send again a request that a failed replica lost.",
    "workload": "A trace, synthetic requests, agents, or a preset's name.",
    "step_time": "A linear time for a step, in place of the cost model.",
    "profile": "A file from `dryserve calibrate` or `dryserve profile`.",
    "predictor": "Where a step's GPU time comes from.",
    "slo": "The latencies to meet, and the share of requests that must meet them.",
    "search": "For `sweep` and `plan`: a list of values for each key, as in `serve.max-num-seqs: [64, 256]`.",
    "prices": "Dollars a GPU-hour, by the GPU's name.",
    "owned_gpus": "For `plan`: the GPUs that you have.",
    "seed": "The same scenario and seed give the same result.",
}
_TEXT: Schema = {"type": "string"}
_WORDS: Schema = {"type": "array", "items": {"type": ["string", "number"]}}


def scenario_schema() -> Schema:
    _, parts = msgspec.json.schema_components([Scenario, Gpu, Fabric])
    parts["ServingFabric"] = parts.pop("Fabric")  # the same keys, and the limits of link_gbps
    del parts["ServingFabric"]["properties"]["link_gbps"]["default"]
    keys, figures = parts["Scenario"]["properties"], parts["Gpu"]["properties"]
    keys["gpu"] = parts["Prefill"]["properties"]["gpu"] = _ref("Gpu")
    keys["node"] = _ref("Node")
    keys |= {"engine_version": {"type": ["string", "number"]}, "search": {"type": ["object", "null"]}}
    figures |= {"base": _TEXT, "memory_gb": {"type": "number", "exclusiveMinimum": 0}}
    del parts["Gpu"]["required"], parts["Command"]
    for own_defaults in (figures, parts["Node"]["properties"]):  # each GPU has its own
        for key in own_defaults.values():
            key.pop("default", None)
    for name, key in keys.items():
        keys[name] = {"description": _MEANINGS[name]} | key

    other_forms = {kind.__name__: {"enum": list(PRESETS)} for kind in SHORT_FORMS}
    other_forms["Gpu"] = _TEXT | {"examples": [gpu.name for gpu in gpus()]}
    root = _mapping(parts.pop("Scenario"), "#")
    definitions: Schema = {"Command": {"anyOf": [_TEXT, _WORDS]}}
    for name, part in parts.items():
        if name in other_forms:
            definitions[name] = {"anyOf": [other_forms[name], _mapping(part, f"#/$defs/{name}/anyOf/1")]}
        else:
            definitions[name] = _mapping(part, f"#/$defs/{name}")
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A dryserve scenario"}
    schema: Schema = _widened(head | root | {"$defs": definitions})
    return schema


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _mapping(struct: Schema, place: str) -> Schema:
    """A Struct's keys in either spelling, without its docstring, which is for programmers.

    No key is required at the top, where `--gpu` and a command after `--` may give them.
    """
    keys = struct["properties"]
    spellings = {f"^{key.replace('_', '[-_]')}$": {"$ref": f"{place}/properties/{key}"} for key in keys if "_" in key}
    required = [key for key in struct.get("required", []) if "_" not in key and place != "#"]
    mapping = {"type": "object", "properties": keys, "patternProperties": spellings, "required": required}
    return {key: value for key, value in mapping.items() if value} | {"additionalProperties": False}


def _widened(value: Any) -> Any:
    """With underscores for the hyphens of a name, and without what only OpenAPI reads."""
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: _widened(item) for key, item in value.items() if key != "discriminator"}
    if spellings := [name.replace("-", "_") for name in schema.get("enum", []) if "-" in name]:
        schema["anyOf"] = [{"enum": schema.pop("enum")}, _TEXT | {"pattern": f"^({'|'.join(spellings)})$"}]
    return schema
