"""Whether a deployment meets its SLO, which asks more than a good average."""

from typing import Final

from mypy_extensions import i64

from dryserve.metrics.results import (
    ARRIVAL,
    CANCELLED,
    COMPLETED,
    E2E,
    GROUP,
    NO_TOKENS,
    STATUS,
    TIMED_OUT,
    TTFT,
    UNKNOWN,
    WIDTH,
    Results,
)
from dryserve.metrics.summary import Targets

NOT_REFUSED: Final = (COMPLETED, CANCELLED, TIMED_OUT, NO_TOKENS)  # the last is a failed row of a log
_MINUTE_NS: Final = 60_000_000_000
_FEWEST_REQUESTS: Final = 100  # a quieter hour is pooled with what follows
_PARTS: Final = 5
_GROWTH: Final = 0.01  # of the wait, for each second that passes


def verdict(results: Results, targets: list[Targets | None], open_loop: bool) -> dict[str, float | bool | None]:
    """Each class has its own targets, or none."""
    worst_hours: list[float] = []
    attained = True
    for group, wanted in enumerate(targets):
        worst = None if wanted is None else worst_hour(results, wanted, group)
        if wanted is not None and worst is not None:
            worst_hours.append(worst)
            attained = attained and worst >= wanted.attainment
    grows = open_loop and queue_grows(results)
    return {
        "worst_hour_attainment": min(worst_hours, default=None),
        "queue_grows": grows,
        "meets_slo": attained and not grows and not refusals(results) if worst_hours else None,
    }


def refusals(results: Results) -> int:
    """Requests that the deployment turned away, as against those whose clients left."""
    count = 0
    for at in range(STATUS, len(results.table), WIDTH):
        status = results.table[at]
        if status not in NOT_REFUSED:
            count += 1
    return count


def worst_hour(results: Results, targets: Targets, group: i64) -> float | None:
    """The lowest attainment of a class among the arrivals of any 60 minutes; None without requests."""
    table = results.table
    sent: dict[int, int] = {}
    good: dict[int, int] = {}
    for at in range(0, len(table), WIDTH):
        if table[at + GROUP] == group and table[at + STATUS] != NO_TOKENS:
            minute = int(table[at + ARRIVAL] // _MINUTE_NS)
            sent[minute] = sent.get(minute, 0) + 1
            if targets.met_by(results, at):
                good[minute] = good.get(minute, 0) + 1
    minutes = sorted(sent)
    worst: float | None = None
    end = in_window = good_in_window = 0
    for first in minutes:
        while end < len(minutes) and (minutes[end] < first + 60 or in_window < _FEWEST_REQUESTS):
            in_window += sent[minutes[end]]
            good_in_window += good.get(minutes[end], 0)
            end += 1
        if worst is None or in_window >= _FEWEST_REQUESTS:
            worst = min(good_in_window / in_window, 1.0 if worst is None else worst)
        if minutes[-1] < first + 60:
            break
        in_window -= sent[first]
        good_in_window -= good.get(first, 0)
    return worst


def queue_grows(results: Results) -> bool:
    """Whether the wait for a first token rises through each fifth of the arrivals after the first, and steeply."""
    table = results.table
    last: i64 = 0
    for at in range(ARRIVAL, len(table), WIDTH):
        last = max(last, table[at])
    part = last // _PARTS + 1
    waits, counts = [0.0] * _PARTS, [0] * _PARTS
    for at in range(0, len(table), WIDTH):
        number = table[at + ARRIVAL] // part
        waits[number] += float(table[at + E2E] if table[at + TTFT] == UNKNOWN else table[at + TTFT])
        counts[number] += 1
    if min(counts) < 5:
        return False
    means = [waits[number] / counts[number] for number in range(1, _PARTS)]
    rise = means[-1] - means[0]
    return means == sorted(means) and rise > _GROWTH * float(part) * (_PARTS - 2) and rise > means[0] / 2
