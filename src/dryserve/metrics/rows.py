"""The results of single requests, in the workload's order and in users' units."""

from collections.abc import Iterator
from typing import Any, Final

from mypy_extensions import i64

from dryserve.metrics.results import (
    ARRIVAL,
    CACHED,
    E2E,
    GROUP,
    INDEX,
    INPUT,
    OUTPUT,
    PREEMPTIONS,
    PROGRAM,
    QUEUE,
    REPLICA,
    STATUS,
    STATUSES,
    TTFT,
    UNKNOWN,
    WIDTH,
    Results,
)

HEADER: Final = (
    "request",
    "status",
    "replica",
    "arrival_s",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "preemptions",
    "queue_ms",
    "ttft_ms",
    "e2e_ms",
)


def csv_lines(results: Results) -> Iterator[str]:
    """Times are exact decimals, and empty for what never happened."""
    table = results.table
    classes = [_cell(name) for name in results.classes]
    programs = _has_programs(results)
    more = ["class"] * bool(results.classes) + ["program"] * programs + ["n", "tpot_ms"] * bool(results.sampled)
    yield ",".join([*HEADER, *more]) + "\n"
    for at in results.order():
        cells = [
            str(table[at + INDEX]),
            STATUSES[table[at + STATUS]],
            _count(table[at + REPLICA]),
            _decimal(table[at + ARRIVAL], 9),
            str(table[at + INPUT]),
            str(table[at + OUTPUT]),
            str(table[at + CACHED]),
            str(table[at + PREEMPTIONS]),
            _decimal(table[at + QUEUE], 6),
            _decimal(table[at + TTFT], 6),
            _decimal(table[at + E2E], 6),
        ]
        if classes:
            cells.append(classes[table[at + GROUP]])
        if programs:
            cells.append(_count(table[at + PROGRAM]))
        if results.sampled:
            samples, tpot = _samples(results, at)
            cells += [str(samples), _decimal(tpot, 6)]
        yield ",".join(cells) + "\n"


def request_rows(results: Results) -> list[dict[str, Any]]:
    programs = _has_programs(results)
    return [request_row(results, at, programs) for at in results.order()]


def request_row(results: Results, at: i64, programs: bool = False) -> dict[str, Any]:
    """Of the row that starts at `at`. With `programs` it has that key even if it belongs to none."""
    table = results.table
    row: dict[str, Any] = {
        "request": table[at + INDEX],
        "status": STATUSES[table[at + STATUS]],
        "replica": _known(table[at + REPLICA]),
        "arrival_s": float(table[at + ARRIVAL]) / 1e9,
        "input_tokens": table[at + INPUT],
        "output_tokens": table[at + OUTPUT],
        "cached_tokens": table[at + CACHED],
        "preemptions": table[at + PREEMPTIONS],
        "queue_ms": _ms(table[at + QUEUE]),
        "ttft_ms": _ms(table[at + TTFT]),
        "e2e_ms": _ms(table[at + E2E]),
    }
    if results.classes:
        row["class"] = results.classes[table[at + GROUP]]
    if programs or table[at + PROGRAM] != UNKNOWN:
        row["program"] = _known(table[at + PROGRAM])
    if results.sampled:
        samples, tpot = _samples(results, at)
        row |= {"n": samples, "tpot_ms": _ms(tpot)}
    return row


def _known(value: i64) -> int | None:
    return None if value == UNKNOWN else int(value)


def _ms(nanoseconds: i64) -> float | None:
    return None if nanoseconds == UNKNOWN else float(nanoseconds) / 1e6


def _samples(results: Results, at: int) -> tuple[int, int]:
    """With several answers, TPOT does not follow from the other columns."""
    return results.sampled[at][0] if at in results.sampled else 1, round(results.tpot_ns(at))


def _has_programs(results: Results) -> bool:
    return any(results.table[at] != UNKNOWN for at in range(PROGRAM, len(results.table), WIDTH))


def _cell(text: str) -> str:
    """Quoted, and marked as text where a spreadsheet would take it for a formula."""
    marked = f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text
    return '"' + marked.replace('"', '""') + '"'


def _count(value: i64) -> str:
    return "" if value == UNKNOWN else str(value)


def _decimal(value: i64, places: int) -> str:
    if value == UNKNOWN:
        return ""
    digits = str(value).zfill(places + 1)
    return f"{digits[:-places]}.{digits[-places:]}"
