"""A scenario's `search` as it is written: the keys, and each one's values."""

from collections.abc import Mapping
from typing import Any

from dryserve.errors import InputError
from dryserve.scenario.document import MAX_DEPTH, fold, untyped
from dryserve.scenario.load import Source
from dryserve.scenario.secrets import HIDDEN, is_secret, scrub, shown_name

MAX_POINTS = 20_000
Axes = dict[str, list[Any]]

_NOT_SEARCHED = ("search", "prices", "owned_gpus")


def read_axes(source: Source) -> Axes:
    """The scenario's `search`, with dotted keys and a list for each."""
    if untyped(source.search) is None:
        return {}
    if not isinstance(source.search, Mapping):
        raise InputError(f"{source.place('search')}: search takes a list for each key, as in `replicas: [1, 2, 4]`.")
    axes: Axes = {}
    for key, values in _flattened(source.search, ""):
        place = f"{source.place('search', fold(key))}: search.{shown_name(key)}"
        if fold(key).partition(".")[0] in _NOT_SEARCHED:
            raise InputError(f"{place} cannot be searched. Set it at the top level.")
        if fold(key) in map(fold, axes):
            raise InputError(f"{place} is given twice. Keep one of the two.")
        axes["replicas" if fold(key) == "replicas" else key] = _values(values, place)
    return axes


def _flattened(mapping: Mapping[Any, Any], prefix: str) -> list[tuple[str, Any]]:
    pairs = []
    for key, value in mapping.items():
        if isinstance(value, Mapping) and not _is_range(value) and value and prefix.count(".") < MAX_DEPTH:
            pairs += _flattened(value, f"{prefix}{key}.")
        else:
            pairs.append((f"{prefix}{key}", value))
    return pairs


def _is_range(value: Any) -> bool:
    if not isinstance(value, Mapping) or sorted(fold(str(key)) for key in value) != ["max", "min"]:
        return False
    return all(type(untyped(end)) is int for end in value.values())


def _values(written: Any, place: str) -> list[Any]:
    if _is_range(written):
        ends = {fold(key): untyped(end) for key, end in written.items()}
        written = range(ends["min"], ends["max"] + 1)
    if not isinstance(written, list | tuple | range) or not written:
        raise InputError(f"{place} must be a list of values, such as [1, 2, 4], or whole numbers {{min: 1, max: 8}}.")
    if written[MAX_POINTS:]:
        raise InputError(f"{place} has more than {MAX_POINTS:,} values, the limit. List fewer.")
    return list({repr(value): value for value in written}.values())


def shown_axes(source: Source, axes: Axes) -> Axes:
    """Fit to print."""
    return {key: [_shown(source, key, value, at) for at, value in enumerate(values)] for key, values in axes.items()}


def _shown(source: Source, key: str, value: Any, at: int) -> Any:
    if fold(key) in ("serve", "prefill.serve", "prefill") and untyped(value) is not None:
        return _shown_command(source, value, at)
    if fold(key) == "engine_version" and isinstance(value, str):
        return str(value)
    return HIDDEN if is_secret(key) and value is not None else scrub(untyped(value))


def _shown_command(source: Source, value: Any, at: int) -> Any:
    """It is written afresh, as it may hold a key."""
    if isinstance(value, dict):
        return {
            name: _shown_command(source, item, at) if fold(name) == "serve" else scrub(untyped(item))
            for name, item in value.items()
        }
    try:
        return source.command(value).text
    except InputError:
        return f"(command {at + 1})"
