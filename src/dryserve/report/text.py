"""Figures as words, and lines that fit the terminal."""

import sys
from collections.abc import Iterable, Sequence
from math import floor
from typing import Any

Json = dict[str, Any]

_LABEL = 14
_NARROWEST = 40  # a terminal is taken to have at least so many columns
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


class Prose(str):
    """A line that may be broken between words, unlike a command or the row of a table."""

    indent = 0  # of the lines that continue it


def prose(text: str, indent: int = 0, lead: str = "") -> str:
    line = Prose(f"{lead:<{indent}}{text}")
    line.indent = indent
    return line


def labelled(label: str, text: str) -> str:
    return prose(text, _LABEL, f"{label} ")


def unbroken(label: str, text: str) -> str:
    return str(labelled(label, text))


def columns(label: str, cells: Iterable[str], width: int = 11) -> str:
    return unbroken(label, "".join(f" {cell:>{width - 1}}" for cell in cells))


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], words: int = 0) -> tuple[list[str], list[str]]:
    """The lines of the head, and one for each row. The first `words` columns are not numbers."""
    from textwrap import wrap

    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    heads = [wrap(title, max(width, 1), break_long_words=False) for title, width in zip(titles, widths, strict=True)]
    widths = [max(width, *map(len, head)) for width, head in zip(widths, heads, strict=True)]
    height = max(map(len, heads))

    def line(cells: Sequence[str]) -> str:
        aligned = (f"{cell:{'<' if at < words else '>'}{widths[at]}}" for at, cell in enumerate(cells))
        return "  ".join(aligned).rstrip()

    head = zip(*([""] * (height - len(head)) + head for head in heads), strict=True)
    return list(map(line, head)), list(map(line, rows))


def terminal_width() -> int | None:
    """None for a pipe or a file, where a whole line is easier to search."""
    if not sys.stdout.isatty():
        return None
    from shutil import get_terminal_size

    return max(get_terminal_size().columns, _NARROWEST)


def printable(sections: Iterable[Sequence[str]]) -> str:
    """With an empty line between sections."""
    width = terminal_width()
    return "\n".join("".join(f"{_fitted(line, width)}\n" for line in section) for section in sections if section)


def _fitted(line: str, width: int | None) -> str:
    # Names from the user's files must not steer the terminal.
    text = "".join(char if char.isprintable() else " " for char in line)
    if width is None or len(text) <= width or not isinstance(line, Prose):
        return text
    from textwrap import fill

    return fill(text, width, subsequent_indent=" " * line.indent, break_long_words=False, break_on_hyphens=False)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def attained(share: float | None) -> str:
    """Never rounded up to a share that an SLO may ask for, which would make a narrow miss look like none."""
    if share and (share > 0.99 or round(1000 * share) % 10 == 0):
        share = floor(1000 * share + 1e-9) / 1000
    return percent(share)


def time_unit(seconds: float, fewest: int = 2) -> tuple[str, int]:
    """The name and length of the longest of which there are `fewest`."""
    return next((unit for unit in _TIME_UNITS if seconds >= fewest * unit[1]), ("s", 1))


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{figure(seconds)} s" if size == 1 else f"{seconds / size:,.1f} {unit}"
