"""Reading the JSON tables that ship with the package, and checking users' mappings against their types."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from dryserve.errors import InputError, did_you_mean

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


def read_table(module_file: str, name: str, kind: type[T]) -> T:
    """The table that lies beside a module."""
    with open(os.path.join(os.path.dirname(module_file), name), "rb") as file:
        return msgspec.json.decode(file.read(), type=kind)


def canonical(name: str) -> str:
    """Names ignore case, and hyphens, underscores and spaces are the same."""
    return "-".join(name.lower().replace("_", " ").split())


def field_names(given: Mapping[str, Any]) -> dict[str, Any]:
    return {canonical(str(key)).replace("-", "_"): value for key, value in given.items()}


def from_mapping(given: Mapping[str, Any], kind: type[S], where: str) -> S:
    known = kind.__struct_fields__
    for key in given:
        if key not in known:
            raise InputError(f"{where}: unknown key {key}.{did_you_mean(key, known)} The keys are {', '.join(known)}.")
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {explain(error)}.") from None


def explain(error: Exception) -> str:
    return str(error).replace("`$.", "`").replace(" - at ", " for ").replace("Object missing", "missing")
