"""Reading a server's arguments as its own parser would."""

from collections import deque
from typing import Any

import msgspec
from msgspec import Struct

from dryserve.errors import InputError, did_you_mean
from dryserve.scenario import effects
from dryserve.scenario.document import scalar, untyped
from dryserve.scenario.flags import MAX_JSON_DEPTH, MODEL_FLAGS, UNKNOWN, Flag, Table, read_json
from dryserve.scenario.modelled import Between
from dryserve.scenario.secrets import HIDDEN, is_secret
from dryserve.scenario.shell import UNSET, readable, require_set

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Given(Struct):
    flag: Flag
    spelling: str
    value: Any  # None where the flag is to be left at its default
    known: bool = True  # False where the value is text that holds an unset variable


def read_arguments(table: Table, arguments: list[str]) -> dict[str, Given]:
    """The flags by name. The last of a repeated flag wins, and a word on its own is the model."""
    given: dict[str, Given] = {}
    dotted: dict[str, Given] = {}
    words = deque(arguments)
    model = None
    previous = "the model"
    while words:
        word = words.popleft()
        if word == "--":
            continue
        if word in ("...", "\N{HORIZONTAL ELLIPSIS}"):
            raise InputError("the command has `...` where a manual left words out. Write them, or remove it.")
        if is_flag(word):
            previous = _read_flag(table, word, words, given, dotted)
        elif model is None and not _holds_model(table, given):
            model = word
        else:
            raise _stray(word, previous)
    if model is not None:
        if _holds_model(table, given):
            raise InputError("the command names the model twice, or has a word that belongs to no flag. Keep one.")
        set_flag(table, given, MODEL_FLAGS[table.engine], model)
    return given | dotted  # vLLM moves dotted keys to the end, where they replace a whole JSON value


def set_flag(table: Table, given: dict[str, Given], key: str, value: Any) -> None:
    """Sets one flag from a key of a `--config` file or of an override."""
    name, *keys = key.split(".")
    if not name.startswith("-"):
        name = "-" + name if "-" + name in table.flags else "--" + name
    if table.engine == "sglang" and not table.matches(name):  # `fp8_gemm_runner_backend` is spelt otherwise as a flag
        name = next((full for full, flag in table.flags.items() if flag.name == key), name)
    spelling, flag = table.find(name)
    if keys:
        _set_dotted(given, flag, spelling, keys, untyped(value))
    elif untyped(value) is None:
        given[flag.name] = Given(flag, spelling, None)
    else:
        items = value if flag.kind == "list" and isinstance(value, list | tuple) else [value]
        given[flag.name] = _given(table, flag, spelling, [_as_word(item) for item in items])


def is_flag(word: str) -> bool:
    """A negative number is a value. Editors turn `--` into a dash, which is then reported as a mistyped flag."""
    return len(word) > 1 and word[0] in "-\N{EN DASH}\N{EM DASH}" and not word[1].isdigit() and word[1] not in ". "


def flag_name(word: str) -> str:
    return word.partition("=")[0].partition(".")[0]


def _holds_model(table: Table, given: dict[str, Given]) -> bool:
    return table.flags[MODEL_FLAGS[table.engine]].name in given


def _stray(word: str, previous: str) -> InputError:
    require_set(word, "which flags are given")
    return InputError(
        f"the word after {previous} belongs to no flag. Remove it, or put a value that has blanks in quotes."
    )


def _read_flag(table: Table, word: str, words: deque[str], given: dict[str, Given], dotted: dict[str, Given]) -> str:
    if word[0] != "-":
        raise InputError("a flag starts with a typographic dash. Retype it as two hyphens (--).")
    if table.engine == "vllm" and word.startswith("-O"):
        word = _spell_out_level(word[2:].removeprefix("="))
    written, equals, attached = word.partition("=")
    name, *keys = require_set(written, "which flags are given").split(".")
    spelling, flag = table.find(name)
    values = [attached] if equals else _take_values(table, flag, words)
    if keys and values:
        _set_dotted(dotted, flag, spelling, keys, _dotted_value(table, keys, values[0]))
    else:
        given[flag.name] = _given(table, flag, spelling, values)
    return spelling if flag.kind == "switch" else f"the value of {spelling}"


