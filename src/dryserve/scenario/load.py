"""Loading a scenario from a file or a mapping, with overrides."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from msgspec import inspect as types
from msgspec import structs

from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.scenario.conform import KeyProblem, conform, converted
from dryserve.scenario.document import KeyPath, fold
from dryserve.scenario.draft import Draft, Overlay, make_absolute
from dryserve.scenario.fabric import serving_fabric
from dryserve.scenario.parse import OverrideError, parse_command
from dryserve.scenario.schema import Prefill, Scenario
from dryserve.workload.spec import ClassSpec

_TYPES = {field.name: field.type for field in structs.fields(Scenario)}
_EXAMPLES = {"gpu": "gpu: h100-sxm", "serve": "serve: vllm serve Qwen/Qwen3-8B"}
_PATH_KEYS: list[KeyPath] = [
    ("workload", "trace"),
    ("predictor", "steps"),
    ("profile",),
    ("network", "placement"),
    ("network", "topology_file"),
]


def load_scenario(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    overlay: Overlay | None = None,
) -> Scenario:
    """`overrides` have dotted keys: `workload.trace`, or `serve.max-num-seqs` for a flag. None restores a default."""
    return Source(source, overrides, overlay).load()


class Source:
    """A scenario that is read once, and then loaded with any settings of its `search`."""

    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
        overlay: Overlay | None = None,
    ) -> None:
        self._draft = draft = Draft(source)
        if overlay is not None:
            draft.lay_over(overlay)
        for key, value in (overrides or {}).items():
            draft.override(str(key), value)
        self.search = self.written("search")
        draft.data = {key: value for key, value in draft.data.items() if fold(str(key)) != "search"}

    def written(self, key: str) -> Any:
        """The value of a top-level key, before it is checked."""
        return next((value for name, value in self._draft.data.items() if fold(str(name)) == key), None)

    def place(self, *path: str) -> str:
        return self._draft.place(path)

    def command(self, written: Any) -> Command:
        """A launch command from `search`, without the flags that overrides add."""
        try:
            return _command(self._draft, ("search",), written, None, {})
        except KeyProblem as problem:
            raise InputError(str(problem)) from None

    def load(self, settings: Mapping[str, Any] | None = None) -> Scenario:
        draft = self._draft.varied(settings or {})
        try:
            return _build(draft)
        except KeyProblem as problem:
            raise InputError(f"{draft.place(problem.path)}: {problem}") from None


def _written_type(keys: Iterable[Any]) -> types.StructType:
    """Only as far as the keys need: the types of them all take longer to work out than a small run takes."""
    given, known = {fold(str(key)) for key in keys}, [*_TYPES, "engine_version"]
    names = given if given.issubset(known) else known  # the message for an unknown key looks through them all
    return types.StructType(Scenario, tuple(map(_written_field, names)))


@cache
def _written_field(name: str) -> types.Field:
    """As users write it: the command is text or a list of words, with the release beside it."""
    kind: types.Type = types.StrType()
    if name == "serve":
        kind = types.UnionType((kind, types.ListType(kind)))
    elif name == "prefill":
        prefill = types.type_info(Prefill)
        assert isinstance(prefill, types.StructType)
        fields = (_written_field("serve") if field.name == "serve" else field for field in prefill.fields)
        kind = types.StructType(Prefill, tuple(fields))
    elif name != "engine_version":
        kind = types.type_info(_TYPES[name])
    return types.Field(name, name, kind)


def _build(draft: Draft) -> Scenario:
    data = conform(draft.data, _written_type(draft.data))
    for key, example in _EXAMPLES.items():
        if key not in data:
            raise KeyProblem((), f"the key {key} is missing. Add it, as in `{example}`.")
    version, written = _release(data.pop("engine_version", None)), data["serve"]
    data["serve"] = _command(draft, ("serve",), written, version, draft.flags)
    prefill = data.setdefault("prefill", {}) if draft.prefill_flags else data.get("prefill")
    if isinstance(prefill, dict) and ("serve" in prefill or draft.prefill_flags):
        own = "serve" in prefill
        flags = draft.prefill_flags if own else draft.flags | draft.prefill_flags
        place = ("prefill", "serve") if own else ("serve",)
        prefill["serve"] = _command(draft, place, prefill.get("serve", written), version, flags)
    for key_path in _PATH_KEYS:
        make_absolute(draft, data.get(key_path[0]) if key_path[1:] else data, key_path)
    _check_classes(draft, data.get("workload"))
    if isinstance(data.get("network"), dict):
        data["network"] = serving_fabric(data["network"])
    for key in ("profile", "predictor"):
        if "step_time" in data and data.get(key, "physical") != "physical":
            raise KeyProblem((key,), f"step_time replaces the whole cost model, so {key} has no effect. Remove one.")
    return Scenario(**{key: converted(value, _TYPES[key], (key,)) for key, value in data.items()})


def _check_classes(draft: Draft, workload: Any) -> None:
    """Each on its own, because msgspec's messages leave out the keys of a mapping."""
    classes = workload.get("classes") if isinstance(workload, dict) else None
    for name, keys in classes.items() if isinstance(classes, dict) else ():
        make_absolute(draft, keys, ("workload", "classes", fold(name), "trace"))
        converted(keys, ClassSpec, ("workload", "classes", fold(name)))


def _release(written: Any) -> str | None:
    if written is None:
        return None
    # A float cannot tell 0.10 from 0.1.
    found = (
        re.fullmatch(r"[vV]?(\d{1,4}\.\d{1,4})(\.\d{1,4})?([\w.+-]{0,40})", written) if type(written) is str else None
    )
    if found is None:
        raise KeyProblem(("engine_version",), 'engine_version must be a release, as text, such as "0.10.2".')
    return found[1] + (found[2] or ".0") + found[3]


def _command(draft: Draft, path: KeyPath, written: Any, version: str | None, flags: dict[str, Any]) -> Command:
    if isinstance(written, list) and all(isinstance(word, str | int | float) for word in written):
        written = [str(word) for word in written]
    elif not isinstance(written, str):
        example = _EXAMPLES["serve"]
        raise KeyProblem(path, f"serve must be a command, as in `{example}`, or a list of words (quote any JSON).")
    try:
        return parse_command(written, draft.folder_of(path), version, flags)
    except OverrideError as error:
        raise InputError(str(error)) from None
    except InputError as error:
        raise KeyProblem(path, f"{'.'.join(path)}: {error}") from None
