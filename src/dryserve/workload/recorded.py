"""A line of the file that `dryserve record` writes."""

from typing import Annotated

from msgspec import Meta, Struct

from dryserve.workload.limits import MAX_SIDE, MAX_TOKENS

VERSION = 1
BLOCK_BYTES = 64
ID_BYTES = 4  # a prompt of token ids is hashed as so many bytes for each
HASH_CHARS = 8
CLIENT_LEFT = 499
BROKEN = 502
UNSEEN_IMAGE = (1024, 768)  # the width and height of one that a request only names

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Size = Annotated[int, Meta(ge=0, le=1 << 40)]
Latency = Annotated[float, Meta(ge=0, le=1e12)]


class Seen(Struct, kw_only=True, omit_defaults=True):
    """An image. One that the request only named has no size."""

    hash: Annotated[str, Meta(min_length=1)]
    part: Size  # which of the prompt's parts stands for it
    width: Annotated[int, Meta(ge=0, le=MAX_SIDE)] = 0
    height: Annotated[int, Meta(ge=0, le=MAX_SIDE)] = 0


class Line(Struct, kw_only=True, omit_defaults=True):
    """One prompt. A reader ignores fields that it does not know, so a new one needs no new version."""

    dryserve_record: int  # the format's version; it comes first, and so marks the file
    recorder: str  # random, and new with each start and key
    id: int
    time: Annotated[float, Meta(ge=0, le=1e11)]
    api: str
    status: int
    e2e_ms: Latency
    input_tokens: Tokens
    output_tokens: Tokens  # of all `n` answers
    model: str = ""
    ttft_ms: Latency | None = None
    tpot_ms: Latency | None = None
    cached_tokens: Tokens | None = None
    estimated: bool = False  # the server gave no token counts for this prompt alone
    max_tokens: Tokens = 0
    priority: Annotated[int, Meta(ge=-(10**15), le=10**15)] = 0
    n: Annotated[int, Meta(ge=1, le=1 << 14)] = 1
    images: Size = 0  # parts of messages that are not text
    pictures: list[Seen] = []  # those of them that are images, in order
    adapter: str = ""  # SGLang's `lora_path`; `model` may name one too
    schema: str = ""  # a hash of the answer's grammar
    token_ids: bool = False
    # The request that this one continues, and how many of this prompt's bytes are that one's.
    parent: int | None = None
    parent_bytes: Size = 0
    holds_answer: bool = False
    # The bytes in each part of the prompt. Blocks begin anew with each part, and a hash covers all before it too.
    parts: list[Size] = []
    hashes: str = ""


def blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)
