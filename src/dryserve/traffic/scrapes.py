"""Reading a server's `/metrics`, and what it served between two such scrapes."""

import math
import re
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

from msgspec import Struct

from dryserve.errors import InputError
from dryserve.files import read_text

_MOST_MIB = 64
_LONGEST_LINE = 1 << 16

# Names have no engine and no `_total`. Of several, the first that a server has counts: the others are older.
PROMPTS = ("request_prompt_tokens", "prompt_tokens_histogram")
ANSWERS = ("request_generation_tokens", "generation_tokens_histogram")
FINISHED = ("request_success", "num_requests")
HITS_AND_QUERIES = (
    ("prompt_tokens_cached", "prompt_tokens"),
    ("prefix_cache_hits", "prefix_cache_queries"),
    ("gpu_prefix_cache_hits", "gpu_prefix_cache_queries"),
    ("cached_tokens", "prompt_tokens"),
)
_HIT_GAUGE = "gpu_prefix_cache_hit_rate"
_COUNTERS = {
    *(f"{name}_{part}" for name in PROMPTS + ANSWERS for part in ("bucket", "count", "sum")),
    *(name for pair in HITS_AND_QUERIES for name in pair),
    *FINISHED,
    "generation_tokens",
}
_STARTS = ("process_start_time_seconds", "prompt_tokens_created")
_NAME = re.compile(r"(?:(vllm|sglang)[:_]|(?=process_start))(\w+?)(?:_total)?(?=[{\s])")
_ENGINE_LINE = re.compile(r"(?m)^(?:# (?:HELP|TYPE) (?:vllm|sglang)[:_]|(?:vllm|sglang)[:_]\w+(?:\{|[ \t]+\d))")
# These ranks all work on the same requests.
_COPIES = ("tp_rank", "pp_rank", "moe_ep_rank")

Series = tuple[str, tuple[tuple[str, str], ...]]


class Scrape(Struct):
    path: str
    engine: str = ""
    counters: dict[Series, float] = {}
    taken_at: float | None = None
    starts: dict[str, float] = {}
    hit_gauges: list[float] = []


class Interval(Struct):
    """How far each counter rose."""

    engine: str
    seconds: float
    rises: dict[Series, float]
    hit_gauges: list[float]
    notes: list[str]

    def total(self, name: str) -> float | None:
        values = [value for (one, _), value in self.rises.items() if one == name]
        return sum(values) if values else None


def is_scrape(text: str) -> bool:
    return _ENGINE_LINE.search(text) is not None


def read_scrape(path: str) -> Scrape:
    scrape = Scrape(path)
    for number, line in enumerate(read_text(path, _MOST_MIB, "a scrape").splitlines(), 1):
        try:
            _read_line(scrape, line.strip())
        except ValueError as error:
            raise InputError(f"{path}:{number}: {error}. Save the server's /metrics again, unchanged.") from None
    if not scrape.engine:
        raise InputError(
            f"{path}: holds no request counters of vLLM or SGLang. Two files must both be scrapes of /metrics "
            "(SGLang needs --enable-metrics); to describe a trace in several files, give their folder."
        )
    scrape.counters = _without_copies(scrape.counters)
    return scrape


def _read_line(scrape: Scrape, line: str) -> None:
    """A line at a time, so that an error has a place, and so that the thousands of other samples cost nothing."""
    if line[:5].lower() == "date:":  # the header that `curl -i` keeps
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(line[5:])
            scrape.taken_at = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    if not (found := _NAME.match(line)):
        return
    engine, name = found.groups()
    if name not in _COUNTERS and name not in _STARTS and name != _HIT_GAUGE:
        return
    labels, value, taken_at = _sample(line)
    if name in _STARTS:
        scrape.starts[name] = min(value, scrape.starts.get(name, value))
    elif name == _HIT_GAUGE:
        scrape.hit_gauges.append(value)
    elif value < 0:
        raise ValueError("this counter is negative")
    elif scrape.counters.setdefault((name, tuple(sorted(labels.items()))), value) != value:
        raise ValueError("this series came before with another value, so the file holds more than one scrape")
    else:
        scrape.engine, scrape.taken_at = engine, taken_at or scrape.taken_at