def _spell_out_level(rest: str) -> str:
    """vLLM's `-O3`, `-O=3` and `-O 3`; older releases also took `-O.key=value` for the compilation config."""
    if rest.startswith("."):
        return "--compilation-config" + rest
    return "--optimization-level" + (rest and "=" + rest)


def _take_values(table: Table, flag: Flag, words: deque[str]) -> list[str]:
    if flag.kind == "switch":  # older releases took `--enable-chunked-prefill False`
        return [words.popleft()] if words and words[0].lower() in ("true", "false") else []
    values: list[str] = []
    while words and (flag.kind == "list" or not values):
        # A key may itself begin with a hyphen.
        is_key = is_secret(flag.name) and not values and len(table.matches(flag_name(words[0]))) != 1
        if is_flag(words[0]) and not is_key:
            break
        values.append(words.popleft())
    return values


def _given(table: Table, flag: Flag, spelling: str, values: list[str]) -> Given:
    if is_secret(flag.name) and flag.kind != "switch":
        return Given(flag, spelling, HIDDEN)
    if any(UNSET in value for value in values):
        if flag.name in effects.MODELLED[table.engine] or flag.name == "config":
            require_set("".join(values), "the model" if flag.name.startswith("model") else spelling)
        return Given(flag, spelling, readable(" ".join(values)), known=False)
    if flag.kind == "switch":
        state = BOOLEANS.get(values[0].lower()) if values else True
        if state is None:
            raise InputError(f"{spelling} is a switch: give it no value, or true or false.")
        return Given(flag, spelling, state != (spelling in flag.negations))
    if flag.kind == "list":
        return Given(flag, spelling, [_list_item(value) for value in values])
    if not values and flag.kind != "optional":
        raise InputError(f"{spelling} needs a value.")
    value = table.read(flag, spelling, values[0]) if values else True
    if flag.name in effects.MODELLED[table.engine] and value is not None:
        _check(flag, spelling, value, effects.MODELLED[table.engine][flag.name])
    return Given(flag, spelling, value)


def _check(flag: Flag, spelling: str, value: Any, accepted: object) -> None:
    """Only modelled flags are held to their choices: the others' choices differ from release to release."""
    takes_json = flag.kind in ("json", "list") or flag.name.startswith("json_") or flag.name.endswith("_extra_config")
    if isinstance(value, dict | list) and not takes_json:
        raise InputError(f"{spelling} takes a name, not JSON.")
    if flag.choices and str(value) not in flag.choices:
        nearest = did_you_mean(str(value), flag.choices)
        raise InputError(f"{spelling} takes one of {', '.join(flag.choices)}.{nearest}")
    if isinstance(accepted, Between) and value != "None":
        if flag.kind == "size_or_auto" and value == 0:
            raise InputError(f"{spelling} cannot be 0. Give a length, or auto.")
        if not accepted.low <= value <= accepted.high:
            raise InputError(f"{spelling} must be between {accepted.low:,} and {accepted.high:,}.")


def _list_item(text: str) -> Any:
    return scalar(text) if text.isdigit() else text


def _as_word(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        try:
            return msgspec.json.encode(untyped(value)).decode()
        except (TypeError, RecursionError):
            raise InputError("a flag's value must be text, a number, or what JSON can hold.") from None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _dotted_value(table: Table, keys: list[str], text: str) -> Any:
    text = readable(text)
    if keys[-1].endswith("+"):
        return text.split(",")
    for read in (read_json, table.size):
        try:
            return read(text)
        except (ValueError, OverflowError):
            pass
    return text


def _set_dotted(given: dict[str, Given], flag: Flag, spelling: str, keys: list[str], value: Any) -> None:
    """`--compilation-config.pass_config.fuse false` sets one key of a JSON value; `key+` adds to a list."""
    if (flag.kind != "json" and flag.default != UNKNOWN) or len(keys) > MAX_JSON_DEPTH:
        raise InputError(f"{spelling} has no such keys. Put a blank or = between a flag and its value.")
    if flag.name not in given or not isinstance(given[flag.name].value, dict):
        given[flag.name] = Given(flag, spelling, {})
    node = given[flag.name].value
    for key in keys[:-1]:
        if not isinstance(node.get(key), dict):
            node[key] = {}
        node = node[key]
    last = keys[-1].removesuffix("+")
    if last != keys[-1] and isinstance(node.get(last), list) and isinstance(value, list):
        node[last] += value
    else:
        node[last] = value
