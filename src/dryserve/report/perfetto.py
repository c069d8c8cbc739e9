"""Steps and requests in the Trace Event Format, which ui.perfetto.dev opens."""

from collections.abc import Iterator
from heapq import heappop, heappush, nsmallest
from typing import Any

import msgspec

from dryserve.metrics.results import ARRIVAL, E2E, TTFT, UNKNOWN, WIDTH, Results
from dryserve.metrics.rows import request_row
from dryserve.report.series import column, launches, scheduler_names

MOST_REQUESTS = 20_000
_FACTS = ("input_tokens", "output_tokens", "cached_tokens", "preemptions", "status", "replica", "queue_ms", "class")
_Event = dict[str, Any]


class _Lanes:
    """Slices on one thread must nest, so those that overlap go on threads of their own."""

    def __init__(self, process: int, name: str, threads: list[_Event]) -> None:
        self._process = process
        self._name = name
        self._threads = threads
        self._busy: list[tuple[int, int]] = []
        self._free: list[int] = []

    def take(self, start: int, end: int) -> _Event:
        """Call in the order of `start`."""
        while self._busy and self._busy[0][0] <= start:
            heappush(self._free, heappop(self._busy)[1])
        if not self._free:
            self._free.append(1_000_000 + len(self._threads))  # clear of the processes' numbers
            self._threads.append(_name("thread_name", self._process, self._name) | {"tid": self._free[0]})
        thread = heappop(self._free)
        heappush(self._busy, (end, thread))
        return {"pid": self._process, "tid": thread}


def perfetto_trace(results: Results) -> str:
    threads: list[_Event] = []
    events = [*_steps(results, threads), *_requests(results, threads)]
    return msgspec.json.encode({"displayTimeUnit": "ms", "traceEvents": threads + events}).decode()


def _steps(results: Results, threads: list[_Event]) -> Iterator[_Event]:
    names = scheduler_names(results.timeline.meters)
    lanes: dict[int, tuple[_Lanes, _Lanes]] = {}
    for launch in launches(results.timeline):
        meter, host, start, end = launch[:4]
        if meter not in lanes:
            lanes[meter] = _Lanes(meter + 2, "CPU", threads), _Lanes(meter + 2, "GPU", threads)
            yield _name("process_name", meter + 2, names[meter])
        cpu, gpu = lanes[meter]
        if host < start:
            yield _slice("schedule", host, start, cpu.take(host, start))
        shape = {name: getattr(launch, name) for name in ("steps", "decodes", "prefills", "prefill_tokens")}
        yield _slice(launch.kind, start, end, gpu.take(start, end)) | {"args": shape}


def _requests(results: Results, threads: list[_Event]) -> Iterator[_Event]:
    yield _name("process_name", 1, "requests")
    lanes = _Lanes(1, "requests", threads)
    arrivals, ttfts, e2es = (column(results, offset) for offset in (ARRIVAL, TTFT, E2E))
    for at in nsmallest(MOST_REQUESTS, range(results.size), key=arrivals.__getitem__):
        row, start = request_row(results, at * WIDTH), arrivals[at]
        lane = lanes.take(start, end := start + e2es[at])
        facts = {key: row[key] for key in _FACTS if key in row}
        yield _slice(f"request {row['request']}", start, end, lane) | {"args": facts}
        if ttfts[at] != UNKNOWN:
            yield _slice("to first token", start, start + ttfts[at], lane)


def _name(kind: str, process: int, name: str) -> _Event:
    return {"ph": "M", "name": kind, "pid": process, "args": {"name": name}}


def _slice(name: str, start: int, end: int, lane: _Event) -> _Event:
    """In whole microseconds. Perfetto truncates fractions, and drops a slice that then overlaps the one before."""
    return {"ph": "X", "name": name, "ts": start // 1000, "dur": end // 1000 - start // 1000, **lane}