def _sample(line: str) -> tuple[dict[str, str], float, float | None]:
    from prometheus_client.parser import text_string_to_metric_families

    with suppress(ValueError, IndexError, OverflowError):
        if len(line) <= _LONGEST_LINE:
            sample = next(iter(text_string_to_metric_families(line))).samples[0]
            labels, taken_at = dict(sample.labels), float(sample.timestamp or 0)
            if "_bucket" in sample.name:
                labels["le"] = repr(float(labels.get("le", "")))
            if abs(sample.value) < 1e30 and math.isfinite(taken_at):
                # OpenMetrics has seconds where the parser expects milliseconds.
                return labels, float(sample.value), (taken_at * 1000 if taken_at < 1e8 else taken_at) or None
    raise ValueError("this is not a sample in Prometheus's text format")


def _without_copies(counters: dict[Series, float]) -> dict[Series, float]:
    """One series for the ranks that share their requests, and no prefill server beside the decode server it feeds."""
    decodes = any(("engine_type", "decode") in labels for _, labels in counters)
    kept: dict[Series, float] = {}
    for (name, labels), value in counters.items():
        if not (decodes and ("engine_type", "prefill") in labels):
            series = name, tuple(label for label in labels if label[0] not in _COPIES)
            kept[series] = max(value, kept.get(series, 0.0))
    return kept


def between(first: Scrape, second: Scrape, seconds: float | None) -> Interval:
    """`seconds`, if given, overrides the scrapes' own times."""
    both = f"{first.path} and {second.path}"
    if first.engine != second.engine or not first.counters.keys() & second.counters.keys():
        raise InputError(f"{both} have no series in common. Scrape one server twice, after it has served a request.")
    before, after = (second, first) if _is_later(first, second) else (first, second)
    notes = [] if before is first else ["The first file is the later scrape, so the two were swapped."]
    earlier = before.counters
    if _start_shift(before, after) or _fell(before, after):
        seconds, earlier = _since_restart(before, after), {}
        notes.append("The server restarted between the scrapes, so this is its traffic since it started.")
    elif seconds is None:
        if before.taken_at is None or after.taken_at is None:
            raise InputError(
                f"{both} do not both say when they were taken. Give the time between them with --seconds, "
                "or scrape with `curl -i`, which keeps the Date header."
            )
        seconds = after.taken_at - before.taken_at
    if seconds <= 0:
        raise InputError(f"{both} were taken at the same time. Leave some minutes between two scrapes.")
    rises = {series: value - earlier.get(series, 0.0) for series, value in after.counters.items()}
    return Interval(after.engine, seconds, rises, after.hit_gauges, notes)


def _start_shift(before: Scrape, after: Scrape) -> float | None:
    """How much later the second's server started, or None if they do not say. The kernel's figure jitters."""
    for name in _STARTS:
        if name in before.starts and name in after.starts:
            shift = after.starts[name] - before.starts[name]
            return shift if abs(shift) > 2 else 0.0
    return None


def _fell(before: Scrape, after: Scrape) -> bool:
    return any(after.counters.get(series, 0.0) < value for series, value in before.counters.items())


def _is_later(first: Scrape, second: Scrape) -> bool:
    if first.taken_at and second.taken_at and first.taken_at != second.taken_at:
        return first.taken_at > second.taken_at
    if shift := _start_shift(first, second):
        return shift < 0
    # With no start time, lower counters may as well mean a restart.
    return shift is not None and _fell(first, second) and not _fell(second, first)


def _since_restart(before: Scrape, after: Scrape) -> float:
    if not _start_shift(before, after):
        raise InputError(
            f"{after.path}: counters are lower than in {before.path}, or missing. If the files are swapped, give the "
            "earlier one first. If the server restarted or a file was cut short, take two new scrapes."
        )
    if after.taken_at is None or after.taken_at <= max(after.starts.values()):
        raise InputError(f"{after.path}: the server restarted after {before.path}. Take two new scrapes.")
    return after.taken_at - max(after.starts.values())
