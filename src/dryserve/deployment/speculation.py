"""What each engine makes of its flags for speculative decoding, and how many drafts are then accepted."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from dryserve.catalog.model import Model
from dryserve.deployment.acceptance import acceptance
from dryserve.deployment.drafter import DraftSource, find_drafter
from dryserve.deployment.replica import Replica, setting, spelled, whole
from dryserve.engines.features.settings import Speculation
from dryserve.errors import InputError
from dryserve.scenario.feature_flags import DRAFTERS, speculation_method
from dryserve.scenario.flags import table
from dryserve.scenario.releases import number
from dryserve.scenario.schema import Rate, Scenario

_MOST_DRAFTS = 256
_SGLANG_REQUESTS = 48
_MTP_FAMILIES = ("deepseek_v3", "glm4_moe", "glm4v_moe", "glm_moe", "qwen3_next", "qwen3_5", "nemotron_h", "minimax")
_SHORT_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
}


class _VllmConfig(Struct):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=_MOST_DRAFTS)] | None = None
    draft_tensor_parallel_size: int | None = None
    tensor_parallel_size: int | None = None
    enforce_eager: bool | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    revision: str | None = None
    prompt_lookup_min: Annotated[int, Meta(ge=1)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1)] | None = None
    rejection_sample_method: str | None = None
    synthetic_acceptance_rates: list[Rate] | None = None
    synthetic_acceptance_length: float | None = None


def with_speculation(replica: Replica, scenario: Scenario) -> Replica:
    """With its drafter, and with the flags that the engine changes for it."""
    read = _vllm if replica.command.engine == "vllm" else _sglang
    if (found := read(replica)) is None:
        return replica
    speculation, source, changed = found
    chances = acceptance(speculation, scenario.speculation, replica)
    speculation = structs.replace(speculation, acceptance=chances, seed=scenario.seed)
    return structs.replace(
        replica,
        command=structs.replace(replica.command, flags=replica.command.flags | changed),
        features=structs.replace(replica.features, speculation=speculation),
        drafter=find_drafter(speculation.method, source, replica),
    )


def _vllm(replica: Replica) -> tuple[Speculation, DraftSource, dict[str, Any]] | None:
    command = replica.command
    if (config := _vllm_config(command.flags)) is None:
        return None
    if (method := _vllm_method(config, replica)) is None:
        return None
    depth = config.num_speculative_tokens
    if depth is None and not (config.model and (method == "mtp" or "speculator" in config.model.lower())):
        raise InputError("vLLM would not start: --speculative-config needs num_speculative_tokens, such as 3.")
    if depth is None:
        depth = 1 if method == "mtp" else 3
        replica.note(f"num_speculative_tokens is left to the drafter's checkpoint, and is simulated as {depth}.")
    if method == "mtp" and config.model is None and not _has_mtp(replica.model):
        raise InputError(f"vLLM would not start: {replica.model.name} has no MTP layer. Use eagle3 or ngram.")
    if config.model is None and method not in ("mtp", "ngram"):
        raise InputError(f"vLLM would not start: --speculative-config needs the model that drafts for {method}.")
    if config.tensor_parallel_size is not None or config.draft_tensor_parallel_size not in (None, 1, replica.layout.tp):
        raise InputError(
            "vLLM would not start: --speculative-config takes draft_tensor_parallel_size, as 1 or the model's own "
            f"{replica.layout.tp}."
        )
    if (config.prompt_lookup_min or 1) > (config.prompt_lookup_max or config.prompt_lookup_min or 1):
        raise InputError("vLLM would not start: prompt_lookup_min is above prompt_lookup_max. Lower it.")
    changed = {}
    older = number(command.version) < number(table("vllm").release)
    if method == "ngram" and config.method != "ngram_gpu" and older:  # their proposer needs the tokens on the host
        changed["async_scheduling"] = setting(command, "async_scheduling", False)
    speculation = Speculation(method=method, depth=depth, verified=depth + 1, acceptance=_synthetic(config, depth))
    source = DraftSource(
        config.model,
        config.revision,
        config.quantization,
        config.kv_cache_dtype,
        unsplit=config.draft_tensor_parallel_size == 1 and method == "draft-model",
        eager=bool(config.enforce_eager),
    )
    return speculation, source, changed


def _vllm_config(flags: dict[str, Any]) -> _VllmConfig | None:
    written = flags.get("speculative_config")
    if written is None and not flags.keys() & _SHORT_FLAGS.keys():
        return None
    if not isinstance(written, dict | None):
        raise InputError(
            """--speculative-config takes JSON, as in '{"method": "ngram", "num_speculative_tokens": 3}'."""
        )
    keys = {key.replace("-", "_"): value for key, value in (written or {}).items()}
    for flag, key in _SHORT_FLAGS.items():
        if flag in flags:
            if key in keys:
                raise InputError(f"vLLM would not start: {spelled(flag)} and --speculative-config both set {key}.")
            keys[key] = flags[flag]
    try:
        return msgspec.convert(keys, _VllmConfig, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"--speculative-config: {str(error).replace('$.', '')}.") from None


def _vllm_method(config: _VllmConfig, replica: Replica) -> Any:
    """A drafter's name has the last word over `draft_model`, which is the default."""
    name = (config.model or "").lower()
    if config.method not in (None, "draft_model"):
        return speculation_method("vllm", config.method)
    if name.strip("[]") == "ngram":
        return "ngram"
    if name not in DRAFTERS:
        return None
    if "eagle-" in name or "eagle3" in name:
        return "eagle" if "eagle-" in name else "eagle3"
    return "mtp" if config.model == replica.command.model and _has_mtp(replica.model) else "draft-model"


