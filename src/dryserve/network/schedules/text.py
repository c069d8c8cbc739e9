"""What the readers share: lines without comments, and numbers with limits."""

import re
from collections.abc import Iterator

from msgspec import Struct

from dryserve.errors import InputError
from dryserve.files import read_text

MOST_FILE_MIB = 256
MAX_MESSAGE_BYTES = 1 << 40
MAX_PICOSECONDS = 10**17

_LINE_END = re.compile(r"\r\n?")
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)


class Line(Struct, frozen=True):
    path: str
    number: int
    text: str

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}:{self.number}: {message}")

    def unsupported(self, what: str) -> InputError:
        return self.error(f"{what} is not supported by this version of dryserve.")

    def real(self, name: str, word: str, low: int, high: int) -> float:
        try:
            if low <= (value := float(word)) <= high:
                return value
        except ValueError:
            pass
        raise self.error(f"{name} must be a number from {low:,} to {high:,}, not {word[:30]!r}.")

    def whole(self, name: str, word: str, low: int = 0, high: int = 1 << 53) -> int:
        if word.isdecimal() and len(word) < 16 and low <= (number := int(word)) <= high:
            return number
        value = self.real(name, word, low, high)
        if not value.is_integer():
            raise self.error(f"{name} must be a whole number, not {word[:30]!r}.")
        return int(value)

    def pairs(self, words: list[str], known: tuple[str, ...]) -> dict[str, str]:
        pairs = dict(zip(words[::2], words[1::2], strict=False))
        for key in words[::2]:
            if key not in known:
                raise self.error(f"unknown word {key[:30]!r}. The words here are {', '.join(known)}.")
        if 2 * len(pairs) != len(words):
            raise self.error("each keyword must come once, with a value after it.")
        return pairs


def read_lines(path: str) -> Iterator[Line]:
    """Those that hold anything but a comment."""
    text = read_text(path, MOST_FILE_MIB, "a schedule or topology", "Split it.")
    text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), _LINE_END.sub("\n", text))
    return (Line(path, number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
