"""Reading a user's file within a limit, and writing results so that no earlier one is lost."""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec

from dryserve.errors import InputError
from dryserve.runtime import uninterrupted
from dryserve.units import MIB

Contents = Iterable[str] | Iterable[bytes]


def unreadable(path: str, error: OSError | ValueError) -> InputError:
    return InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.")


def read_bytes(path: str, most_mib: int, kind: str, remedy: str = "Is it the right file?") -> bytes:
    """`kind` names what the limit is for, as in "a graph"."""
    pieces: list[bytes] = []
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > most_mib * MIB
            # A piece at a time: one read would reserve the whole limit, and a pipe has no size to ask for.
            while not too_large and (piece := file.read(MIB)):
                pieces.append(piece)
                too_large = len(pieces) > most_mib
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if too_large:
        raise InputError(f"{path}: is larger than {most_mib} MiB, the limit for {kind}. {remedy}")
    return b"".join(pieces)


def read_text(path: str, most_mib: int, kind: str, remedy: str = "Is it the right file?") -> str:
    data = read_bytes(path, most_mib, kind, remedy)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def prepare_folder(folder: str) -> None:
    """Call before a run, so that a bad folder does not cost one."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot make this folder ({error.strerror}). Choose another for --out.") from None


def check_place(path: str) -> None:
    """Call before a run, so that a bad path does not cost one."""
    folder = os.path.dirname(_behind_links(path)) or "."
    if os.path.isdir(path):
        raise _unwritable(path, "it is a folder")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise _unwritable(path, "it is read-only")
    if _stream(path) is not None:
        return
    if not os.path.isdir(folder):
        raise _unwritable(path, "its folder does not exist")
    if not os.access(folder, os.W_OK):
        raise _unwritable(path, "its folder is read-only")


def check_apart(outputs: Iterable[str], inputs: Iterable[str]) -> None:
    """Call before a run, so that its results do not replace what it read."""
    read = {os.path.realpath(path) for path in inputs if os.path.isfile(path)}
    for path in outputs:
        if os.path.realpath(path) in read:
            raise _unwritable(path, "the command reads it")


def write_files(files: Mapping[str, Contents]) -> None:
    """Earlier files are replaced only once all the new ones are whole. Links to them and their permissions stay."""
    for path in files:
        check_place(path)
    drafts = {path: f"{_behind_links(path)}.{os.getpid()}.part" for path in files if _stream(path) is None}
    try:
        for path, pieces in files.items():
            _write(path, drafts.get(path), pieces)
        with uninterrupted():  # or new files would lie beside old ones
            for path, draft in drafts.items():
                os.replace(draft, _behind_links(path))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot write this file ({error.strerror}). Choose another place.") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                os.remove(draft)


def _write(path: str, draft: str | None, pieces: Contents) -> None:
    place = draft or _stream(path) or path
    with open(place, "wb", closefd=isinstance(place, str)) as file:
        if draft:
            with suppress(OSError):  # no earlier file, or a file system without permissions
                os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
        file.writelines(piece.encode() if isinstance(piece, str) else piece for piece in pieces)


def _stream(path: str) -> str | int | None:
    """What to open where `path` cannot be replaced: a pipe, a device, or this process's own output."""
    with suppress(OSError):
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            return path
        for descriptor in (1, 2):  # as with `/dev/stdout > FILE`; opened again, it would be written from its start
            if os.path.samestat(found, os.fstat(descriptor)):
                return descriptor
    return None


def _behind_links(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else path


def _unwritable(path: str, reason: str) -> InputError:
    return InputError(f"{path}: cannot write this file, as {reason}. Choose another place.")
