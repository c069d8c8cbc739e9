"""Reading a table of measured steps."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from dryserve.cost.base import Batch
from dryserve.errors import InputError
from dryserve.workload.cells import counts, label, numbers_ns
from dryserve.workload.files import Page, plain, read_pages

_MOST_REQUESTS = 65_536
_LONGEST_MS = 1e6
_Pairs = list[tuple[Annotated[int, Meta(ge=1, le=10**9)], Annotated[int, Meta(ge=0, le=10**9)]]]


class Shape(NamedTuple):
    """A context includes the step's new tokens."""

    decodes: int
    decode_context: int
    prefills: int
    prefill_tokens: int
    prefill_context: int


_COLUMNS = f"The columns are {', '.join(Shape._fields)} and ms."


def shape_of(batch: Batch) -> Shape:
    return Shape(batch.decodes, batch.decode_context, batch.prefills, batch.prefill_tokens, batch.prefill_context)


def read_steps(path: str) -> dict[Shape, float]:
    """Milliseconds for each shape: the median, where it was measured more than once."""
    times = defaultdict(list)
    for page in read_pages(path, None):
        is_map = page.header is None and any(name.startswith("[") for name in page.names())
        for at, shape, ms in _map_steps(page) if is_map else _rows(page):
            if problem := _problem(shape, ms):
                raise page.error(at, f"{problem}. Correct or remove the step.")
            times[shape].append(ms)
    if not times:
        raise InputError(f"{path}: holds no steps. {_COLUMNS}")
    return {shape: median(values) for shape, values in times.items()}


def _rows(page: Page) -> Iterator[tuple[int, Shape, float]]:
    if not page.records:
        return
    if "ms" not in map(plain, page.names()):
        raise InputError(f"{page.path}: has no column ms. {_COLUMNS}")
    try:
        columns = [counts(page, name, page.column(name), optional=True) for name in Shape._fields]
        nanoseconds = numbers_ns(page, "ms", [_as_number(cell) for cell in page.column("ms")], 10**6)
    except InputError as error:  # its remedy is for traces
        raise InputError(str(error).replace(", or leave it out with workload.where", "")) from None
    for at, totals in enumerate(zip(*columns, strict=True)):
        yield at, Shape(*totals), nanoseconds[at] / 1e6


def _as_number(cell: Any) -> Any:
    return label(cell) if isinstance(cell, str) else cell


def _map_steps(page: Page) -> Iterator[tuple[int, Shape, float]]:
    """SGLang Simulator's replay map: each key lists its requests' [new, cached] tokens, and each value is seconds."""
    for at, record in enumerate(page.records):
        for key, seconds in record.items():
            batch = Batch(0)
            try:
                for new, cached in msgspec.json.decode(key, type=_Pairs):
                    batch.add(new, new + cached)
                yield at, shape_of(batch), 1e3 * msgspec.convert(seconds, float, strict=False)
            except msgspec.DecodeError:
                raise page.error(at, f"{key[:60]!r} must list [new, cached] pairs, and map to seconds.") from None


def _problem(shape: Shape, ms: float) -> str:
    decodes, decode_context, prefills, prefill_tokens, prefill_context = shape
    if not 0 < ms <= _LONGEST_MS:
        return "a step must take more than 0 ms and at most 1,000 s"
    if not 0 < decodes + prefills <= _MOST_REQUESTS:
        return f"decodes plus prefills must be from 1 to {_MOST_REQUESTS:,}"
    if decode_context < decodes or (decode_context and not decodes):
        return "decode_context must be the sum of the decodes' contexts, each at least 1"
    if prefill_tokens < 2 * prefills or (prefill_context and not prefills):
        return "prefills must count the requests with 2 or more new tokens, and prefill_tokens sum those tokens"
    if prefill_context < prefill_tokens:
        return "prefill_context includes the new tokens, so it must be at least prefill_tokens"
    return ""
