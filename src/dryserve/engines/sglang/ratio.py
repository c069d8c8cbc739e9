"""SGLang's `new_token_ratio`: the share of their `max_tokens` that running requests are expected to use."""

from typing import Final

from mypy_extensions import i64

from dryserve.engines.sequence import Sequence

RETRACT_STEPS: Final = 20  # a retraction leaves room for this many steps
_START: Final = 0.7
_FLOOR: Final = 0.14
_DECAY_STEPS: Final = 600


class NewTokenRatio:
    def __init__(self, conservativeness: float) -> None:
        self._start = min(_START * conservativeness, 1.0)
        self._floor = self._start * _FLOOR
        self._decay = (self._start - self._floor) / _DECAY_STEPS
        self._value = self._start
        self._steps: i64 = 0  # of decay, not yet applied

    def value(self) -> float:
        # One subtraction a step, as in SGLang: a product would round differently.
        while self._steps and self._value != self._floor:
            self._value = max(self._value - self._decay, self._floor)
            self._steps -= 1
        self._steps = 0
        return self._value

    def decay(self, steps: i64) -> None:
        self._steps += steps

    def reset(self) -> None:
        self._value = self._start
        self._steps = 0

    def estimate(self, survivors: list[Sequence]) -> None:
        """After a retraction."""
        expected: i64 = 0
        allowed: i64 = 1
        for sequence in survivors:
            expected += sequence.generated + RETRACT_STEPS
            allowed += sequence.max_tokens
        self._value = min(1.0, float(expected) / float(allowed))
        self._steps = 0
