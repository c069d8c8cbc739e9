"""A sorted list of waiting requests, kept in parts so that a long one costs no more to enter or leave."""

from bisect import bisect_left, bisect_right, insort
from typing import Final, cast

from mypy_extensions import i64

from dryserve.engines.sglang.sequence import Place, SglangSequence

_LONGEST_PART: Final = 1024


class Line:
    def __init__(self) -> None:
        self.size: i64 = 0
        self._parts: list[list[Place]] = [[]]
        self._bounds: list[Place] = []  # the keys between the parts

    def add(self, place: Place) -> None:
        at = self._part_of(place)
        part = self._parts[at]
        if part and place < part[-1]:
            insort(part, place)
        else:
            part.append(place)
        self.size += 1
        if len(part) > _LONGEST_PART:
            later = part[_LONGEST_PART // 2 :]
            del part[_LONGEST_PART // 2 :]
            self._parts.insert(at + 1, later)
            self._bounds.insert(at, later[0][:-1])

    def remove(self, place: Place) -> None:
        at = self._part_of(place)
        part = self._parts[at]
        part.pop(0 if part[0] is place else bisect_left(part, place))
        self.size -= 1
        if not part and self._bounds:
            del self._parts[at]
            del self._bounds[max(at - 1, 0)]

    def at(self, index: i64) -> Place:
        for part in self._parts:
            if index < len(part):
                return part[index]
            index -= len(part)
        raise IndexError(index)

    def last(self) -> Place:
        return self._parts[-1][-1]

    def first(self, count: i64, since: Place = ()) -> list[Place]:
        """Up to `count` of those from a key on."""
        at = self._part_of(since)
        start = bisect_left(self._parts[at], since) if since else 0
        places = self._parts[at][start : start + count]
        while len(places) < count and at < len(self._bounds):
            at += 1
            places.extend(self._parts[at][: count - len(places)])
        return places

    def _part_of(self, place: Place) -> i64:
        return bisect_right(self._bounds, place) if self._bounds else 0


def request_at(place: Place) -> SglangSequence:
    return cast(SglangSequence, place[-1])


def requests_at(places: list[Place]) -> list[SglangSequence]:
    return [place[-1] for place in places]
