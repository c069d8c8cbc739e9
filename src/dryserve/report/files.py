"""The files that `--out` writes."""

import os
from collections.abc import Iterable
from typing import Any

import msgspec

from dryserve.errors import InputError
from dryserve.metrics.rows import csv_lines
from dryserve.simulation import Result


def to_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def prepare_folder(folder: str) -> None:
    """Call before a run, so that a bad folder does not cost one."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot make this folder ({error.strerror}). Choose another for --out.") from None


def write_result(result: Result, folder: str) -> None:
    write_files(
        {
            os.path.join(folder, "requests.csv"): csv_lines(result.results),
            os.path.join(folder, "summary.json"): [to_json(result.summary)],
        }
    )


def write_files(files: dict[str, Iterable[str]]) -> None:
    """Earlier files are replaced only once all the new ones are whole."""
    drafts = {path: f"{path}.{os.getpid()}.part" for path in files}
    try:
        for path, lines in files.items():
            with open(drafts[path], "w", encoding="utf-8", newline="") as file:
                file.writelines(lines)
        for path, draft in drafts.items():
            os.replace(draft, path)
    except OSError as error:
        raise InputError(f"{path}: cannot write this file ({error.strerror}). Choose another place.") from None
    finally:
        for draft in drafts.values():
            if os.path.exists(draft):
                os.remove(draft)
