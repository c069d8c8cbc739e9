"""Bringing keys and values, as people write them, to the spelling and types of a Struct."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import inspect as types

from dryserve.errors import did_you_mean
from dryserve.scenario.arguments import BOOLEANS
from dryserve.scenario.document import MAX_DEPTH, KeyPath, Plain, fold, scalar
from dryserve.scenario.secrets import shown_name
from dryserve.workload.presets import with_preset
from dryserve.workload.spec import PRESETS, Agents, ClassSpec, WorkloadSpec

# Mappings whose keys are the user's own names.
_OWN_NAMES = {("where",), ("columns",), ("classes",)}
# Mappings that may be written as the text of one key.
SHORT_FORMS: dict[type, str] = {WorkloadSpec: "agents", ClassSpec: "agents", Agents: "preset"}
_OTHER_FORMS: dict[KeyPath, list[str]] = {("predictor",): ["{steps: FILE}"]}
_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "object": "a mapping of keys",
    "array": "a list",
}
_ANY = types.AnyType()


class KeyProblem(Exception):
    def __init__(self, path: KeyPath, message: str) -> None:
        super().__init__(message)
        self.path = path


def conform(value: Any, expected: types.Type, path: KeyPath = ()) -> Any:
    """A copy of `value` for `msgspec.convert`, which reports whatever is still of the wrong type."""
    if len(path) > MAX_DEPTH:
        raise KeyProblem(path[:1], f"{path[0]} is nested more than {MAX_DEPTH} levels deep.")
    options = _options(expected)
    if isinstance(value, str) and scalar(value) is not None:
        for option in options:
            if isinstance(option, types.StructType) and option.cls in SHORT_FORMS:
                value = {SHORT_FORMS[option.cls]: _name(str(value), list(PRESETS), path, ["a mapping of keys"])}
    if isinstance(value, Mapping):
        named = {str(one.tag): one for one in options if isinstance(one, types.StructType) and one.tag}
        if named:
            return _named_struct(value, named, path)
        for option in options:
            if isinstance(option, types.StructType):
                return _struct(value, option, path)
        inner = next((option.value_type for option in options if isinstance(option, types.DictType)), _ANY)
        if _in_workload(path)[:1] in _OWN_NAMES:
            return {str(key): conform(item, inner, (*path, fold(str(key)))) for key, item in value.items()}
        return {key: conform(item, inner, (*path, key)) for key, item in _folded(value, path).items()}
    if isinstance(value, list | tuple):
        inner = next((option.item_type for option in options if isinstance(option, types.CollectionType)), _ANY)
        return [conform(item, inner, (*path, "")) for item in value]
    return _scalar(value, options, path)


def _in_workload(path: KeyPath) -> KeyPath:
    """The rest of a path that leads into the workload or one of its classes."""
    if path[:2] == ("workload", "classes") and len(path) > 2:
        return path[3:]
    return path[1:] if path[:1] == ("workload",) else ()


def _options(expected: types.Type) -> list[types.Type]:
    if isinstance(expected, types.Metadata):
        return _options(expected.type)
    if isinstance(expected, types.UnionType):
        return [option for member in expected.types for option in _options(member)]
    return [expected]


def _folded(mapping: Mapping[Any, Any], path: KeyPath) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for written, value in mapping.items():
        key = fold(str(written))
        if key in folded:
            raise KeyProblem((*path, key), f"{shown_name(key)} is given twice, in two spellings. Keep one of the two.")
        folded[key] = value
    return folded


def _struct(mapping: Mapping[Any, Any], struct: types.StructType, path: KeyPath) -> dict[str, Any]:
    fields = {field.encode_name: field.type for field in struct.fields}
    result = {}
    for key, value in _folded(mapping, path).items():
        if key not in fields:
            raise KeyProblem((*path, key), _unknown(key, fields, path))
        value = conform(value, fields[key], (*path, key))
        if value is not None:  # a key with nothing after it keeps its default
            result[key] = value
    return with_preset(result) if struct.cls is Agents else result


def _named_struct(mapping: Mapping[Any, Any], structs: dict[str, types.StructType], path: KeyPath) -> dict[str, Any]:
    """A mapping whose `name` says which settings it takes."""
    keys = _folded(mapping, path)
    name = _name(str(keys.pop("name", "")), list(structs), (*path, "name"))
    if keys and not structs[name].fields:
        key = next(iter(keys))
        raise KeyProblem((*path, key), f"unknown key {'.'.join((*path, shown_name(key)))}: {name} has no settings.")
    return {"name": name} | _struct(keys, structs[name], path)


def _unknown(key: str, fields: dict[str, types.Type], path: KeyPath) -> str:
    name = ".".join((*path, shown_name(key)))
    for parent, expected in fields.items():
        for option in _options(expected):
            if isinstance(option, types.StructType) and any(field.encode_name == key for field in option.fields):
                return f"unknown key {name}. It belongs under {'.'.join((*path, parent))}."
    return f"unknown key {name}." + (did_you_mean(key[:100], fields) or f" The keys are {', '.join(fields)}.")


def _scalar(value: Any, options: list[types.Type], path: KeyPath) -> Any:
    kinds = {type(option) for option in options}
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy number
        value = value.item()
    if isinstance(value, Plain) and scalar(value) is None:
        return None
    if isinstance(value, str):
        value = _text(value, options, kinds, path)
    if isinstance(value, float):
        if math.isnan(value):
            raise KeyProblem(path, f"{'.'.join(path)} is not a number (NaN). Give a number.")
        if value.is_integer() and types.IntType in kinds and types.FloatType not in kinds:
            return int(value)
    return value


def _text(text: str, options: list[types.Type], kinds: set[type], path: KeyPath) -> Any:
    if types.AnyType in kinds:
        return scalar(text) if isinstance(text, Plain) else text
    if types.StrType in kinds and not isinstance(text, Plain):
        return text
    meant = scalar(text)
    if type(meant) in (int, float) and kinds & {types.IntType, types.FloatType}:
        return meant
    if types.BoolType in kinds and (isinstance(meant, bool) or types.StrType not in kinds):
        return BOOLEANS.get(text.lower(), str(text))
    if types.StrType in kinds:
        return str(text)
    names = [str(name) for option in options if isinstance(option, types.LiteralType) for name in option.values]
    if types.FloatType in kinds and text.lower().lstrip(".") in ("inf", "nan") and text not in names:
        return float(text.lstrip("."))
    if kinds - {types.NoneType} == {types.IntType} and re.fullmatch(r"\d{1,3}(,\d{3}){1,6}", text):
        return int(text.replace(",", ""))  # as vLLM logs the size of its pool
    if types.FloatType in kinds and names and text not in names:
        raise KeyProblem(path, f"{'.'.join(path)} must be a number or {' or '.join(names)}.")
    return _name(text, names, path) if names else str(text)


def _name(text: str, names: list[str], path: KeyPath, others: Sequence[str] = ()) -> str:
    for name in names:
        if fold(name) == fold(text):
            return name
    key, choices = ".".join(path), " or ".join([*names, *others, *_OTHER_FORMS.get(path, [])])
    raise KeyProblem(path, f"{key} must be {choices}.{did_you_mean(text[:100], names) if len(names) > 1 else ''}")


def converted(value: Any, kind: Any, path: KeyPath = ()) -> Any:
    """What `conform` gave, as `kind`. `path` leads to it."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        raise reworded(f"{problem} - at `$.{'.'.join(path)}{where}" if path else str(error)) from None


def reworded(message: str) -> KeyProblem:
    """msgspec's "Expected `int` >= 1 - at `$.replicas`" as "replicas must be a whole number >= 1"."""
    problem, _, where = message.partition(" - at `$.")
    key = where.rstrip("`").replace("[...]", "")
    path = tuple(key.partition("[")[0].split(".")) if key else ()

    def words(found: re.Match[str]) -> str:
        return " or ".join(_TYPE_WORDS.get(name, name) for name in found[1].split(" | ") if name != "null")

    if problem.startswith("Expected `"):
        problem = re.sub(r"`([\w |]+)`", words, problem).replace("Expected", f"{key} must be").replace(", got", ", not")
    else:
        problem = problem.replace("Object missing required field", "lacks the key")
        problem = problem if key in problem else f"{key}: {problem}"
    return KeyProblem(path, problem if problem.endswith((".", "?")) else problem + ".")
