"""The prompts to run: lines of text, or the rows of an autobench or ShareGPT file."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from msgspec import Struct

from dryserve.errors import InputError
from dryserve.files import unreadable
from dryserve.workload import cells
from dryserve.workload.files import Page, first_bytes, read_pages
from dryserve.workload.limits import MAX_LINE_BYTES, MAX_SPAN_NS, MAX_YEARS
from dryserve.workload.prompts import message_images, turn_text

_COLUMNS = ("messages", "prompt", "conversations", "conversation")
_CAPS = ("output_len", "max_tokens", "max_completion_tokens")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_ROWS = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"|\x1f\x8b|PAR1')  # JSON records, gzip or Parquet

Message = dict[str, str]


class Prompt(Struct):
    """It has one of `text`, `messages` and `ids`."""

    place: str  # in its file, for an error
    text: str = ""
    messages: list[Message] = []
    ids: list[int] = []
    max_tokens: int = 0
    arrival_ns: int | None = None


def read_prompts(path: str, limit: int | None = None) -> list[Prompt]:
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        raise InputError(f"{path}: prompts cannot come from a pipe. Save them to a file first.")
    has_rows = _ROWS.match(first_bytes(path, 4096)) or path.lower().endswith((".csv", ".tsv", ".json", ".jsonl"))
    prompts = list(islice(_rows(path) if has_rows else _lines(path), limit))
    if not prompts:
        raise InputError(f"{path}: it holds no prompts.")
    _start_clock(prompts)
    return prompts


def _start_clock(prompts: list[Prompt]) -> None:
    times = [prompt.arrival_ns for prompt in prompts if prompt.arrival_ns is not None]
    origin = min(times, default=0)
    for prompt in prompts if times else ():
        if prompt.arrival_ns is None or prompt.arrival_ns - origin > MAX_SPAN_NS:
            raise InputError(f"{prompt.place}: its timestamp is missing, or over {MAX_YEARS} years after the first.")
        prompt.arrival_ns -= origin


def _lines(path: str) -> Iterator[Prompt]:
    """A line at a time, so that `--limit` can take the start of a large corpus."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1):
                if len(line) == MAX_LINE_BYTES:
                    raise InputError(f"{path}, line {number}: over {MAX_LINE_BYTES >> 20} MiB. Put one prompt a line.")
                if text := line.strip():
                    yield Prompt(f"{path}, line {number}", text)
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


def _rows(path: str) -> Iterator[Prompt]:
    with closing(read_pages(path, None)) as pages:
        for page in (page for page in pages if page.records):
            caps = [cells.counts(page, name, page.column(name), True) for name in _CAPS]
            columns, times = [page.column(name) for name in _COLUMNS], _times(page)
            pictured = [a or b for a, b in zip(message_images(page), page.column("image_data"), strict=True)]
            for at in range(len(page.records)):
                if pictured[at]:
                    raise page.error(at, "the prompt has an image, and preplay takes only text. Remove it.")
                prompt = _prompt(page, at, *(column[at] for column in columns))
                if prompt.text or prompt.messages or prompt.ids:
                    prompt.max_tokens, prompt.arrival_ns = next((cap[at] for cap in caps if cap[at]), 0), times[at]
                    yield prompt


def _times(page: Page) -> list[int] | list[None]:
    values = page.column("timestamp")
    if not any(map(cells.label, values)):
        return [None] * len(values)
    if cells.is_number(values[0]):
        return cells.numbers_ns(page, "timestamp", values, cells.UNIT_NS["ms"])
    return cells.dates_ns(page, "timestamp", values)


def _prompt(page: Page, at: int, messages: Any, given: Any, *conversations: Any) -> Prompt:
    """It is empty for a conversation in which nothing is asked."""
    place, given = page.place(at), messages or given
    turns = next((one for one in conversations if isinstance(one, list)), None)
    if turns is not None:
        chat = [_message(page, at, turn) for turn in turns]
        asked = next((count for count, turn in enumerate(chat, 1) if turn["role"] == "user" and turn["content"]), 0)
        return Prompt(place, messages=chat[:asked])
    if isinstance(given, str) and given:
        return Prompt(place, given)
    if isinstance(given, list) and given:
        if all(type(token) is int for token in given):
            return Prompt(place, ids=given)
        if len(given) == 1 and given[0] and isinstance(given[0], str | list):  # autobench's list of one turn
            return _prompt(page, at, None, given[0])
        if all(isinstance(turn, dict) for turn in given):
            return Prompt(place, messages=[_message(page, at, turn) for turn in given])
    raise page.error(at, "no prompt. Give `prompt` (one text, or token ids), `messages` or `conversations`.")


def _message(page: Page, at: int, turn: Any) -> Message:
    role = str(turn.get("role", turn.get("from", "user"))).strip().lower() if isinstance(turn, dict) else "user"
    return {"role": _ROLES.get(role, role), "content": turn_text(page, at, turn).decode()}
