"""JSONL, and JSON that is an array of records or a single one."""

import re
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any

import msgspec

from dryserve.errors import InputError
from dryserve.workload.files.chunks import NOT_TEXT, TITLE_ROWS, line_chunks, whole
from dryserve.workload.files.page import Page
from dryserve.workload.limits import BATCH

RECORDING_MARK = b'{"dryserve_record":'
# Fractions stay text, because a float cannot hold an epoch time to the nanosecond.
_decode = msgspec.json.Decoder(float_hook=str).decode


def opens_document(head: bytes) -> bool:
    return head.startswith(b"[") or (head.startswith(b"{") and head.splitlines()[0].rstrip().endswith((b"{", b"[")))


def check_no_title(path: str, head: bytes) -> None:
    """Refuses JSON records that come after comments, a Markdown fence or lines that no table has."""
    lines = head.splitlines()[:TITLE_ROWS]
    for at, line in enumerate(lines):
        if at and re.match(rb'\s*(\[\s*)?\{\s*"', b"".join(lines[at : at + 3])):
            title = lines[0].decode(errors="replace")[:60]
            raise InputError(f"{path}: {title!r} stands above the JSON, which has no titles or comments. Remove it.")
        if not line.startswith((b"#", b"//")) and re.search(rb'[,;|\t"]', line):
            return


def jsonl_pages(path: str, file: BufferedIOBase) -> Iterator[Page]:
    first, recorded = 1, False
    for lines in line_chunks(path, file):
        recorded = recorded or lines[0].startswith(RECORDING_MARK)
        if recorded and not lines[-1].endswith((b"\n", b"\r")) and not _is_whole(lines[-1]):
            lines.pop()  # The recorder is writing this line, or died while it was.
        page = Page(path, "line", range(first, first + len(lines)), lines)
        first += len(lines)
        if any(map(bytes.isspace, lines)):
            page.keep([at for at, line in enumerate(lines) if not line.isspace()])
        yield _decoded(page)


def _is_whole(line: bytes) -> bool:
    try:
        _decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return True


def document_pages(path: str, file: BufferedIOBase) -> Iterator[Page]:
    data = whole(path, file)
    try:
        document = msgspec.json.decode(data, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
    except UnicodeDecodeError:
        raise InputError(f"{path}: {NOT_TEXT}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        problem, line = _fault(error, data)
        raise InputError(f"{path}, line {line}: not a JSON array, nor one JSON object a line ({problem}).") from None
    items = document if isinstance(document, list) else [data]
    for first in range(0, len(items), BATCH):
        part = items[first : first + BATCH]
        yield _decoded(Page(path, "record", range(first + 1, first + 1 + len(part)), part))


def _decoded(page: Page) -> Page:
    records: list[Any] = []
    try:
        for text in page.records:
            record = _decode(text)
            if not isinstance(record, dict):
                raise ValueError("expected {...}")
            records.append(record)
    except UnicodeDecodeError:
        raise page.error(len(records), NOT_TEXT) from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        problem, _ = _fault(error, bytes(page.records[len(records)]))
        raise page.error(len(records), f"not a JSON object ({problem}). Correct or remove it.") from None
    page.records = records
    return page


def _fault(error: Exception, text: bytes | bytearray) -> tuple[str, int]:
    """The decoder's complaint with the text that it is about, and the line of that."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply", 1
    problem, _, place = str(error).partition(" (byte ")
    byte = int(place[:-1]) if place[:-1].isdigit() else len(text)
    found = text[byte : byte + 20].decode(errors="replace").strip()
    return f"{problem}, at {found!r}" if found else problem, text.count(b"\n", 0, byte) + 1
