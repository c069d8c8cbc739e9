"""Measured runs, each with the scenario that repeats it."""

import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct, structs

from dryserve.calibration.clients import ClientResult, client_workload
from dryserve.calibration.recordings import is_recording, recorded_figures, recorded_workload
from dryserve.calibration.server_info import server_keys
from dryserve.catalog.tables import explain
from dryserve.cost.profile import Metric
from dryserve.errors import InputError
from dryserve.files import read_text
from dryserve.scenario.draft import Overlay
from dryserve.scenario.load import load_scenario
from dryserve.scenario.schema import Scenario

METRICS: tuple[Metric, ...] = get_args(Metric)
# Shown beside the prediction where a file has them, and never fitted.
OTHER_METRICS = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms", "p99_itl_ms", "mean_e2e_latency_ms")

_Figure = Annotated[float, Meta(ge=1e-9, le=1e15)]  # beyond these, an error would not be a finite number
_MOST_MIB = 1024
_MAX_RUNS = 10_000
_BLANKS = re.compile(r"\s*")
_KINDS = (
    "Give the result of `vllm bench serve --save-result` or of SGLang's benchmark client, a recording, "
    'or lines of {"scenario": ..., "measured": ...}.'
)


class MeasuredRun(Struct, frozen=True):
    name: str
    scenario: Scenario
    measured: dict[str, float]  # under the summary's names
    notes: list[str]
    input_tokens: float | None = None  # the mean that the client counted


class Setup(Struct, frozen=True):
    """What the user adds to the files."""

    scratch: str  # a folder for traces, which lives as long as the runs
    scenario: str | None = None  # for the keys that a file lacks
    overrides: dict[str, Any] = {}  # over both


def read_runs(paths: list[str], setup: Setup) -> list[MeasuredRun]:
    runs: list[MeasuredRun] = []
    for path in paths:
        runs += [_recorded_run(path, setup)] if is_recording(path) else _runs_in(path, setup)
    return runs


def _runs_in(path: str, setup: Setup) -> Iterator[MeasuredRun]:
    records = list(islice(_records(path), _MAX_RUNS + 1))
    if not records:
        raise InputError(f"{path}: is empty. {_KINDS}")
    if len(records) > _MAX_RUNS:
        raise InputError(f"{path}: holds over {_MAX_RUNS:,} records. {_KINDS}")
    for place, record in records:
        try:
            yield _run(path if len(records) == 1 else place, os.path.dirname(path), record, setup)
        except msgspec.ValidationError as error:
            raise InputError(f"{place}: {explain(error)}. Correct or remove this run.") from None
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def _recorded_run(path: str, setup: Setup) -> MeasuredRun:
    if setup.scenario is None and not {"gpu", "serve"} <= setup.overrides.keys():
        raise InputError(
            f"{path}: a recording does not name the GPU or the launch command. "
            "Add --scenario FILE, or --gpu NAME and the command after `--`."
        )
    scenario, notes = _load({}, "", setup), list[str]()
    workload = recorded_workload(path, scenario.workload)
    figures = _figures(recorded_figures(workload, notes))
    return MeasuredRun(path, structs.replace(scenario, workload=workload), figures, notes)


