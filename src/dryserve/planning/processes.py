"""Runs tasks on this machine's cores.

The workers are fresh interpreters, not `multiprocessing`'s, which would run an unguarded script of the user's again.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from queue import SimpleQueue

from dryserve.planning import tasks

_PATIENCE_S = 0.5  # of work in this process, after which workers repay their start
Keep = Callable[[str, str], None]  # hears a request and its reply


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", tasks.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is the search's to handle
        )

    def ask(self, line: str) -> str | None:
        """None if the worker has died."""
        assert self._process.stdin and self._process.stdout
        try:
            print(line, file=self._process.stdin, flush=True)
            reply: str = self._process.stdout.readline()
        except OSError:
            return None
        return reply[:-1] if reply.endswith("\n") else None

    def kill(self) -> None:
        """With whatever it has started, such as a real scheduler."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with suppress(OSError):
            self._process.communicate()


class Processes:
    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._idle: list[_Worker] = []
        self._patience_s = _PATIENCE_S

    def run(self, function: tasks.Function, lines: list[str], keep: Keep) -> Generator[tuple[str, str], None, None]:
        """(request, reply) as they finish. This process works alone at first; workers join even if it is busy."""
        helpers = min(self._jobs, len(lines)) if tasks.is_importable(function) else 1
        crew = _Crew(lines, self._idle, keep)
        left = len(lines)
        try:
            if helpers > 1:
                crew.hire(helpers - 1, self._patience_s)
            while (helpers <= 1 or self._patience_s > 0) and (line := crew.take()) is not None:
                start = time.monotonic()
                reply = tasks.answer_here(function, line)
                self._patience_s -= time.monotonic() - start
                keep(line, reply)
                left -= 1
                yield line, reply
            if left:
                crew.hire(1, 0)
            for _ in range(left):
                yield crew.finished()
        finally:
            crew.dismiss()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class _Crew:
    """The threads that feed workers with one list of tasks."""

    def __init__(self, lines: list[str], idle: list[_Worker], keep: Keep) -> None:
        self._waiting = deque(lines)
        self._idle = idle
        self._keep = keep
        self._busy: set[_Worker] = set()
        self._threads: list[threading.Thread] = []
        self._replies: SimpleQueue[tuple[str, str] | Exception] = SimpleQueue()
        self._dismissed = threading.Event()
        self._lock = threading.Lock()

    def hire(self, count: int, delay_s: float) -> None:
        for _ in range(count):
            thread = threading.Thread(target=self._feed, args=(delay_s,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def take(self) -> str | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def finished(self) -> tuple[str, str]:
        outcome = self._replies.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def dismiss(self) -> None:
        with self._lock:
            self._dismissed.set()
            self._waiting.clear()
            for worker in self._busy:
                worker.kill()
        for thread in self._threads:
            thread.join()

    def _feed(self, delay_s: float) -> None:
        self._dismissed.wait(max(delay_s, 0))
        try:
            while (line := self.take()) is not None:
                reply = next(filter(None, (self._ask(line) for _ in range(tasks.ATTEMPTS))), tasks.death())
                self._keep(line, reply)
                self._replies.put((line, reply))
        except Exception as error:  # or the search would wait for ever
            self._replies.put(error)

    def _ask(self, line: str) -> str | None:
        with self._lock:
            if self._dismissed.is_set():
                return None
            worker = self._idle.pop() if self._idle else _Worker()
            self._busy.add(worker)
        reply = worker.ask(line)
        with self._lock:
            self._busy.remove(worker)
            if reply is not None and not self._dismissed.is_set():
                self._idle.append(worker)
                return reply
        worker.close()
        return reply
