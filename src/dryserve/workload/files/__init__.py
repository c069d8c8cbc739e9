"""CSV, JSONL, JSON and Parquet files as pages of records. The content tells which a file is."""

import os
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from io import BufferedIOBase
from typing import TYPE_CHECKING

from dryserve.errors import InputError
from dryserve.files import unreadable
from dryserve.workload.files.chunks import CHUNK_BYTES, check_document, whole
from dryserve.workload.files.json_pages import (
    RECORDING_MARK,
    check_no_title,
    document_pages,
    jsonl_pages,
    opens_document,
)
from dryserve.workload.files.page import Page, plain
from dryserve.workload.limits import FREE_GZIP_BYTES, MAX_GZIP_RATIO

if TYPE_CHECKING:
    from dryserve.workload.files.parquet import ParquetReader

__all__ = ["PREPLAY_MARK", "RECORDING_MARK", "Page", "first_bytes", "plain", "read_files", "read_pages", "trace_files"]

PREPLAY_MARK = b"\x89dryserve preplay\n"


def trace_files(path: str) -> list[str]:
    """The file itself, or the data files under a folder in order of name."""
    if not os.path.exists(path):
        raise InputError(f"{path}: no such file or folder. Check workload.trace.")
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        raise InputError(f"{path}: a trace cannot be a pipe or a device. Save it to a file first.")
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if _is_data(name)]
        files += [os.path.join(folder, name) for name in names if _is_data(name)]
    files = sorted(filter(os.path.isfile, files))
    if not files:
        raise InputError(f"{path}: the folder holds no trace files.")
    return files


def _is_data(name: str) -> bool:
    name = name.lower()
    return not name.startswith((".", "_", "readme", "license")) and not name.endswith((".md", ".yaml", ".yml"))


def first_bytes(path: str, count: int) -> bytes:
    """To tell what a file is. It is empty for one that cannot be read, which is left for its reader to report."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as file:
        return file.read(count)


def read_pages(path: str, needed: list[str] | None) -> Generator[Page, None, None]:
    return read_files([path], needed)


def read_files(paths: list[str], needed: list[str] | None) -> Generator[Page, None, None]:
    """The pages of one file after another. Columns that are not `needed` may come back empty."""
    with _Opener(needed) as opener:
        for path in paths:
            try:
                with open(path, "rb") as file:
                    is_packed = file.peek(2).startswith(b"\x1f\x8b")
                    yield from opener.unpacked(path, file) if is_packed else opener.pages(path, file, False)
            except OSError as error:
                raise unreadable(path, error) from None


class _Opener(ExitStack):
    def __init__(self, needed: list[str] | None) -> None:
        super().__init__()
        self._needed = needed
        self._parquet: ParquetReader | None = None

    def unpacked(self, path: str, file: BufferedIOBase) -> Iterator[Page]:
        import gzip
        import zlib

        class Bounded(gzip.GzipFile):
            def read(self, size: int | None = -1) -> bytes:
                if self.tell() > max(FREE_GZIP_BYTES, MAX_GZIP_RATIO * file.tell()):
                    raise InputError(f"{path}: it unpacks to over {MAX_GZIP_RATIO} times its size. Unpack it first.")
                return super().read(size)

        try:
            with Bounded(fileobj=file) as unpacked:
                yield from self.pages(path, unpacked, True)
        except (EOFError, zlib.error) as error:
            raise InputError(f"{path}: the gzip file is damaged or cut short ({error}).") from None

    def pages(self, path: str, file: BufferedIOBase, was_packed: bool) -> Iterator[Page]:
        head = file.read(CHUNK_BYTES)
        file.seek(len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0)
        head = head.removeprefix(BOM_UTF8).lstrip()
        if head.startswith(b"PAR1"):
            return self._parquet_pages(path, bytes(whole(path, file)) if was_packed else b"")
        if head.startswith(PREPLAY_MARK):
            raise InputError(f"{path}: a preplay file is read only as a whole trace, not in a folder or gzipped.")
        if opens_document(head):
            check_document(path, os.path.getsize(path))
            return document_pages(path, file)
        if head.startswith(b"{"):
            return jsonl_pages(path, file)
        check_no_title(path, head)
        from dryserve.workload.files.csv_pages import csv_pages

        return csv_pages(path, file, head)

    def _parquet_pages(self, path: str, contents: bytes) -> Iterator[Page]:
        from dryserve.workload.files.parquet import ParquetReader

        if self._parquet is None:
            self._parquet = ParquetReader()
            self.callback(self._parquet.close)
        return self._parquet.pages(path, contents, self._needed)
