"""An open file's bytes, within the limits for a line and for a document."""

from collections.abc import Iterator
from io import BufferedIOBase

from dryserve.errors import InputError
from dryserve.workload.limits import MAX_DOCUMENT_BYTES, MAX_LINE_BYTES

CHUNK_BYTES = 1 << 18
TITLE_ROWS = 20  # the most that may stand above the data
NOT_TEXT = "not UTF-8 text. Save the file as CSV or JSONL in UTF-8, or as Parquet."


def check_document(path: str, size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path}: over {MAX_DOCUMENT_BYTES >> 30} GiB in one document. Convert it to JSONL.")


def whole(path: str, file: BufferedIOBase) -> bytearray:
    data = bytearray()
    while chunk := file.read(CHUNK_BYTES):
        data += chunk
        check_document(path, len(data))
    return data


def line_chunks(path: str, file: BufferedIOBase) -> Iterator[list[bytes]]:
    """Whole lines with their endings, many at a time."""
    while chunk := file.read(CHUNK_BYTES):
        rest = file.readline(MAX_LINE_BYTES)
        if len(rest) == MAX_LINE_BYTES:
            raise InputError(f"{path}: a line is longer than {MAX_LINE_BYTES >> 20} MiB. Put one request on each line.")
        yield (chunk + rest).splitlines(keepends=True)
