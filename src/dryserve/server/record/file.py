"""The recording on disk. A thread writes it, so that a slow or full disk holds up no request."""

import fcntl
import os
import stat
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

import msgspec

from dryserve.errors import InputError
from dryserve.server.listening import say
from dryserve.workload.files import RECORDING_MARK
from dryserve.workload.limits import MAX_LINE_BYTES
from dryserve.workload.recorded import Line

_BACKLOG_BYTES = 64 << 20


class RecordingFile:
    """Adds to a recording, and touches no other kind of file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.written = 0
        self._skipped = self._failed = 0  # each counter belongs to one thread
        self._queued_bytes = self._done_bytes = 0
        self._said: set[str] = set()
        self._queue: SimpleQueue[bytes] = SimpleQueue()
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another --out.") from None
        try:
            self._size = self._claim()
        except BaseException:
            os.close(self._fd)
            raise
        self._writer = Thread(target=self._write_all, daemon=True)
        self._writer.start()

    @property
    def lost(self) -> int:
        return self._skipped + self._failed

    def add(self, line: Line) -> None:
        data = msgspec.json.encode(line) + b"\n"
        if self._queued_bytes - self._done_bytes + len(data) > _BACKLOG_BYTES:
            self.skip(f"{self.path} is written too slowly")
            return
        self._queued_bytes += len(data)
        self._queue.put(data)

    def skip(self, cause: str) -> None:
        self._skipped += 1
        self._say_once(cause)

    def close(self) -> None:
        self._queue.put(b"")
        self._writer.join()
        os.close(self._fd)

    def _claim(self) -> int:
        """Where the next line goes."""
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode) or not RECORDING_MARK.startswith(self._read(0, len(RECORDING_MARK))):
            raise InputError(f"{self.path}: exists, and is not a recording. Choose another --out.")
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{self.path}: another recorder is writing it. Choose another --out.") from None
        except OSError:
            pass  # This file system has no locks.
        size = os.fstat(self._fd).st_size
        last = b"" if self._read(max(0, size - 1), 1) == b"\n" else self._read(max(0, size - MAX_LINE_BYTES), size)
        last = last.rpartition(b"\n")[2]
        self._unended = _is_whole(last)
        self._torn = bool(last) and not self._unended
        return size - len(last) if self._torn else size

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._fd, min(size, MAX_LINE_BYTES), start)

    def _write_all(self) -> None:
        while data := self._queue.get():
            try:
                self._write(b"\n" + data if self._unended else data)
                self.written += 1
            except OSError as error:
                self._failed += 1
                self._say_once(f"{self.path} cannot be written ({error.strerror})")
                with suppress(OSError):
                    os.ftruncate(self._fd, self._size)
            self._done_bytes += len(data)

    def _write(self, data: bytes) -> None:
        """Only whole lines count, and the next goes in place of a torn one."""
        if self._torn:
            os.ftruncate(self._fd, self._size)
        self._torn, done = True, 0
        while done < len(data):
            done += os.pwrite(self._fd, data[done:], self._size + done)
        self._size += done
        self._torn = self._unended = False

    def _say_once(self, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            say(f"dryserve: {cause}. The traffic passes, unrecorded while this lasts.")


def _is_whole(line: bytes) -> bool:
    try:
        return bool(msgspec.json.decode(line, type=msgspec.Raw))
    except (ValueError, RecursionError):
        return False
