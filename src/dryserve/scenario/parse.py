"""From a launch command as people have it to a `Command`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from dryserve.errors import InputError
from dryserve.scenario import effects, releases
from dryserve.scenario.arguments import Given, flag_name, is_flag, read_arguments, set_flag
from dryserve.scenario.command import Command, EngineName
from dryserve.scenario.document import fold, read_mapping
from dryserve.scenario.feature_flags import FEATURE_FLAGS
from dryserve.scenario.flags import MODEL_FLAGS, Table, table
from dryserve.scenario.launch import NOT_A_COMMAND, Launch
from dryserve.scenario.modelled import Keys
from dryserve.scenario.secrets import HIDDEN, is_secret, scrub, scrub_text, shown_name
from dryserve.scenario.shell import quoted, readable

_PROGRAMS = {"vllm": "vllm serve", "sglang": "python -m sglang.launch_server --model-path"}
_MOST_FLAGS = 1000  # that are looked at to guess the engine; neither has as many
_MAY_BE_PATHS = ("tokenizer", "tokenizer_path", "chat_template", "spec_model", "speculative_draft_model_path")


class OverrideError(InputError):
    """The fault lies in an override, not in the command."""


def parse_command(
    command: str | Sequence[str], folder: str = "", version: str | None = None, overrides: Mapping[str, Any] = {}
) -> Command:
    """Paths in `command` are relative to `folder`. `overrides` set flags by name, over the command's own."""
    launch = Launch(command, os.path.abspath(folder))
    flags = table(launch.engine or _guess_engine(launch.arguments))
    engine = flags.engine
    version = version or (launch.container and launch.container.release(engine)) or flags.release
    if releases.is_newer(engine, version):
        flags = Table(engine, newer=True)
    given = read_arguments(flags, launch.arguments)
    overridden = _apply_overrides(flags, given, overrides)

    def locate(name: str, path: str) -> str:
        return os.path.abspath(os.path.expanduser(path)) if name in overridden else launch.host_path(path)

    if (config := given.pop("config", None)) and config.value is not None:
        given = _read_config(flags, locate("config", str(config.value))) | given
    given = {name: entry for name, entry in given.items() if entry.value is not None}
    name = flags.flags[MODEL_FLAGS[engine]].name
    if name not in given:
        raise InputError(f"the command names no model. Write `{_PROGRAMS[engine]} MODEL`, then the flags.")
    written = given.pop(name).value
    model = _model(written, locate(name, written))
    for entry in given.values():
        entry.value = scrub(entry.value)
    variables = _variables(flags, launch.variables)
    return Command(
        engine=engine,
        model=model,
        version=version,
        flags=releases.with_defaults(engine, version, _with_paths(_values(given), locate)),
        variables=variables,
        unmodelled=_unmodelled(engine, given, variables) + (launch.container.unread if launch.container else []),
        text=_text(engine, model if launch.container else scrub_text(written), given, variables),
        has_key="api_key" in given or (engine == "vllm" and "VLLM_API_KEY" in launch.variables),
    )


def _values(given: dict[str, Given]) -> dict[str, Any]:
    values = {name: entry.value for name, entry in given.items() if entry.known and entry.value != HIDDEN}
    sizes = values.get("cudagraph_capture_sizes")
    if sizes and len(sizes) == 1 and given["cudagraph_capture_sizes"].spelling == "--cuda-graph-sizes":
        values.setdefault("max_cudagraph_capture_size", values.pop("cudagraph_capture_sizes")[0])  # one was the largest
    return values


def _with_paths(values: dict[str, Any], locate: Callable[[str, str], str]) -> dict[str, Any]:
    """A value that names something on this machine becomes its absolute path."""
    for flag in _MAY_BE_PATHS:
        if isinstance(values.get(flag), str) and os.path.exists(path := locate(flag, values[flag])):
            values[flag] = path
    if isinstance(keys := values.get("speculative_config"), dict) and isinstance(keys.get("model"), str):
        path = locate("speculative_config", keys["model"])
        values["speculative_config"] = keys | {"model": path} if keys["model"] and os.path.isdir(path) else keys
    return values


