"""Reading a user's file within a limit, and writing results so that no earlier one is lost."""

import os
from collections.abc import Iterable, Mapping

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
            # A piece at a time: one read would reserve the whole limit, and a pipe has no size to ask for.
            while len(pieces) <= most_mib and (piece := file.read(MIB)):
                pieces.append(piece)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if len(pieces) > most_mib:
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
    if os.path.isdir(path):
        raise InputError(f"{path}: cannot write this file, as it is a folder. Choose another place.")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise InputError(f"{path}: cannot write this file, as its folder does not exist. Choose another place.")


def write_files(files: Mapping[str, Contents]) -> None:
    """Earlier files are replaced only once all the new ones are whole."""
    for path in files:
        check_place(path)
    drafts = {path: f"{path}.{os.getpid()}.part" for path in files}
    try:
        for path, pieces in files.items():
            with open(drafts[path], "wb") as file:
                file.writelines(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
        with uninterrupted():  # or new files would lie beside old ones
            for path, draft in drafts.items():
                os.replace(draft, path)
    except OSError as error:
        raise InputError(f"{path}: cannot write this file ({error.strerror}). Choose another place.") from None
    finally:
        for draft in drafts.values():
            if os.path.exists(draft):
                os.remove(draft)
