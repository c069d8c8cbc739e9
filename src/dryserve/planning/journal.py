"""The finished tasks of a search, one to a line of JSON, so that the search can resume."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any

from dryserve.errors import InputError


@cache
def release() -> str:
    from importlib.metadata import version

    return version("dryserve")


@cache
def _installation() -> str:
    """A clone's models and tables change while its release stays the same."""
    stamps = _stamps(os.path.dirname(os.path.dirname(__file__)), deep=True)
    return sha256(repr(sorted(one for one in stamps if "__pycache__" not in one[0])).encode()).hexdigest()


class Journal:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._replies: dict[str, str] = {}
        self._lock = threading.Lock()
        try:
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
            self._file.seek(0)
            text = self._file.read()
            if text and not text.endswith(b"\n"):
                self._file.write(b"\n")  # a torn line must not spoil the next
        except OSError as error:
            raise InputError(f"Cannot keep the search's journal in {path}: {error.strerror}.") from None
        for line in text.splitlines():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self._replies[entry["key"]] = json.dumps({"result": entry["result"]})

    def find(self, key: str) -> str | None:
        return self._replies.get(key)

    def keep(self, key: str, reply: str) -> None:
        """A failure is not kept: its cause may be gone next time."""
        outcome = json.loads(reply)
        if "result" in outcome:
            with self._lock, suppress(OSError):  # a full disk costs the chance to resume, not the search
                self._replies[key] = reply
                self._file.write(json.dumps({"key": key, **outcome}).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


def keys(lines: list[str]) -> dict[str, str]:
    """For each request, a digest of all that its result depends on."""
    stamps = cache(stamps_of)
    found = {}
    for line in lines:
        files = [stamps(text) for text in _strings(json.loads(line))]
        found[line] = sha256(json.dumps([release(), _installation(), line, files]).encode()).hexdigest()
    return found


def stamps_of(text: str) -> str:
    """A digest of the size and time of the files that the text names, as a whole or in the words of a command."""
    words = {word.strip("'\"") for word in text.replace("=", " ").split()} - {text}
    is_place = os.path.isabs(text) and text.strip(os.sep) != ""  # a value such as "/" or "." names no trace
    found = [*_stamps(text, deep=is_place), *(stamp for word in words for stamp in _stamps(word, deep=False))]
    return sha256(repr(sorted(found)).encode()).hexdigest()


def _stamps(name: str, deep: bool) -> Iterator[tuple[str, int, int]]:
    paths = [os.path.expanduser(name)]
    if os.path.isdir(paths[0]):
        for folder, _, files in os.walk(paths.pop()):
            paths += [os.path.join(folder, file) for file in files]
            if not deep:
                break
    for path in paths:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            yield os.path.abspath(path), status.st_size, status.st_mtime_ns


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
