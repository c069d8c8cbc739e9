"""The flags that each engine has, and how it reads their values."""

import math
import re
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from dryserve.catalog.tables import read_table
from dryserve.errors import InputError, did_you_mean
from dryserve.scenario.command import EngineName
from dryserve.scenario.secrets import shown_name

TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
MODEL_FLAGS = {"vllm": "--model", "sglang": "--model-path"}
MAX_JSON_DEPTH = 32
UNKNOWN = "(unknown)"  # the default of a flag that only a newer release has

_ALIKE = 0.72  # flags share their hyphens, and among so many some are always half alike
_NULLABLE = ("prefix_cache_retention_interval",)  # None is not its default, and so is kept as a word
_SUFFIXES = {
    "vllm": {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40},
    "sglang": {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40},
}


class Flag(Struct, frozen=True, array_like=True):
    """A row of a table that `scripts/flag_tables.py` writes."""

    name: str
    kind: str  # switch, int, size, size_or_auto, float, text, json, list, append or optional
    spellings: tuple[str, ...]
    negations: tuple[str, ...] = ()
    default: Any = None
    choices: tuple[str, ...] = ()


class _Generated(Struct):
    release: str
    flags: list[Flag]
    variables: set[str]


class Table:
    def __init__(self, engine: EngineName, newer: bool = False) -> None:
        """A `newer` release may have flags that the table lacks."""
        self._newer = newer
        generated = read_table(__file__, f"tables/{engine}.json", _Generated)
        self.engine = engine
        self.release = generated.release
        self.variables = generated.variables
        self.flags = {spelling: flag for flag in generated.flags for spelling in flag.spellings + flag.negations}
        if engine == "sglang":  # `sglang serve` takes this one out before its parser runs
            self.flags["--model-type"] = Flag("model_type", "text", ("--model-type",))
        former = read_table(__file__, "tables/former.json", dict[str, Any])[engine]
        self.former = {old: self.flags[new] for old, new in former["renamed"].items()}
        self.former |= {old: Flag(old[2:].replace("-", "_"), kind, (old,)) for old, kind in former["removed"].items()}

    def matches(self, written: str) -> list[tuple[str, Flag]]:
        """The flags that `written` may mean, each with its full spelling. As in argparse, a prefix will do."""
        spelling = written.replace("_", "-").lower() if written.startswith("--") else written
        if flag := self.flags.get(spelling) or self.former.get(spelling):
            return [(spelling, flag)]
        if len(spelling) < 3:
            return []
        found = {
            (flag.name, full in flag.negations): (full, flag)
            for full, flag in self.flags.items()
            if full.startswith(spelling)
        }
        return list(found.values())

    def find(self, written: str) -> tuple[str, Flag]:
        found = self.matches(written)
        if len(found) == 1:
            return found[0]
        name = shown_name(written)
        if self._newer and re.fullmatch(r"--\w[\w-]{0,80}", written) and name == written:
            spelling = written.replace("_", "-").lower()
            return spelling, Flag(spelling[2:].replace("-", "_"), "list", (spelling,), default=UNKNOWN)
        if found:
            options = ", ".join(spelling for spelling, _ in found[:6]) + (", ..." if len(found) > 6 else "")
            raise InputError(f"{name} could be any of {options}. Write the flag in full.")
        message = f"{TITLES[self.engine]} has no flag {name}."
        other = table("sglang" if self.engine == "vllm" else "vllm")
        if len(other.matches(written)) == 1:
            message += f" {TITLES[other.engine]} does."
        nearest = did_you_mean("--" + name.lstrip("-").replace("_", "-").lower(), self.flags, _ALIKE)
        newer = f" Remove it, or set engine_version if your release is newer than {self.release}."
        raise InputError(message + (nearest or newer))

    def read(self, flag: Flag, spelling: str, text: str) -> Any:
        """One word as the flag's value. Messages leave the word out: a key may have slipped into its place."""
        if text in ("None", "") and flag.name in _NULLABLE:
            return "None"
        if self.engine == "vllm" and text in ("None", "") and flag.default is None:
            return None
        if flag.kind == "size_or_auto" and text.lower() == "auto":
            return -1
        try:
            if flag.kind == "int":
                return int(text)
            if flag.kind == "float":
                return _finite(float(text))
            if flag.kind in ("size", "size_or_auto"):
                return self.size(text)
        except (ValueError, OverflowError):
            sizes = f"a whole number, or one that ends in {', '.join(_SUFFIXES[self.engine])}"
            expected = {"int": "a whole number", "float": "a number"}.get(flag.kind, sizes)
            raise InputError(f"{spelling} takes {expected}.") from None
        if text.lstrip()[:1] in ("{", "["):
            try:
                return read_json(text)
            except ValueError as error:
                if flag.kind == "json":
                    raise InputError(f"{spelling}: {error}. Put JSON in single quotes: '{{\"name\": 1}}'.") from None
        return text

    def size(self, text: str) -> int:
        """`32k` is 32,000 to both engines; 32,768 is `32K` to vLLM and `32Ki` to SGLang."""
        text = text.strip()
        number = text.rstrip("kKmMgGtTi")
        if number == text:
            return int(text)
        factor = _SUFFIXES[self.engine].get(text[len(number) :])
        if factor is None or not re.fullmatch(r"\d+(\.\d+)?", number):
            raise ValueError(text)
        if factor % 1000:
            return int(number) * factor
        if self.engine == "vllm":  # it multiplies a float, so that 1.001k is 1000
            return int(float(number) * factor)
        whole, _, fraction = number.partition(".")
        return int(whole + fraction) * factor // int("1" + "0" * len(fraction))


@cache
def table(engine: EngineName) -> Table:
    return Table(engine)


def read_json(text: str) -> Any:
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [item for items in inner for item in items]
    if level:
        raise ValueError("JSON is nested too deeply")
    return value


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError(number)
    return number
