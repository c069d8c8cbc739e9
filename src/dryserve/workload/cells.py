"""A column's cells as token counts, nanoseconds, names or block ids."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Final

import msgspec

from dryserve.errors import InputError
from dryserve.workload.files import Page
from dryserve.workload.limits import MAX_PRIORITY, MAX_SPAN_NS, MAX_TOKENS, MAX_YEARS

UNIT_NS: Final = {"s": 1_000_000_000, "ms": 1_000_000, "us": 1_000, "ns": 1}
_EMPTY: Final = frozenset(("", "null", "none", "nan", "na", "n/a", "-", "<na>", "#n/a", "\\n"))
_THOUSANDS: Final = re.compile(r"\d{1,3}(?:[,.\s']\d{3}){1,3}")
_EPOCH: Final = datetime(1970, 1, 1)
_EPOCH_UTC: Final = datetime(1970, 1, 1, tzinfo=UTC)
_DAY: Final = r"(.{6,30}?),?[ T:@]+"
_TIME_OF_DAY: Final = r"(\d\d?):(\d\d)(:\d\d(?:[.,]\d+)?)?\s?([AP]M)?"
# A zone's name says nothing more after its offset, where Go and JavaScript put it.
_ZONE: Final = r"\s?(?:Z|UTC|GMT)?(?:([+-][\d:]+)(?: [A-Z]{3,5}| \([A-Z ]{3,40}\))?)?\s?"
# Below this, a float's rounding error is a small fraction of a nanosecond.
_EXACT_FLOAT_NS: Final = 1e14


def label(value: object) -> str:
    """A cell as text, "" where it is empty."""
    text = "" if value is None else str(value).strip()
    return "" if text.lower() in _EMPTY else text


def labels(page: Page, name: str) -> list[str]:
    return [label(value) for value in page.column(name)]


def bad(page: Page, at: int, name: str, value: object, expected: str) -> InputError:
    found = f"is {str(value)[:60]!r}" if value is not None and value != "" else "is missing"
    return page.error(at, f"{name} {found}; expected {expected}. Correct the row, or leave it out with workload.where.")


def counts(page: Page, name: str, values: list[Any], optional: bool) -> list[int]:
    """Token counts. An empty cell of an optional column is 0."""
    if optional and values.count(None) == len(values):
        return [0] * len(values)
    try:
        # "1.000" converts to 1, but may be a thousand.
        if not (page.header is not None and "." in "".join(values)):
            numbers: list[int] = msgspec.convert(values, list[int], strict=False)
            if min(numbers) >= 0 and max(numbers) <= MAX_TOKENS:
                return numbers
    except (msgspec.ValidationError, TypeError):
        pass
    numbers = []
    for at, value in enumerate(values):
        number = 0 if optional and not label(value) else _count(label(value), page.decimal_comma)
        if not 0 <= number <= MAX_TOKENS:
            raise bad(page, at, name, value, f"a whole number of tokens up to {MAX_TOKENS}")
        numbers.append(number)
    return numbers


def priorities(page: Page, name: str, values: list[Any]) -> list[int]:
    """An empty cell is 0."""
    numbers: list[int] = []
    for value in values:
        text = label(value) or "0"
        size = _count(text.removeprefix("-"), page.decimal_comma)
        if not 0 <= size <= MAX_PRIORITY:
            raise bad(page, len(numbers), name, value, "a whole number of at most 15 digits")
        numbers.append(-size if text.startswith("-") else size)
    return numbers


def timeouts_ns(page: Page, name: str, values: list[Any], unit: str) -> list[int]:
    """A number is in `unit` unless it carries its own. An empty cell is 0, which means no timeout."""
    texts = [label(value) or "0" for value in values]
    times = durations_ns(page, name, [text + unit if is_number(text) else text for text in texts])
    for at, time in enumerate(times):
        if not 0 <= time <= MAX_SPAN_NS:
            raise bad(page, at, name, values[at], f"a duration from 0 to {MAX_YEARS} years")
    return times


def _count(text: str, decimal_comma: bool) -> int:
    """The whole number that a cell spells, or -1."""
    if decimal_comma:
        text = text.replace(",", ".")
    if _THOUSANDS.fullmatch(text):
        # Only a point could also be the start of a fraction.
        return -1 if "." in text else int("".join(filter(str.isdecimal, text)))
    try:
        number = float(text)
    except ValueError:
        return -1
    return int(number) if number.is_integer() else -1


def id_lists(page: Page, name: str, values: list[Any]) -> list[list[int]]:
    try:
        lists: list[list[int]] = msgspec.convert(values, list[list[int]])
    except msgspec.ValidationError:
        lists = []
        for at, value in enumerate(values):
            try:
                ids = msgspec.json.decode(value) if isinstance(value, str) else value
                lists.append(msgspec.convert(ids, list[int], strict=False))
            except (msgspec.DecodeError, RecursionError):
                raise bad(page, at, name, value, "a list of whole numbers") from None
    return lists


def is_number(value: object) -> bool:
    try:
        float(str(value).replace(",", "."))
    except ValueError:
        return False
    return True


def numbers_ns(page: Page, name: str, values: list[Any], unit_ns: int) -> list[int]:
    times: list[int] = []
    for value in values:
        try:
            times.append(_number_ns(value, unit_ns, page.decimal_comma))
        except (ValueError, ArithmeticError):
            grouped = _THOUSANDS.match(label(value))
            expected = "a number with no thousands separators" if grouped else "a number"
            raise bad(page, len(times), name, value, expected) from None
    return times


def _number_ns(value: object, unit_ns: int, decimal_comma: bool) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value * unit_ns
    text = str(value).replace(",", ".") if decimal_comma else str(value)
    scaled = float(text) * float(unit_ns)
    if abs(scaled) < _EXACT_FLOAT_NS:
        return round(scaled)
    if not abs(scaled) < 1e27:
        raise ValueError(text)
    whole, _, fraction = text.partition(".")
    if whole.isdigit() and fraction.isdigit() and unit_ns % 10 ** len(fraction) == 0:
        return int(whole + fraction) * (unit_ns // int(10 ** len(fraction)))
    from decimal import Decimal

    return round(Decimal(text) * unit_ns)


def durations_ns(page: Page, name: str, values: list[Any]) -> list[int]:
    """Durations that carry their own unit."""
    times: list[int] = []
    for value in values:
        try:
            times.append(_duration_ns(label(value), page.decimal_comma))
        except (ValueError, ArithmeticError, KeyError):
            raise bad(page, len(times), name, value, "a duration such as 1.5s, 250ms or 00:00:01.5") from None
    return times


def _duration_ns(text: str, decimal_comma: bool) -> int:
    if ":" in text and (clock := re.fullmatch(r"(?:(\d{1,5}) days?,? )?(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)", text)):
        days, hours, minutes, seconds = clock.groups("0")
        whole_minutes = (24 * int(days) + int(hours)) * 60 + int(minutes)
        return whole_minutes * 60 * UNIT_NS["s"] + _number_ns(seconds, UNIT_NS["s"], True)
    text = text.replace("\N{MICRO SIGN}", "u")
    number = text.rstrip("smun")
    return _number_ns(number, UNIT_NS[text[len(number) :]], decimal_comma)


def dates_ns(page: Page, name: str, values: list[Any]) -> list[int]:
    """Nanoseconds since 1970. A time with no zone is taken as UTC."""
    times: list[int] = []
    for value in values:
        text = str(value)
        try:
            try:
                times.append(_iso_ns(text))
            except ValueError:
                times.append(_iso_ns(_as_iso(text)))
        except ValueError:
            expected = "a date and time, year first, such as 2025-01-31 09:30:00.25"
            if re.match(r"\s*\d\d?[-/]\d\d?[-/]\d", text):
                expected += ", as countries differ on whether day or month comes first"
            elif re.search(r":\d\d\S* ([AP]M )?(?!UTC|GMT)[A-Z]{3,5}\b", text):
                expected += ", with an offset such as +01:00 in place of a zone's name"
            raise bad(page, len(times), name, value, expected) from None
    return times


def _iso_ns(text: str) -> int:
    if "M" in text or "m" in text:  # `fromisoformat` would skip a PM between six decimals and an offset
        raise ValueError(text)
    moment = datetime.fromisoformat(text)
    since = moment - (_EPOCH if moment.tzinfo is None else _EPOCH_UTC)
    ns = ((since.days * 86_400 + since.seconds) * 1_000_000 + since.microseconds) * 1_000
    if len(text) > 26 and text[20:27].isdigit():
        # `fromisoformat` drops the digits past the microsecond.
        weight = 100
        for at in range(26, min(29, len(text))):
            digit = ord(text[at]) - 48
            if not 0 <= digit <= 9:
                break
            ns += digit * weight
            weight //= 10
    return ns


def _as_iso(text: str) -> str:
    """Other spellings that leave no doubt of day and month: year first, the month by name, or 31.01.2025."""
    parts = re.fullmatch(_DAY + _TIME_OF_DAY + _ZONE, text.strip(" \t[]").upper())
    if parts is None:
        raise ValueError(text)
    day, hour, minute, second, half, zone = parts.groups("")
    hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
    return f"{_iso_day(day)}T{hours:02}:{minute}{second}{zone}"


@lru_cache(1024)
def _iso_day(text: str) -> str:
    if re.fullmatch(r"\d\d?\.\d\d?\.\d{4}", text):
        return str(datetime.strptime(text, "%d.%m.%Y").date())
    day = " ".join(re.split(r"[-/., ]+", text))
    for spelling in ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%a %d %b %Y", "%a %b %d %Y"):
        try:
            return str(datetime.strptime(day, spelling).date())
        except ValueError:
            continue
    raise ValueError(text)
