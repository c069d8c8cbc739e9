"""A table's columns of times and durations, and the unit of each."""

import re
from typing import Any

from dryserve.errors import InputError
from dryserve.workload import cells
from dryserve.workload.files import Page
from dryserve.workload.formats import MOONCAKE, Format
from dryserve.workload.spec import WorkloadSpec

_UNIT_WORDS = {
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "us": ("us", "usec", "micros", "microseconds"),
    "ns": ("ns", "nsec", "nano", "nanos", "nanoseconds"),
}
_EPOCH_NS = (1.5e18, 2.5e18)  # the years from 2017 to 2049
_SAMPLE_ROWS = 9


def unit_in_name(name: str) -> str | None:
    """The unit that ends a name such as latency_ms, latencyMs or Latency (ms)."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return next((unit for unit, known in _UNIT_WORDS.items() if len(words) > 1 and words[-1].lower() in known), None)


class TimeColumns:
    """Settles each column's unit on its first rows, and holds all later rows to it."""

    def __init__(self, spec: WorkloadSpec, found: Format, block_size: int) -> None:
        self._path = spec.trace
        self._given = spec.time_unit
        self._format = found
        self._block_size = block_size
        self._units: dict[str, str] = {}
        self.uses_time_unit = False

    def arrivals(self, page: Page) -> list[int]:
        if "arrival" in self._format.columns:
            return self._read(page, "arrival")
        return [end - took for end, took in zip(self._read(page, "end"), self.durations(page), strict=True)]

    def durations(self, page: Page) -> list[int]:
        name = self._format.columns["duration"]
        for at, value in enumerate(page.column(name) if page.decimal_comma else ()):
            if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip()):
                raise page.error(at, f"the point in {name} ({value}) may mark thousands. Remove it, or use a comma.")
        durations = self._read(page, "duration")
        if min(durations) < 0:
            raise page.error(durations.index(min(durations)), f"{name} is negative. Correct or remove the row.")
        return durations

    def _read(self, page: Page, role: str) -> list[int]:
        name = self._format.columns[role]
        values = page.column(name)
        if role not in self._units:
            self._units[role] = self._unit(page, name, role, values[:_SAMPLE_ROWS])
        unit = self._units[role]
        if unit == "date":
            return cells.dates_ns(page, name, values)
        if unit == "spelled":
            return cells.durations_ns(page, name, values)
        return cells.numbers_ns(page, name, values, cells.UNIT_NS[unit])

    def _unit(self, page: Page, name: str, role: str, sample: list[Any]) -> str:
        numbers = [str(value).strip() for value in sample if cells.is_number(value)]
        if 2 * len(numbers) < len(sample):
            return "spelled" if role == "duration" else "date"
        if role != "duration" and all(re.fullmatch(r"\d[.,]\d{1,5}E\+\d\d", number) for number in numbers):
            raise page.error(
                0, f"a spreadsheet has rounded {name} to {numbers[0]}. Format the column as whole numbers, and save it."
            )
        named = unit_in_name(name)
        if self._given and named in (None, self._given):
            self.uses_time_unit = True
            return self._given
        return named or self._usual_unit(name, numbers[0])

    def _usual_unit(self, name: str, first: str) -> str:
        """That of the published format, unless there is a sign that this file has another."""
        unit, ambiguous = self._format.unit, f"{self._path}: the unit of {name} ({first[:40]}) is ambiguous."
        if unit is None and re.fullmatch(r"4\d{4}[.,]\d+", first):
            raise InputError(
                f"{ambiguous} If it is a spreadsheet's count of days, format the column as a date and time, and save "
                "it. Otherwise set workload.time_unit to s, ms, us or ns."
            )
        if unit is None:
            raise InputError(f"{ambiguous} Set workload.time_unit to s, ms, us or ns.")
        if self._format.name == MOONCAKE.name and self._block_size == 16:
            raise InputError(
                f"{ambiguous} Mooncake writes milliseconds, but with 16-token blocks vLLM's timed_trace writes "
                "seconds. Set workload.time_unit to ms or s."
            )
        for other, ns in cells.UNIT_NS.items():
            if other != unit and _EPOCH_NS[0] <= float(first.replace(",", ".")) * ns <= _EPOCH_NS[1]:
                raise InputError(
                    f"{ambiguous} {self._format.name} writes {unit}, but this looks like a date in {other} since 1970. "
                    f"Set workload.time_unit to {other} or {unit}."
                )
        return unit
