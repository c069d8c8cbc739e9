"""Reading a profile, and deciding how far it applies to a replica."""

import json
from statistics import fmean

import msgspec
from msgspec import structs

from dryserve.catalog.hardware import Gpu
from dryserve.catalog.tables import explain, field_names, from_mapping
from dryserve.cost.profile import FORMAT, Metric, Profile
from dryserve.cost.scales import Scales
from dryserve.deployment.replica import Replica
from dryserve.deployment.trust import Evidence
from dryserve.errors import InputError
from dryserve.scenario.document import read_settings
from dryserve.scenario.flags import TITLES

_REMEDY = "Make it with `dryserve calibrate` or `dryserve profile`."


def read_profile(path: str) -> Profile:
    try:
        data = json.loads(read_settings(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this profile is not JSON ({error}). {_REMEDY}") from None
    if not isinstance(data, dict) or type(data.get("format")) is not int:
        raise InputError(f"{path}: is not a profile, as it has no `format` number. {_REMEDY}")
    if data["format"] != FORMAT:
        raise InputError(f"{path}: has format {data['format']}, and this release reads {FORMAT}. Upgrade dryserve.")
    if isinstance(data.get("factors"), dict):  # for a message that names the factor
        data["factors"] = structs.asdict(from_mapping(field_names(data["factors"]), Scales, f"{path}: factors"))
    try:
        return msgspec.convert(data, Profile)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {explain(error)}. {_REMEDY}") from None


def new_profile(gpu: Gpu, scales: Scales) -> Profile:
    return Profile(
        format=FORMAT, made_with=_release(), gpu=gpu.name, data_sheet=_data_sheet(gpu), factors=structs.asdict(scales)
    )


def apply_profile(path: str, replica: Replica) -> tuple[Scales, Evidence]:
    """Adds a note to the replica wherever the profile is stretched."""
    profile = read_profile(path)
    _check_gpu(path, profile, replica)
    scales = Scales(**profile.factors)
    if profile.made_with not in ("", _release()):
        replica.notes.append(f"The profile corrects the cost model of dryserve {profile.made_with}. Make it again.")
    if profile.device == "cpu":
        replica.notes.append("The profile was timed on a CPU, so it says nothing of this GPU.")
    engine = replica.command.engine
    if profile.runs and all(run.engine != engine for run in profile.runs):
        scales = structs.replace(scales, host=1.0, intake=1.0, launch=1.0)
        replica.notes.append(f"The profile was not fitted on {TITLES[engine]}, so only its GPU factors are used.")
    if profile.runs and all(run.model != replica.model.name for run in profile.runs):
        replica.notes.append(f"The profile was fitted on another model, {profile.runs[0].model}.")
    return scales, _evidence(profile, replica)


def _check_gpu(path: str, profile: Profile, replica: Replica) -> None:
    gpu = replica.gpu
    if profile.gpu != gpu.name:
        raise InputError(
            f"{path}: this profile was made for {profile.gpu}, and the scenario's GPU is {gpu.name}. "
            "Remove the key profile, or make one for this GPU."
        )
    if profile.data_sheet not in ({}, _data_sheet(gpu)):
        figures = ", ".join(f"{name} {value:g}" for name, value in profile.data_sheet.items())
        replica.notes.append(f"The profile was made for a {gpu.name} with other figures ({figures}). Make it again.")


def _evidence(profile: Profile, replica: Replica) -> Evidence:
    if not profile.runs:
        return Evidence(gpu=profile.gpu)
    command = replica.command
    nearest = max(profile.runs, key=lambda run: (run.engine == command.engine, run.engine_version == command.version))
    return Evidence(
        gpu=profile.gpu,
        runs=len(profile.runs),
        models=tuple(sorted({run.family for run in profile.runs})),
        engine=nearest.engine,
        version=nearest.engine_version,
        context=max(run.context for run in profile.runs),
        ttft_error=_remaining(profile, "mean_ttft_ms"),
        tpot_error=_remaining(profile, "mean_tpot_ms"),
    )


def _remaining(profile: Profile, metric: Metric) -> float:
    """A figure that no run measured is no better known than without a profile, which is about this well."""
    errors = [
        abs(run.after[metric] / run.measured[metric] - 1)
        for run in profile.runs
        if metric in run.after and metric in run.measured
    ]
    return fmean(errors) if errors else {"mean_ttft_ms": 0.3, "mean_tpot_ms": 0.1}[metric]


def _data_sheet(gpu: Gpu) -> dict[str, float]:
    return {"bandwidth_gb_s": gpu.bandwidth_gb_s, "bf16_tflops": gpu.bf16_tflops}


def _release() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("dryserve")
    except PackageNotFoundError:  # run from a source folder
        return ""