def _records(path: str) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, each with its place. Unlike msgspec, `json` reads SGLang's bare Infinity."""
    text = read_text(path, _MOST_MIB, "a benchmark's result", "Use a shorter run, or save it without details.")
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (blanks := _BLANKS.match(text, end)) and blanks.end() < len(text):
        line, start = line + text.count("\n", start, blanks.end()), blanks.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line, cause = getattr(error, "lineno", line), getattr(error, "msg", "too deep or too long")
            raise InputError(f"{path}:{line}: is not JSON ({cause}). {_KINDS}") from None
        if isinstance(value, list):
            yield from ((f"{path}:{line}, run {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"{path}:{line}", value


def _run(name: str, folder: str, record: Any, setup: Setup) -> MeasuredRun:
    if isinstance(record, dict) and "measured" in record:
        keys = record.get("scenario", {})
        if not isinstance(keys, dict) or not isinstance(record["measured"], dict):
            raise InputError("`scenario` and `measured` must each be a mapping of keys.")
        scenario = _load_beside(keys, folder, setup)
        return MeasuredRun(str(record.get("id") or name), scenario, _figures(record["measured"]), [])
    if not isinstance(record, dict) or not record.keys() >= {"completed", "total_input_tokens"}:
        raise InputError(f"this is not a benchmark's result. {_KINDS}")
    result = msgspec.convert(record, ClientResult, strict=False)
    if not result.completed:
        raise InputError("no request of this run completed. Remove it.")
    figures, notes = _figures(record), list[str]()
    scenario = _client_scenario(result, setup, notes)
    scenario = structs.replace(scenario, workload=client_workload(result, scenario.workload, setup.scratch, notes))
    return MeasuredRun(name, scenario, figures, notes, result.total_input_tokens / result.completed)


def _figures(record: dict[str, Any]) -> dict[str, float]:
    """The clients write 0 for what they could not measure."""
    record = {"mean_e2e_latency_ms": record.get("mean_e2el_ms")} | record  # vLLM's name
    figures = {}
    for key in (*METRICS, *OTHER_METRICS):
        if record.get(key):
            try:
                figures[key] = msgspec.convert(record[key], _Figure, strict=False)
            except msgspec.ValidationError:
                raise InputError(f"{key} must be a number above 0.") from None
    if not figures.keys() & set(METRICS):
        raise InputError(f"this run has none of {', '.join(METRICS)}. Add one, or remove the run.")
    return figures


def _load(keys: dict[str, Any], folder: str, setup: Setup, overrides: dict[str, Any] | None = None) -> Scenario:
    return load_scenario(setup.scenario or {}, (overrides or {}) | setup.overrides, Overlay(keys, folder))


def _load_beside(keys: dict[str, Any], folder: str, setup: Setup) -> Scenario:
    """Paths are relative to the file, unless more of them are found from the working directory."""
    beside = _load(keys, folder, setup)
    return min(beside, _load(keys, "", setup), key=_missing_paths) if _missing_paths(beside) else beside


def _missing_paths(scenario: Scenario) -> int:
    paths = (scenario.serve.model, scenario.workload and scenario.workload.trace, scenario.profile)
    return sum(not (os.path.isabs(path) and os.path.exists(path)) for path in paths if path)


def _client_scenario(result: ClientResult, setup: Setup, notes: list[str]) -> Scenario:
    keys = {} if "serve" in setup.overrides else server_keys(result.server_info or {})
    if setup.scenario is None and "gpu" not in setup.overrides:
        raise InputError("a benchmark's result does not name the GPU. Add --gpu NAME, or --scenario FILE.")
    if setup.scenario is None and not keys and "serve" not in setup.overrides:
        raise InputError("this result lacks the launch command. Add --scenario FILE, or the command after `--`.")
    scenario = _load(keys, "", setup)
    model = scenario.serve.model
    if keys and os.path.isabs(model) and not os.path.isdir(model):
        scenario = _load(keys, "", setup, {"serve.model_path": _own_model(model, setup)})
    asked = result.model_id
    if asked and not _model_name(scenario.serve.model).endswith(_model_name(asked)):
        notes.append(f"The client asked for {asked}, and the scenario serves {scenario.serve.model}.")
    return scenario


def _own_model(folder: str, setup: Setup) -> str:
    """Stands in for a model that the server read from a folder of its own."""
    try:
        return _load({}, "", setup).serve.model
    except InputError:
        raise InputError(
            f"the server's model, {folder}, is not on this machine. Name it with --set serve.model-path=NAME."
        ) from None


def _model_name(model: str) -> str:
    return os.path.basename(model.rstrip("/")).lower()
