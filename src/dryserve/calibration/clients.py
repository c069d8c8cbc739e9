"""The traffic that a benchmark client sent, from its result file."""

import tempfile
from math import exp, inf
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from dryserve.errors import InputError
from dryserve.workload.formats import RECORDING, SHAREGPT
from dryserve.workload.limits import MAX_REQUESTS, MAX_TOKENS
from dryserve.workload.spec import Spread, WorkloadSpec
from dryserve.workload.traces import kind_of_programs

Count = Annotated[int, Meta(ge=0, le=MAX_REQUESTS)]
Length = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Total = Annotated[int, Meta(ge=0, le=10**15)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]

_RANDOM_DATASETS = ("random", "random-ids")
_DATASETS_WITH_REUSE = ("generated-shared-prefix", "mooncake", "agentic-trace")
_BINDING = 0.8  # the share of a concurrency limit in use, on average, above which the limit paces the run


class ClientResult(Struct, frozen=True, kw_only=True):
    """What `vllm bench serve` and SGLang's client write."""

    completed: Count
    duration: Amount
    total_input_tokens: Total
    total_output_tokens: Total = 0
    request_rate: Annotated[float, Meta(gt=0)] | Literal["inf", "trace"] = "inf"
    max_concurrency: Count | None = None
    mean_ttft_ms: Amount | None = None
    mean_tpot_ms: Amount | None = None
    # With --save-detailed or --output-details. A request that failed has no output.
    input_lens: list[Length] = []
    output_lens: list[Length] = []

    # vLLM's alone
    model_id: str = ""
    num_prompts: Count = 0
    burstiness: Annotated[float, Meta(gt=0)] | Literal["inf"] = 1.0
    ramp_up_strategy: str | None = None
    start_times: list[Amount] = []

    # SGLang's alone
    server_info: dict[str, Any] | None = None
    dataset_name: str = ""
    random_input_len: Length | None = None
    random_output_len: Length | None = None
    random_range_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    total_input_vision_tokens: Total = 0


def client_workload(result: ClientResult, own: WorkloadSpec | None, scratch: str, notes: list[str]) -> WorkloadSpec:
    """`own` is the scenario's workload. It lends what the file cannot say: a trace, a prefix, the spread of lengths."""
    if result.total_input_vision_tokens or not result.total_output_tokens:
        raise InputError("this run got no text back, or sent images, whose sizes its result does not give. Remove it.")
    if (failed := max(result.num_prompts, len(result.output_lens)) - result.completed) > 0:
        notes.append(f"{failed:,} requests failed. Only those that completed are simulated.")
    pace = _pace(result, notes)
    prefix, kind = own and own.shared_prefix, kind_of_programs(own.trace) if own and own.trace else None
    if own and own.trace and kind != RECORDING:
        if kind == SHAREGPT and own.chain_turns is None:  # the clients send only a conversation's first exchange
            own = structs.replace(own, chain_turns=False)
        cleared = dict.fromkeys(("rate", "burstiness", "concurrency", *(("speedup", "time_unit") if pace else ())))
        return _spec(msgspec.to_builtins(own) | cleared | pace | {"limit": result.completed})
    if kind == RECORDING and not prefix:
        notes.append(
            "A client cannot send the scenario's recording, so its own requests are simulated, sharing nothing. "
            "If they had a prefix in common, add --set workload.shared_prefix.tokens=N."
        )
    if result.dataset_name in _DATASETS_WITH_REUSE and not prefix:
        raise InputError(
            f"the prompts of {result.dataset_name} share prefixes, which the result does not describe. "
            "Give --scenario a workload with shared_prefix, or the trace."
        )
    if not pace and not result.start_times:
        raise InputError("this run followed a trace or a ramp. Give --scenario that trace, or use --save-detailed.")
    if result.output_lens:
        requests = _recorded(result, pace, scratch)
    else:
        requests = {"requests": result.completed, **_lengths(result, own, notes), **pace}
    requests |= {key: own and getattr(own, key) for key in ("adapters", "schemas")}
    return _spec(requests | {"shared_prefix": prefix, "ignore_eos": not own or own.ignore_eos is not False})


def _spec(keys: dict[str, Any]) -> WorkloadSpec:
    return msgspec.convert(keys, WorkloadSpec)


def _pace(result: ClientResult, notes: list[str]) -> dict[str, Any]:
    """Empty where the times followed no single rate."""
    if result.request_rate == "trace" or result.ramp_up_strategy:
        return {}
    rate, limit = float(result.request_rate), result.max_concurrency
    if rate == inf:
        return {"concurrency": limit} if limit else {"rate": "inf"}
    if limit:
        closed = _mean_in_flight(result) >= _BINDING * limit
        notes.append(
            f"The client had a rate and a limit. The {'limit' if closed else 'rate'} set the pace, and is used."
        )
        if closed:
            return {"concurrency": limit}
    return {"rate": rate, "burstiness": result.burstiness}


def _mean_in_flight(result: ClientResult) -> float:
    later_tokens = result.total_output_tokens - result.completed
    busy_ms = result.completed * (result.mean_ttft_ms or 0) + later_tokens * (result.mean_tpot_ms or 0)
    return busy_ms / 1e3 / result.duration if result.duration else inf


def _recorded(result: ClientResult, pace: dict[str, Any], scratch: str) -> dict[str, Any]:
    """A trace of the very requests, at their own times if the loop was open and the file has them."""
    columns: dict[str, list[Any]] = {"input": result.input_lens, "output": result.output_lens}
    names = {"input": "input", "output": "output"}
    if result.start_times and "concurrency" not in pace:
        columns["sent_s"], names["arrival"], pace = result.start_times, "sent_s", {}
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError("input_lens, output_lens and start_times differ in length. Use the file as it was written.")
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".jsonl", delete=False) as file:
        file.write(msgspec.json.Encoder().encode_lines(row for row in rows if row["output"]))
    return {"trace": file.name, "columns": names, **pace}


def _lengths(result: ClientResult, own: WorkloadSpec | None, notes: list[str]) -> dict[str, Any]:
    prompt, answer = result.total_input_tokens / result.completed, result.total_output_tokens / result.completed
    ratio, longest = result.random_range_ratio, (result.random_input_len, result.random_output_len)
    lengths: list[int | Spread]
    if result.dataset_name in _RANDOM_DATASETS and ratio is not None and all(longest):
        lengths = [Spread(min=max(int(most * ratio), 1), max=most) for most in longest if most]
    else:
        shapes = (own.input_tokens, own.output_tokens) if own else (None, None)
        lengths = [_around(prompt, shapes[0]), _around(answer, shapes[1])]
        if not any(shapes) and not answer.is_integer():
            notes.append(
                "Lengths varied, but the file has only their means. Save the run with its details, "
                "or give their spread in the scenario's workload."
            )
    return dict(zip(("input_tokens", "output_tokens"), msgspec.to_builtins(lengths), strict=True))


def _around(mean: float, shape: int | Spread | None) -> int | Spread:
    """Lengths with this mean, spread like `shape`."""
    if isinstance(shape, Spread) and shape.min and shape.max:
        scale = 2 * mean / (shape.min + shape.max)
        # A sample's mean strays a little from that of its range, whose top may be all that the server accepts.
        if abs(scale - 1) < 0.05:
            return shape
        return Spread(min=max(1, round(shape.min * scale)), max=max(1, round(shape.max * scale)))
    if isinstance(shape, Spread) and shape.sigma is not None:
        return Spread(median=max(1, mean / exp(shape.sigma**2 / 2)), sigma=shape.sigma)
    return max(1, round(mean))
