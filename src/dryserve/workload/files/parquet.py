"""Parquet, which Polars decodes in a process of its own: on a damaged file it may print a panic, or abort."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from dryserve.errors import InputError
from dryserve.workload.files.page import Page, plain
from dryserve.workload.limits import BATCH

_SLICE_ROWS = 64 * BATCH
_Columns = dict[str, list[Any]]


class _Job(msgspec.Struct):
    """The answer is a line of JSON for each page's columns, then one for the fault, which is "" if there was none."""

    path: bytes
    contents: bytes  # of a file that was gzipped
    needed: list[str] | None


class ParquetReader:
    """One process serves any number of files, each read to its end before the next."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # or Ctrl-C would look like a damaged file
        )

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def pages(self, path: str, contents: bytes, needed: list[str] | None) -> Iterator[Page]:
        jobs, answers = self._process.stdin, self._process.stdout
        assert jobs is not None and answers is not None
        jobs.write(msgspec.json.encode(_Job(os.fsencode(os.path.abspath(path)), contents, needed)) + b"\n")
        jobs.flush()
        first = 1
        while (line := answers.readline()).endswith(b"}\n"):
            columns = msgspec.json.decode(line, type=_Columns)
            records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            yield Page(path, "row", range(first, first + len(records)), records)
            first += len(records)
        fault = msgspec.json.decode(line) if line.endswith(b"\n") else "it is damaged, or too large for the memory"
        if fault:
            raise InputError(f"{path}: not a readable Parquet file ({fault}). Export it again.")


def _columns(job: _Job) -> Iterator[_Columns]:
    import polars as pl

    table = pl.scan_parquet(job.contents or os.fsdecode(job.path), glob=False)
    if job.needed is not None:
        tops = {plain(name.split(".")[0]) for name in job.needed}
        unused = [name for name in table.collect_schema() if plain(name.split(".")[0]) not in tops]
        table = table.with_columns(pl.lit(None).alias(name) for name in unused)
    # Python's dates and durations end at microseconds, so both go on as text.
    table = table.with_columns(
        pl.selectors.datetime().dt.convert_time_zone("UTC").dt.to_string("%FT%T%.9f"),
        pl.selectors.duration().dt.total_nanoseconds().cast(pl.String) + "ns",
    )
    first = 0
    while (part := table.slice(first, _SLICE_ROWS).collect()).height:
        first += part.height
        for frame in part.iter_slices(BATCH):
            yield frame.to_dict(as_series=False)


def _serve() -> None:
    answers = sys.stdout.buffer
    for line in sys.stdin.buffer:
        fault = ""
        try:
            for columns in _columns(msgspec.json.decode(line, type=_Job)):
                answers.write(msgspec.json.encode(columns) + b"\n")
        except Exception as error:  # a panic is none of these, and ends the process
            fault = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        answers.write(msgspec.json.encode(fault) + b"\n")
        answers.flush()


if __name__ == "__main__":
    _serve()
