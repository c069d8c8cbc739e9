"""Runs the points of a search on all local cores or on a Ray cluster, with the same results."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from dryserve.errors import InputError
from dryserve.planning.journal import Journal, keys
from dryserve.planning.processes import Processes, cores
from dryserve.planning.tasks import Function, request, result

if TYPE_CHECKING:
    from dryserve.planning.ray_cluster import RayCluster


class Workers:
    """A context manager. No process that it starts outlives it.

    At most `jobs` tasks run at once. Finished ones are kept in the file `journal`, and not run again.
    `progress` hears what share of the tasks is done.
    """

    def __init__(
        self,
        ray_address: str | None = None,
        jobs: int | None = None,
        journal: str | os.PathLike[str] | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        if jobs is not None and jobs < 1:
            raise InputError(f"--jobs is {jobs}. Give at least 1, or leave it out to use every core.")
        self._progress = progress
        self._done = 0
        with ExitStack() as stack:
            self._journal = None if journal is None else stack.enter_context(closing(Journal(journal)))
            self._runner = _runner(ray_address, jobs)
            stack.callback(self._runner.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def map(self, function: Function, tasks: Iterable[Any], later: int = 0) -> Iterator[tuple[int, Any]]:
        """(position, result) for each task, as they finish. What a task raises is raised here.

        `function` is at the top level of a module. Its tasks and results pass through JSON, wherever it runs.
        `later` is a guess, for the progress, at how many tasks will follow these.
        """
        positions: dict[str, list[int]] = {}
        for position, task in enumerate(tasks):
            positions.setdefault(request(function, task), []).append(position)
        expected = self._done + len(positions) + later
        for line, reply in self._replies(function, list(positions)):
            self._done += 1
            if self._progress is not None:
                self._progress(self._done / expected)
            for position in positions[line]:
                yield position, result(reply)

    def _replies(self, function: Function, lines: list[str]) -> Iterator[tuple[str, str]]:
        journal = self._journal
        key = keys(lines) if journal else {}
        known = {line: reply for line in lines if journal and (reply := journal.find(key[line]))}

        def keep(line: str, reply: str) -> None:
            if journal:
                journal.keep(key[line], reply)

        with closing(self._runner.run(function, [line for line in lines if line not in known], keep)) as fresh:
            self._stack.callback(fresh.close)  # an exception's traceback can keep an unfinished map alive
            yield from chain(known.items(), fresh)


def _runner(ray_address: str | None, jobs: int | None) -> "Processes | RayCluster":
    if ray_address is None:
        return Processes(jobs or cores())
    from dryserve.planning.ray_cluster import RayCluster

    return RayCluster(ray_address, jobs)
