"""Flows that come again, and what was worked out for them before."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple, TypeVar

from dryserve.network.base import Network
from dryserve.network.layer import Flows, Layer, Packed, pack
from dryserve.units import MIB, NEVER

_Value = TypeVar("_Value")
_MOST_BYTES = 16 * MIB
_ENTRY_BYTES = 512  # about what Python adds to the flows


class Memo(dict[Packed, _Value]):
    """It forgets everything when it is full."""

    _bytes = 0

    def keep(self, flows: Packed, value: _Value) -> None:
        if self._bytes > _MOST_BYTES:
            self.clear()
            self._bytes = 0
        self._bytes += _ENTRY_BYTES + sum(map(len, flows))
        self[flows] = value


class _Outcome(NamedTuple):
    duration: int
    counted: Sequence[tuple[str, int]] = ()


class Repeats(Layer):
    """For a network in which a transfer leaves nothing behind, so that alone it always takes the same time.

    That time is simulated once. A repeat just waits for it, unless another transfer starts meanwhile: then it is
    simulated after all, from its start. So every end is the one that the network would give. `carried` omits repeats.

    `estimate` may give a new transfer's time alone, in place of simulating it.
    """

    def __init__(self, network: Network, estimate: Callable[[Flows], int | None] | None = None) -> None:
        super().__init__(network)
        self._estimate = estimate
        self._outcomes: Memo[_Outcome] = Memo()
        self._numbers = count(1)
        self._simulated: dict[int, int] = {}  # from the network's numbers to these
        self._counted: Counter[str] = Counter()  # by repeats
        self._alone: tuple[Packed, int, dict[str, int]] | None = None  # with its start, and the counters then
        self._repeat: tuple[int, Flows, int, _Outcome] | None = None  # with its number and start
        self._repeat_end = NEVER
        self._reached: int | None = None  # since the repeat's start

    def start_many(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float], now: int) -> int:
        number, self._alone = next(self._numbers), None
        if self._repeat:
            self._catch_up(*self._repeat[:3])
        elif self._network.next_event() == NEVER:
            flows, packed = (sources, targets, sizes), pack(sources, targets, sizes)
            if outcome := self._outcomes.get(packed) or self._estimated(flows, packed):
                self._repeat = number, flows, now, outcome
                self._repeat_end, self._reached = now + outcome.duration, None
                return number
            self._alone = packed, now, self._network.counters()
        self._simulated[self._network.start_many(sources, targets, sizes, now)] = number
        return number

    def next_event(self) -> int:
        return self._repeat_end if self._repeat else self._network.next_event()

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        if self._repeat:
            if limit < self._repeat_end:
                self._reached = limit
                return limit, []
            (number, _, _, outcome), self._repeat = self._repeat, None
            for name, more in outcome.counted:
                self._counted[name] += more
            return self._repeat_end, [number]
        now, ended = self._network.run_until(limit)
        if not ended:
            return now, ended
        if self._alone and self._network.next_event() == NEVER:
            self._remember(*self._alone, now)
        self._alone = None
        return now, [self._simulated.pop(number) for number in ended]

    def counters(self) -> dict[str, int]:
        return {name: value + self._counted[name] for name, value in self._network.counters().items()}

    def _estimated(self, flows: Flows, packed: Packed) -> _Outcome | None:
        if not self._estimate or (duration := self._estimate(flows)) is None:
            return None
        self._outcomes.keep(packed, _Outcome(duration))
        return self._outcomes[packed]

    def _remember(self, flows: Packed, start: int, before: dict[str, int], end: int) -> None:
        sums = {name: value for name, value in self._network.counters().items() if not name.startswith("max_")}
        counted = [(name, value - before[name]) for name, value in sums.items() if value != before[name]]
        self._outcomes.keep(flows, _Outcome(end - start, counted))

    def _catch_up(self, number: int, flows: Flows, start: int) -> None:
        self._repeat = None
        simulated = self._network.start_many(*flows, start)
        if self._reached is not None and self._network.run_until(self._reached)[1]:
            simulated = self._network.start_many([], [], [], self._reached)  # the estimate was long, so it ends now
        self._simulated[simulated] = number
