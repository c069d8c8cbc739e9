"""Number formats, and the names that configs and flags give them."""

from dryserve.catalog.model import Precision
from dryserve.errors import InputError, did_you_mean

FP32 = Precision("fp32", 32, "fp32")
BF16 = Precision("bf16", 16)
FP16 = Precision("fp16", 16)
FP8 = Precision("fp8", 8, "fp8", "fp8")
INT8 = Precision("int8", 8, "int8", "int8")
MXFP8 = Precision("mxfp8", 8 + 8 / 32, "fp8", "fp4")
NVFP4 = Precision("nvfp4", 4 + 8 / 16, "fp4", "fp4")
MXFP4 = Precision("mxfp4", 4 + 8 / 32, "fp8", "fp4")  # its activations have 8 bits

_DTYPES = {"bfloat16": BF16, "bf16": BF16, "float16": FP16, "half": FP16, "float32": FP32, "float": FP32}
_KV_DTYPES = _DTYPES | dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), FP8) | {"mxfp8": MXFP8}
_KV_DTYPES |= dict.fromkeys(("nvfp4", "fp4_e2m1", "fp4_mx_block16"), NVFP4)


def integer_weights(bits: int, group_size: int, zero_points: bool = True) -> Precision:
    """AWQ, GPTQ and the like: each group has a 16-bit scale, and the weights are multiplied in 16 bits."""
    extra = (16 + bits * zero_points) / group_size if group_size > 0 else 0
    return Precision(f"int{bits}", bits + extra)


def weight_only(precision: Precision) -> Precision:
    return Precision(precision.name, precision.bits)


def resolve_dtype(flag: str, in_config: str | None) -> Precision:
    if flag == "auto":  # the engines serve a 32-bit checkpoint in 16 bits
        return FP16 if in_config == "float16" else BF16
    if flag not in _DTYPES:
        raise InputError(f"--dtype {flag} is unknown.{did_you_mean(flag, _DTYPES)} Use auto, bfloat16 or float16.")
    return _DTYPES[flag]


def resolve_kv_dtype(flag: str, automatic: Precision) -> Precision:
    if flag == "auto":
        return automatic
    if flag not in _KV_DTYPES:
        raise InputError(f"--kv-cache-dtype {flag} is not modelled. Use one of auto, {', '.join(_KV_DTYPES)}.")
    return _KV_DTYPES[flag]
