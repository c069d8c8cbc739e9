"""Reading fabric.yaml, which holds the keys of a network."""

import os
from typing import Any

import msgspec
from msgspec import inspect as types

from dryserve.errors import InputError
from dryserve.network.fabric import Fabric, conflict
from dryserve.network.formats.fat_tree import read_fat_tree
from dryserve.scenario.conform import KeyProblem, conform
from dryserve.scenario.document import KeyPath, fold, read_mapping
from dryserve.scenario.load import reworded


def read_fabric(path: str) -> Fabric:
    data, lines = read_mapping(path)
    under: KeyPath = ()
    if [fold(key) for key in data] == ["network"]:
        under, data = ("network",), next(iter(data.values()))
    try:
        return _build(conform(data, types.type_info(Fabric)), os.path.dirname(path))
    except KeyProblem as problem:
        line = lines.get((*under, *problem.path[:1]))
        raise InputError(f"{path}{f':{line}' if line else ''}: {problem}") from None


def _build(keys: Any, folder: str) -> Fabric:
    fabric = _convert(keys)
    if fabric.topology_file is not None:
        shape = read_fat_tree(os.path.join(folder, os.path.expanduser(fabric.topology_file)))
        for key in (*shape, "oversubscription"):
            if key in keys and keys[key] != shape.get(key):
                raise KeyProblem((key,), f"{key} is set by topology_file. Remove one of the two.")
        fabric = _convert(keys | shape)
    if found := conflict(fabric):
        raise KeyProblem(found[:1], found[1])
    return fabric


def _convert(keys: Any) -> Fabric:
    try:
        return msgspec.convert(keys, Fabric)
    except msgspec.ValidationError as error:
        raise reworded(str(error)) from None
