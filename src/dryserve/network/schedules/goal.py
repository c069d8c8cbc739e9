"""GOAL, the schedule language of LogGOPSim."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from dryserve.network.keys.fabric import MAX_HOSTS
from dryserve.network.schedules.schedule import ANY, Operation, Schedule
from dryserve.network.schedules.text import MAX_MESSAGE_BYTES, MAX_PICOSECONDS, Line
from dryserve.units import NS

_MESSAGE = re.compile(r"(send|recv) (\S+?) ?b (to|from) (\S+)(.*)")


def read_goal(first: Line, lines: Iterable[Line]) -> Schedule:
    ranks = first.whole("num_ranks", " ".join(first.text.split()[1:]), 1, MAX_HOSTS)
    schedule = Schedule(first.path, ranks, [])
    statements = _statements(lines)
    seen: set[int] = set()
    for line in statements:
        words = line.text.lower().split()
        if len(words) != 2 or words[0] != "rank" or next(statements, line).text != "{":
            raise line.error("expected `rank R {`.")
        rank = line.whole("a rank", words[1], 0, ranks - 1)
        if rank in seen:
            raise line.error(f"rank {rank} has two blocks. Join them.")
        seen.add(rank)
        _read_block(line, rank, statements, schedule)
    return schedule


def _statements(lines: Iterable[Line]) -> Iterator[Line]:
    for line in lines:
        for part in re.split(r"([{}])", line.text):
            if part.strip():
                yield Line(line.path, line.number, part.strip())


def _read_block(opening: Line, rank: int, statements: Iterator[Line], schedule: Schedule) -> None:
    operations = schedule.operations
    labels: dict[str, int] = {}
    dependencies: list[Line] = []
    for line in statements:
        if line.text == "}":
            break
        label, colon, text = line.text.rpartition(":")
        words = text.lower().split()
        if len(words) == 3 and words[1] in ("requires", "irequires") and not colon:
            dependencies.append(line)
            continue
        if label and labels.setdefault(label.strip(), len(operations)) != len(operations):
            raise line.error(f"the label {label[:30]!r} is used twice in rank {rank}. Rename one.")
        operations.append(_operation(line, words, rank, schedule.hosts))
    else:
        raise opening.error("this block has no closing }. Is the file cut short?")
    for line in dependencies:
        later, how, earlier = line.text.split()
        for label in (later, earlier):
            if label not in labels:
                raise line.error(f"rank {rank} has no operation labelled {label[:30]!r}.")
        before = operations[labels[earlier]]
        (before.after_end if how.lower() == "requires" else before.after_start).append(labels[later])
        operations[labels[later]].waits += 1


def _operation(line: Line, words: list[str], rank: int, ranks: int) -> Operation:
    if words[:1] == ["calc"]:
        keys = line.pairs(words, ("calc", "cpu"))
        # As in htsim, no computation takes less than a nanosecond.
        time = max(line.whole("calc", keys["calc"], 0, MAX_PICOSECONDS // NS), 1) * NS
        return Operation("calc", line.number, rank, amount=time, cpu=line.whole("cpu", keys.get("cpu", "0")))
    found = _MESSAGE.fullmatch(" ".join(words))
    if found is None or (found[1] == "send") != (found[3] == "to"):
        raise line.error("expected `calc T`, `send Sb to R`, `recv Sb from R` or `a requires b`.")
    kind: Literal["send", "recv"] = "send" if found[1] == "send" else "recv"
    keys, low = line.pairs(found[5].split(), ("tag", "cpu", "nic")), 0 if kind == "send" else ANY
    if line.whole("nic", keys.get("nic", "0")):
        raise line.unsupported("a second NIC in a rank")
    peer, size = line.whole("a rank", found[4], low, ranks - 1), line.whole("a size", found[2], 0, MAX_MESSAGE_BYTES)
    return Operation(kind, line.number, rank, peer, size, line.whole("tag", keys.get("tag", "0"), low))
