"""Which modules a checkpoint quantises, and to what."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from dryserve.catalog.model import Precision
from dryserve.catalog.precision import FP8, INT8, MXFP4, MXFP8, NVFP4, integer_weights, weight_only
from dryserve.errors import InputError, did_you_mean

_INT4 = integer_weights(4, 128)
_METHODS = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "modelopt_fp8", "w8a8_fp8", "ptpc_fp8"), FP8),
    **dict.fromkeys(("fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), FP8),
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16"), _INT4),
    **dict.fromkeys(("modelopt_fp4", "fp4", "nvfp4_online", "nvfp4_per_token"), NVFP4),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4", "quark_mxfp4"), MXFP4),
    **dict.fromkeys(("mxfp8", "modelopt_mxfp8"), MXFP8),
    "petit_nvfp4": weight_only(NVFP4),
    "w8a8_int8": INT8,
    "int8_per_channel_weight_only": integer_weights(8, 0),
    "auto-round": _INT4,
    "modelopt": FP8,
}
# These name a file format, and leave the precision to the checkpoint.
_FORMATS = ("compressed-tensors", "modelopt", "modelopt_mixed", "quark", "moe_wna16", "auto-round")
_MODELOPT = {"FP8": FP8, "NVFP4": NVFP4, "MXFP8": MXFP8, "MXFP4": MXFP4, "W4A16_NVFP4": weight_only(NVFP4)}
_MODELOPT |= {"FP8_PER_CHANNEL_PER_TOKEN": FP8, "FP8_PB_WO": FP8, "W4A16_AWQ": _INT4, "INT4_AWQ": _INT4}
_QUARK = {"fp8_e4m3": FP8, "fp4": MXFP4, "int8": INT8, "int4": _INT4, "uint4": _INT4}


class _Scheme(Struct):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    symmetric: bool = True


class _Group(Struct):
    weights: _Scheme | None = None
    input_activations: _Scheme | None = None
    targets: list[str] = []


class _Algorithm(Struct):
    quant_algo: str


class _Config(Struct):
    """The keys that AWQ, GPTQ, FP8, ModelOpt, Quark and compressed-tensors write."""

    quant_method: str = "modelopt"
    bits: int = 4
    group_size: int | None = None
    quant_algo: str | None = None
    quantized_layers: dict[str, _Algorithm] = {}
    config_groups: dict[str, _Group] = {}
    global_quant_config: dict[str, dict[str, Any] | Any] = {}
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: _Scheme | str | None = None
    modules_to_not_convert: list[str] | None = None
    exclude_modules: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None
    exclude: list[str] | None = None
    dynamic: dict[str, Any] | None = None


class Modules:
    """A set of modules, given as names, parts of names, globs or `re:` patterns."""

    def __init__(self, patterns: list[str]) -> None:
        self._expressions = [_expression(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
        # Checkpoints list thousands of names. Those of one layer are kept apart, without its number.
        self._by_layer: dict[int | None, set[str]] = {None: set()}
        for pattern in patterns:
            if not pattern.startswith("re:"):
                name = (
                    pattern.replace("language_model.", "").removeprefix("model.").removeprefix("backbone.").strip(".")
                )
                first, _, rest = name.partition(".")
                number, _, module = rest.partition(".")
                if first == "layers" and number.isdecimal():
                    self._by_layer.setdefault(int(number), set()).add(module or "*")
                else:
                    self._by_layer[None].add(name)

    def holds(self, layer: int, module: str) -> bool:
        name = f"layers.{layer}.{module}"
        roots = ("model.", "language_model.model.", "model.language_model.", "backbone.")
        return (
            any(_matches(module, pattern) for pattern in self._by_layer.get(layer, ()))
            or any(_matches(name, pattern) for pattern in self._by_layer[None])
            or any(matches(root + name) for matches in self._expressions for root in roots)
        )


def _expression(pattern: str) -> Callable[[str], bool]:
    import regex  # unlike `re`, it can give up on a pattern that backtracks for ever

    compiled = cache(lambda: regex.compile(pattern))  # a config may have more than the library's own cache holds

    def matches(name: str) -> bool:
        try:
            return compiled().match(name, timeout=1) is not None
        except (regex.error, TimeoutError) as error:
            raise msgspec.ValidationError(f"the module pattern {pattern[:60]!r} is unusable ({error})") from None

    return matches


def _matches(name: str, pattern: str) -> bool:
    if "*" in pattern:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    return f".{pattern}." in f".{name}."


class Quantization(Struct, frozen=True):
    rules: list[tuple[Precision, Modules | None]] = []  # the first that holds a module decides; None holds all
    excluded: Modules | None = None
    kv_dtype: Precision | None = None

    def precision(self, layer: int, module: str) -> Precision | None:
        if self.excluded and self.excluded.holds(layer, module):
            return None
        return next((precision for precision, held in self.rules if not held or held.holds(layer, module)), None)


def read_quantization(given: dict[str, Any] | None, flag: str | None, name: str) -> Quantization:
    """From a `quantization_config` or `hf_quant_config.json`, unless `--quantization` names another precision."""
    flag = flag and flag.lower()
    if flag == "unquant" or not (given or flag):
        return Quantization()
    if not given:
        return Quantization(_flag_rules(flag or ""))
    config = msgspec.convert(given.get("quantization", given), _Config)
    skipped = [f"re:{key[2:]}" for key in config.dynamic or () if key.startswith("-:")]
    for names in (config.modules_to_not_convert, config.exclude_modules, config.ignored_layers, config.ignore):
        skipped += names or ()
    skipped += config.exclude or ()
    rules = _checkpoint_rules(config)
    if flag and flag not in _FORMATS:
        wanted = _flag_rules(flag)
        same_method = _METHODS.get(config.quant_method) == wanted[0][0]
        if not same_method and all(precision.name != wanted[0][0].name for precision, _ in rules):
            rules = wanted
    if not rules:
        method = " ".join(filter(None, (config.quant_method, config.quant_algo)))
        raise InputError(
            f"{name} is quantised with {method}, which dryserve cannot describe. "
            "Name the nearest precision with --quantization (fp8, awq, gptq, modelopt_fp4 or mxfp4)."
        )
    return Quantization(rules, Modules(skipped) if skipped else None, _kv_dtype(config))


def _flag_rules(method: str) -> list[tuple[Precision, Modules | None]]:
    if method not in _METHODS:
        cause = "needs a checkpoint whose config gives the precision" if method in _FORMATS else "is not modelled"
        hint = "" if method in _FORMATS else did_you_mean(method, _METHODS)
        raise InputError(f"--quantization {method} {cause}.{hint} Use fp8, awq, gptq, modelopt_fp4 or mxfp4.")
    # The engines' mxfp4 method converts the experts alone.
    return [(_METHODS[method], Modules(["experts"]) if method in ("mxfp4", "gpt_oss_mxfp4") else None)]


def _checkpoint_rules(config: _Config) -> list[tuple[Precision, Modules | None]]:
    """Empty where the format is unknown."""
    if config.quantized_layers:
        modules: dict[str, list[str]] = {}
        for module, algorithm in config.quantized_layers.items():
            modules.setdefault(algorithm.quant_algo, []).append(module)
        known = modules.keys() <= _MODELOPT.keys()
        return [(_MODELOPT[algorithm], Modules(names)) for algorithm, names in modules.items()] if known else []
    if config.quant_algo:
        return [(_MODELOPT[config.quant_algo], None)] if config.quant_algo in _MODELOPT else []
    if config.config_groups:
        rules = [
            (_group_precision(group.weights, group), None if "Linear" in group.targets else Modules(group.targets))
            for group in config.config_groups.values()
            if group.weights
        ]
        return sorted(rules, key=lambda rule: rule[1] is None)
    if config.quant_method == "quark":
        weight = config.global_quant_config.get("weight")
        dtype = str(weight.get("dtype")) if isinstance(weight, dict) else ""
        return [(_QUARK[dtype], None)] if dtype in _QUARK else []
    if _METHODS.get(config.quant_method) == _INT4:
        return [(integer_weights(config.bits, config.group_size or 128), None)]
    return _flag_rules(config.quant_method) if config.quant_method in _METHODS else []


def _group_precision(weights: _Scheme, group: _Group) -> Precision:
    if weights.type == "float":
        four_bits = MXFP4 if weights.group_size == 32 else NVFP4
        precision = four_bits if weights.num_bits == 4 else FP8
        return precision if group.input_activations else weight_only(precision)
    if weights.num_bits == 8 and group.input_activations:
        return INT8
    return integer_weights(weights.num_bits, weights.group_size or 0, not weights.symmetric)


def _kv_dtype(config: _Config) -> Precision | None:
    scheme = config.kv_cache_scheme or config.kv_cache_quant_algo
    if isinstance(scheme, _Scheme):
        return {8: FP8, 4: NVFP4}.get(scheme.num_bits) if scheme.type == "float" else None
    return {"FP8": FP8, "NVFP4": NVFP4}.get((scheme or "").upper())
