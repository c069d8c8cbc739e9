"""The keys of a network: in a scenario, or in fabric.yaml for `dryserve net`."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import inspect as types

from dryserve.errors import InputError
from dryserve.network.keys.fabric import SERVING_KEYS, Fabric, ServingFabric, beyond_analytic, cheapest_model, conflict
from dryserve.scenario.conform import KeyProblem, conform, converted
from dryserve.scenario.document import KeyPath, fold
from dryserve.scenario.draft import Draft

_Kind = TypeVar("_Kind", bound=Fabric)


def read_fabric(source: str | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Fabric:
    """The keys may stand under `network`, as in a scenario."""
    draft = Draft(source)
    under: KeyPath = ("network",) if [fold(key) for key in draft.data] == ["network"] else ()
    for key, value in (overrides or {}).items():
        draft.override(".".join((*under, key.removeprefix("network."))), value)
    if draft.flags or draft.prefill_flags:
        raise InputError("override: a fabric has no launch command. Set one of its keys, such as link_gbps=100.")
    keys = next(iter(draft.data.values())) if under else draft.data
    try:
        return _open_loop(conform(keys, types.type_info(Fabric)), draft.folder_of((*under, "topology_file")))
    except KeyProblem as problem:
        raise InputError(f"{draft.place((*under, *problem.path))}: {problem}") from None


def serving_fabric(keys: dict[str, Any]) -> ServingFabric:
    """From a scenario's keys, whose paths are absolute."""
    try:
        converted(keys, Fabric)  # which has the limits of link_gbps
        return _build({"model": cheapest_model(keys)} | keys, "", ServingFabric)
    except KeyProblem as problem:
        raise KeyProblem(("network", *problem.path), f"network: {problem}") from None


def _open_loop(keys: Any, folder: str) -> Fabric:
    converted(keys, Fabric)  # whatever is not a mapping of such keys is named first
    for key in SERVING_KEYS:
        if key in keys:
            raise KeyProblem((key,), f"{key} is for serving, and has no effect in dryserve net. Remove it.")
    if keys.get("scale_up") is not None:
        if other := next((key for key in keys if key not in ("model", "scale_up")), None):
            raise KeyProblem((other,), f"{other} has no effect where the hosts are the GPUs of scale_up. Remove it.")
        if not keys["scale_up"].get("preset"):
            raise KeyProblem(("scale_up",), "scale_up needs a preset here, such as dgx-h100.")
    return _build(keys, folder, Fabric)


def _build(keys: Any, folder: str, kind: type[_Kind]) -> _Kind:
    fabric: _Kind = converted(keys, kind)
    if fabric.model == "analytic" and (beyond := beyond_analytic(keys)):
        raise KeyProblem((beyond[0],), f"{beyond[0]} has no effect with model: analytic. Remove it, or change that.")
    if fabric.topology_file is not None:
        from dryserve.network.schedules.fat_tree import read_fat_tree

        shape = read_fat_tree(os.path.join(folder, os.path.expanduser(fabric.topology_file)))
        for key in (*shape, "oversubscription"):
            if key in keys and keys[key] != shape.get(key):
                raise KeyProblem((key,), f"{key} is set by topology_file. Remove one of the two.")
        fabric = converted(keys | shape, kind)
    if found := conflict(fabric):
        raise KeyProblem(found[:1], found[1])
    return fabric
