"""The arguments by which any search is given its workers."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dryserve.cli.progress import progress_bar

if TYPE_CHECKING:
    from dryserve.planning.workers import Workers


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, metavar="N", help="simulations at once (default: one for each core)")
    parser.add_argument("--ray", metavar="ADDRESS", help="simulate on this Ray cluster")


@contextmanager
def open_workers(arguments: Namespace, key: str) -> Iterator["Workers"]:
    """`key` is any text that names the search. One that was cut short resumes under the same key."""
    from dryserve.planning.workers import Workers

    journal = _journal(key)
    try:
        with (
            progress_bar("Searching") as progress,
            Workers(arguments.ray, arguments.jobs, journal, progress) as workers,
        ):
            yield workers
    except BaseException:
        if journal and os.path.isfile(journal) and os.path.getsize(journal):
            print("dryserve: the finished points are kept. The same command resumes the search.", file=sys.stderr)
        else:
            _remove(journal)
        raise
    _remove(journal)


def _journal(key: str) -> str | None:
    from hashlib import sha256

    from platformdirs import user_cache_dir

    folder = os.path.join(user_cache_dir("dryserve"), "searches")
    with suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    if not os.access(folder, os.W_OK):
        print(f"dryserve: cannot write to {folder}, so this search cannot be resumed.", file=sys.stderr)
        return None
    return os.path.join(folder, sha256(os.fsencode(key)).hexdigest()[:32] + ".jsonl")


def _remove(journal: str | None) -> None:
    if journal:
        with suppress(FileNotFoundError):
            os.remove(journal)
