"""Consecutive records of a file, whatever its format, and their columns."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from dryserve.errors import InputError


def plain(name: str) -> str:
    """A column's name, whatever its letter case and word separators."""
    return "".join(name.lower().replace("-", " ").replace("_", " ").split())


class Page:
    """Its records are lists under a header, or else mappings. `noun` is what `numbers` count, such as "line"."""

    def __init__(
        self, path: str, noun: str, numbers: Sequence[int], records: list[Any], header: list[str] | None = None
    ) -> None:
        self.path = path
        self.noun = noun
        self.numbers = numbers
        self.records = records
        self.header = header
        self.decimal_comma = False
        self._keys: list[str] = []

    def place(self, at: int) -> str:
        return f"{self.path}, {self.noun} {self.numbers[at]}"

    def error(self, at: int, message: str) -> InputError:
        return InputError(f"{self.place(at)}: {message}")

    def keep(self, positions: Sequence[int]) -> None:
        self.numbers = [self.numbers[at] for at in positions]
        self.records = [self.records[at] for at in positions]
        self._keys = []

    def names(self) -> list[str]:
        """The top-level columns."""
        if self.header:
            return self.header
        self._keys = self._keys or _keys(self.records)
        return self._keys

    def column(self, name: str) -> list[Any]:
        """One value for each record, None where it has none. Dots lead into nested records."""
        if self.header is None:
            return _dig(self.records, name, self)
        places = [at for at, title in enumerate(self.header) if title == name]
        places = places or [at for at, title in enumerate(self.header) if plain(title) == plain(name)]
        if len(places) > 1:
            raise InputError(f"{self.path}: the header has {len(places)} columns named {name}; rename the others.")
        return [row[places[0]] for row in self.records] if places else [None] * len(self.records)


def _keys(records: list[Any]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(records)))


def _dig(records: list[Any], name: str, page: Page | None = None) -> list[Any]:
    """`page` is given if these are its own records, whose keys it knows."""
    values = [record.get(name) for record in records]
    if None not in values:
        return values
    # Keys may hold dots of their own, as OpenTelemetry's attributes do.
    wanted = plain(name)
    for key in page.names() if page else _keys(records):
        if key != name and plain(key) == wanted:
            others = [record.get(key) for record in records]
        elif wanted.startswith(plain(key) + "."):
            inner = [_mapping(record.get(key)) for record in records]
            others = _dig(inner, name.split(".", key.count(".") + 1)[-1])
        else:
            continue
        values = [other if value is None else value for value, other in zip(values, others, strict=True)]
    return values


def _mapping(value: object) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(at): item for at, item in enumerate(value)}
    return value if isinstance(value, dict) else {}
