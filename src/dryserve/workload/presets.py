"""Ready-made keys for `workload.agents`."""

import os
from typing import Any

import msgspec


def with_preset(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys, and their preset's for those left out."""
    if not isinstance(keys.get("preset"), str):
        return keys
    with open(os.path.join(os.path.dirname(__file__), "presets.json"), "rb") as file:
        preset: dict[str, Any] = msgspec.json.decode(file.read())[keys["preset"]]
    if "duration_s" in keys:
        del preset["programs"]
    return preset | keys
