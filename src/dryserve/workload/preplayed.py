"""The file that `dryserve preplay` writes: a mark, then one MessagePack map."""

import os
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from dryserve.errors import InputError
from dryserve.files import read_bytes, write_files
from dryserve.workload.files import PREPLAY_MARK
from dryserve.workload.limits import MAX_DOCUMENT_BYTES, MAX_SPAN_NS, MAX_TOKENS

VERSION = 1
Choices = NDArray[np.unsignedinteger]  # experts, by token, layer and pick
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class Played(Struct, kw_only=True, omit_defaults=True):
    input_tokens: Tokens
    output_tokens: Tokens  # with the token that stopped it
    max_tokens: Tokens
    stop: Literal["stop", "length"]
    arrival_ns: Annotated[int, Meta(ge=0, le=MAX_SPAN_NS)] | None = None
    # Its prompt opens with `shared` tokens of the earlier request `parent`, and with no more of any earlier one.
    parent: Annotated[int, Meta(ge=0)] = 0
    shared: Annotated[int, Meta(ge=0)] = 0
    choices: bytes = b""

    @property
    def forwarded(self) -> int:
        """The last generated token never passes through the model."""
        return self.input_tokens + self.output_tokens - 1


class _Header(Struct):
    version: int


class Preplay(Struct, kw_only=True):
    """A dense model has no layers of experts."""

    version: int = VERSION
    layers: Annotated[int, Meta(ge=0, le=1024)] = 0
    experts: Annotated[int, Meta(ge=0, le=1 << 14)] = 0
    active: Annotated[int, Meta(ge=0, le=1024)] = 0
    requests: list[Played]

    @property
    def dtype(self) -> str:
        return "u1" if self.experts <= 256 else "<u2"

    def choices(self, played: Played) -> Choices:
        return np.frombuffer(played.choices, self.dtype).reshape(played.forwarded, self.layers, self.active)


def write_preplay(path: str, preplay: Preplay) -> None:
    write_files({path: (PREPLAY_MARK, msgspec.msgpack.encode(preplay))})


def read_preplay(path: str) -> Preplay:
    if os.path.getsize(path) > MAX_DOCUMENT_BYTES:  # refused before it fills the memory
        raise InputError(f"{path}: over {MAX_DOCUMENT_BYTES >> 30} GiB. Run dryserve preplay on fewer prompts.")
    data = memoryview(read_bytes(path, MAX_DOCUMENT_BYTES >> 20, "a preplay file"))[len(PREPLAY_MARK) :]
    try:
        if (version := msgspec.msgpack.decode(data, type=_Header).version) != VERSION:
            raise InputError(f"{path}: a preplay file of version {version}, not {VERSION}. Upgrade dryserve.")
        preplay = msgspec.msgpack.decode(data, type=Preplay)
        problem = _problem(preplay)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        problem = str(error)
    if problem:
        raise InputError(f"{path}: the preplay file is damaged ({problem}). Run dryserve preplay again.")
    return preplay


def _problem(preplay: Preplay) -> str:
    requests = preplay.requests
    if not requests:
        return "it holds no requests"
    if preplay.layers and not 1 <= preplay.active <= preplay.experts:
        return f"tokens take {preplay.active} of {preplay.experts} experts"
    token_bytes = preplay.layers * preplay.active * np.dtype(preplay.dtype).itemsize
    for at, one in enumerate(requests):
        if one.output_tokens > one.max_tokens or (one.arrival_ns is None) != (requests[0].arrival_ns is None):
            return f"request {at} has a wrong length or time"
        if one.shared and (one.parent >= at or one.shared > min(one.input_tokens, requests[one.parent].input_tokens)):
            return f"request {at} shares tokens that no earlier one has"
        if len(one.choices) != one.forwarded * token_bytes:
            return f"request {at} lacks the experts of its {one.forwarded} tokens"
        if preplay.layers and int(preplay.choices(one).max()) >= preplay.experts:
            return f"request {at} names an expert that the model lacks"
    return ""