def _synthetic(config: _VllmConfig, depth: int) -> tuple[float, ...]:
    """The acceptance that vLLM is told to feign, if any."""
    rates, length = config.synthetic_acceptance_rates, config.synthetic_acceptance_length
    if (rates is not None) + (length is not None) != (config.rejection_sample_method == "synthetic"):
        raise InputError(
            "vLLM would not start: rejection_sample_method synthetic goes with exactly one of "
            "synthetic_acceptance_rates and synthetic_acceptance_length."
        )
    if length is not None:
        if not 1 <= length <= depth + 1:
            raise InputError(f"vLLM would not start: synthetic_acceptance_length must be from 1 to {depth + 1}.")
        return tuple(min(1, max(0, length - 1 - position)) for position in range(depth))
    if rates is not None and (len(rates) != depth or rates != sorted(rates, reverse=True)):
        raise InputError(f"vLLM would not start: synthetic_acceptance_rates needs {depth} rates that never rise.")
    return tuple(rates or ())


def _sglang(replica: Replica) -> tuple[Speculation, DraftSource, dict[str, Any]] | None:
    command, layout = replica.command, replica.layout
    flags = command.flags
    if (method := speculation_method("sglang", flags.get("speculative_algorithm"))) is None:
        return None
    algorithm = f"--speculative-algorithm {flags['speculative_algorithm']}"
    path = flags.get("speculative_draft_model_path")
    own = path in (None, command.model) or any(word in str(path).lower() for word in ("nextn", "mtp"))
    if method == "eagle" and own and _has_mtp(replica.model):
        method = "mtp"
    elif path is None and method != "ngram":
        raise InputError(f"{algorithm} needs --speculative-draft-model-path for {replica.model.name}.")
    if layout.attention_dp > 1 and method in ("draft-model", "ngram"):
        raise InputError(f"SGLang would not start: {algorithm} does not work with data-parallel attention.")
    if layout.pp > 1 and not (method in ("eagle", "mtp") and "SGLANG_ENABLE_PP_SPEC" in command.variables):
        raise InputError(f"SGLang would not start: {algorithm} does not work with --pp-size {layout.pp}.")
    depth, topk, verified = _sglang_shape(replica, method)
    changed = {"max_running_requests": setting(command, "max_running_requests", _SGLANG_REQUESTS)}
    if "max_running_requests" not in flags:
        replica.note(f"Under speculation SGLang runs {_SGLANG_REQUESTS} requests at most. See --max-running-requests.")
    if method in ("draft-model", "ngram") and flags.get("enable_mixed_chunk"):
        changed["enable_mixed_chunk"] = False
        replica.note(f"SGLang turns off --enable-mixed-chunk for {algorithm}.")
    quantization = flags.get("speculative_draft_model_quantization", flags.get("quantization"))
    source = DraftSource(
        path,
        flags.get("speculative_draft_model_revision"),
        None if quantization == "unquant" else quantization,
        flags.get("speculative_draft_kv_cache_dtype"),
    )
    return Speculation(method=method, depth=depth, verified=verified, topk=topk, acceptance=()), source, changed


def _sglang_shape(replica: Replica, method: str) -> tuple[int, int, int]:
    """Its steps, top-k and draft tokens."""
    names = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")
    steps, topk, tokens = (whole(replica.command, name, 0, _MOST_DRAFTS) for name in names)
    if method == "ngram":  # one lookup gives a tree, which may be a single chain
        if tokens == 1:
            raise InputError("--speculative-num-draft-tokens 1 leaves no room for a draft. Give 2 or more.")
        return (tokens or 12) - 1, 1, tokens or 12
    if not (steps or topk or tokens):
        return (5, 4, 8) if replica.model.family == "llama" and method != "draft-model" else (3, 1, 4)
    if not (steps and topk and (tokens or topk == 1)):
        raise InputError(f"SGLang would not start: give all of {', '.join(map(spelled, names))}, or none.")
    if topk == 1:
        return steps, 1, steps + 1
    if not 1 < tokens <= (most := 1 + topk + (steps - 1) * topk**2):
        raise InputError(f"{steps} steps with a top-k of {topk} need --speculative-num-draft-tokens from 2 to {most}.")
    return steps, topk, tokens


def _has_mtp(model: Model) -> bool:
    """Whether checkpoints of its family come with a layer that predicts further tokens."""
    return model.family.startswith(_MTP_FAMILIES)