def _guess_engine(arguments: list[str]) -> EngineName:
    """The engine that has more of the flags."""
    names = [flag_name(word) for word in arguments if is_flag(word)][:_MOST_FLAGS]
    vllm, sglang = (sum(len(table(engine).matches(name)) == 1 for name in names) for engine in ("vllm", "sglang"))
    if vllm != sglang:
        return "vllm" if vllm > sglang else "sglang"
    if not vllm:
        raise InputError(NOT_A_COMMAND)
    raise InputError(
        "these flags could be vLLM's or SGLang's. Put `vllm serve` or `python -m sglang.launch_server` before them."
    )


def _apply_overrides(flags: Table, given: dict[str, Given], overrides: Mapping[str, Any]) -> set[str]:
    """Returns the names of the flags that were replaced."""
    before = dict(given)
    for key, value in overrides.items():
        try:
            set_flag(flags, given, key, value)
        except InputError as error:
            raise OverrideError(f"override serve.{shown_name(key)}: {error}") from None
    return {name for name, entry in given.items() if entry is not before.get(name)}


def _read_config(flags: Table, path: str) -> dict[str, Given]:
    data, lines = read_mapping(path)
    given: dict[str, Given] = {}
    for key, value in data.items():
        try:
            set_flag(flags, given, key, value)
        except InputError as error:
            raise InputError(f"{path}:{lines.get((fold(key),), 1)}: {error}") from None
    if "config" in given:
        raise InputError(f"{path}: names another config file, which the engine would not read. Merge the two.")
    return given


def _model(written: str, path: str) -> str:
    if not written.strip():
        raise InputError("the model's name is empty. Is it a variable that was set to nothing?")
    if "://" in written:
        return scrub_text(written)
    looks_like_path = written.startswith(("/", ".", "~")) or written.endswith("/") or written.count("/") > 1
    if os.path.isdir(path):
        return path
    return scrub_text(path if looks_like_path else written)


def _variables(flags: Table, assigned: dict[str, str]) -> dict[str, str]:
    prefixes = effects.VARIABLE_PREFIXES[flags.engine]
    return {
        name: scrub_text(readable(value))
        for name, value in assigned.items()
        if (name in flags.variables or name.startswith(prefixes)) and not is_secret(name)
    }


def _unmodelled(engine: EngineName, given: dict[str, Given], variables: dict[str, str]) -> list[str]:
    flags = [
        _long_spelling(entry) + part
        for name, entry in given.items()
        if effects.is_unmodelled(engine, name, entry.value, entry.flag.default)
        for part in _parts(FEATURE_FLAGS[engine].get(name), entry.value)
    ]
    return flags + [name for name, value in variables.items() if effects.is_unmodelled_variable(engine, name, value)]


def _parts(modelled: object, value: Any) -> list[str]:
    """The keys to name, where the rest of a JSON value is modelled."""
    if isinstance(modelled, Keys) and isinstance(value, dict):
        return ["." + shown_name(key) for key in modelled.others(value)]
    return [""]


def _long_spelling(entry: Given) -> str:
    """The spelling that was used, unless it is a short one or says the opposite of the value."""
    flag = entry.flag
    fitting = flag.negations if entry.value is False and flag.negations else flag.spellings
    if entry.spelling.startswith("--") and (entry.spelling in fitting or not flag.negations):
        return entry.spelling
    return next(spelling for spelling in fitting if spelling.startswith("--"))


def _text(engine: EngineName, model: str, given: dict[str, Given], variables: dict[str, str]) -> str:
    """Written afresh from what was understood, so that nothing else in the original can leak."""
    words = [f"{name}={quoted(value)}" for name, value in variables.items()] + [_PROGRAMS[engine], quoted(model)]
    for entry in given.values():
        value = entry.value
        if value is False and not entry.flag.negations:
            continue
        words.append(_long_spelling(entry))
        if not isinstance(value, bool):
            items = value if entry.flag.kind == "list" and isinstance(value, list) else [value]
            words += [quoted(item if isinstance(item, str) else msgspec.json.encode(item).decode()) for item in items]
    return "".join(sign if sign.isprintable() else "?" for sign in " ".join(words))
