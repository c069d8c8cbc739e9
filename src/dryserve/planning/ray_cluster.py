"""Runs tasks on a Ray cluster."""

import json
from collections.abc import Generator
from typing import Any

from dryserve.errors import InputError
from dryserve.planning import tasks
from dryserve.planning.journal import release
from dryserve.planning.processes import Keep

_MOST_AT_ONCE = 1000  # enough to fill a cluster, or to make it grow; each wait costs time in proportion


class RayCluster:
    def __init__(self, address: str, jobs: int | None) -> None:
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray: pip install 'dryserve[ray]'") from None
        self._ray: Any = ray
        self._at_once = jobs or _MOST_AT_ONCE
        self._connected_here = not self._ray.is_initialized()
        if self._connected_here:
            try:
                self._ray.init(address=address, logging_level="ERROR", log_to_driver=False)
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None
        self._remote = self._ray.remote(num_cpus=1, max_retries=tasks.ATTEMPTS - 1)(_answer)

    def run(self, function: tasks.Function, lines: list[str], keep: Keep) -> Generator[tuple[str, str], None, None]:
        if not tasks.is_importable(function):
            raise InputError(f"Ray's workers cannot import {function.__qualname__}. Define it at the top of a module.")
        waiting = lines[::-1]
        running: dict[Any, str] = {}
        try:
            while waiting or running:
                while waiting and len(running) < self._at_once:
                    line = waiting.pop()
                    running[self._remote.remote(line, release())] = line
                (finished,), _ = self._ray.wait(list(running))
                line, reply = running.pop(finished), self._reply(finished)
                keep(line, reply)
                yield line, reply
        finally:
            for unfinished in running:
                self._ray.cancel(unfinished, force=True)

    def _reply(self, finished: Any) -> str:
        errors = self._ray.exceptions
        try:
            return str(self._ray.get(finished))
        except (errors.WorkerCrashedError, errors.NodeDiedError, errors.OutOfMemoryError):
            return tasks.death()
        except errors.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(f"A Ray worker failed: {cause} Each needs dryserve {release()} installed.") from None

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()


def _answer(line: str, wanted: str) -> str:
    if release() != wanted:
        return json.dumps({"refused": f"A Ray worker has dryserve {release()}. Install {wanted} on every node."})
    return tasks.answer(line)
