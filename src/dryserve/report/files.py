"""The files that `--out` writes."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dryserve.errors import InputError
from dryserve.files import to_json, write_files

if TYPE_CHECKING:
    from dryserve.simulation import Result


def write_result(
    result: "Result", folder: str | None, perfetto: str | None = None, goal: tuple[str, Iterable[str]] | None = None
) -> None:
    """`goal` is a path and its text."""
    files: dict[str, Iterable[str]] = {}
    if folder:
        from dryserve.metrics.rows import csv_lines
        from dryserve.report.page import render
        from dryserve.report.run_page import run_page

        files[os.path.join(folder, "requests.csv")] = csv_lines(result.results)
        files[os.path.join(folder, "report.html")] = render(run_page(result))
        files[os.path.join(folder, "summary.json")] = [to_json(result.summary)]
    if perfetto:
        from dryserve.report.perfetto import perfetto_trace

        _add_file(files, "--perfetto", perfetto, [perfetto_trace(result.results)])
    if goal:
        _add_file(files, "--goal", *goal)
    write_files(files)


def _add_file(files: dict[str, Iterable[str]], option: str, path: str, text: Iterable[str]) -> None:
    if os.path.realpath(path) in map(os.path.realpath, files):
        raise InputError(f"{path}: another option writes this file too. Choose another for {option}.")
    files[path] = text
