"""CSV, with any usual separator, titles above its header, and empty rows."""

import csv
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from itertools import chain, islice

from dryserve.errors import InputError
from dryserve.workload.files.chunks import NOT_TEXT, TITLE_ROWS, line_chunks
from dryserve.workload.files.page import Page
from dryserve.workload.limits import BATCH, MAX_LINE_BYTES


def csv_pages(path: str, file: BufferedIOBase, head: bytes) -> Iterator[Page]:
    """`head` is the start of the file, which may end within a character."""
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = map(bytes.decode, chain.from_iterable(line_chunks(path, file)))
    reader = csv.reader(())
    try:
        separator, title_rows = _shape(head.decode(errors="ignore").splitlines(keepends=True)[: 2 * TITLE_ROWS])
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        header = next(islice(filter(_filled, reader), title_rows, None), [])
        first = reader.line_num + 1
        while rows := list(islice(reader, BATCH)):
            one_line_each = reader.line_num + 1 - first == len(rows)
            numbers = range(first, first + len(rows)) if one_line_each else _first_lines(first, rows)
            first = reader.line_num + 1
            page = Page(path, "line", numbers, rows, header)
            page.decimal_comma = separator == ";"
            yield _regular(page, header)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not valid CSV ({error}). Check its quotes.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}, line {reader.line_num + 1}: {NOT_TEXT}") from None


def _filled(row: Iterable[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _shape(lines: list[str]) -> tuple[str, int]:
    """The separator, and the rows above the header, which is the first of the rows that hold the most names."""
    best, shape = 1, (",", 0)
    for separator in ",;\t|":
        rows = filter(_filled, csv.reader(lines, delimiter=separator, skipinitialspace=True))
        for at, row in enumerate(islice(rows, TITLE_ROWS)):
            names = sum(1 for cell in row if cell.strip() and not cell.strip()[0].isdigit())
            if names > best and names == _filled(row):
                best, shape = names, (separator, at)
            if sum(cell.strip().isdigit() for cell in row) >= 2 and best > 1:
                break  # Token counts: the data has begun.
    return shape


def _first_lines(first: int, rows: list[list[str]]) -> list[int]:
    numbers = []
    for row in rows:
        numbers.append(first)
        first += 1 + sum(cell.count("\n") for cell in row)
    return numbers


def _regular(page: Page, header: list[str]) -> Page:
    """Without empty rows and repeated headers, and without the header's last columns if they have no name."""
    rows, width = page.records, len(header)
    if set(map(len, rows)) == {width} and all(map(any, rows)) and header not in rows:
        return page
    page.keep([at for at, row in enumerate(rows) if row and _filled(row) and row != header])
    named = max((count for count, name in enumerate(header, 1) if name.strip()), default=0)
    page.header = header[:named]
    for at, row in enumerate(page.records):
        if len(row) < named or _filled(row[width:]):
            problem = f"{len(row)} cells, the first {row[0][:40]!r}, but the header has {width}"
            raise page.error(at, f"{problem}. Correct or remove the row.")
    return page
