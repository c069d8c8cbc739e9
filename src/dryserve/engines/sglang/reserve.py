"""The KV that admission keeps back for the answers of running requests, and for the batch that it forms."""

from typing import Final

from mypy_extensions import i64

from dryserve.engines.fast import FastEngine
from dryserve.engines.sequence import Sequence

OUTPUT_CLIP: Final = 4096  # no more than this much of an answer is reserved for


class Reserve:
    """SGLang sums floats over the running batch at every pass. Only a close decision needs more than a bound."""

    def __init__(self, engine: FastEngine) -> None:
        self.at_most = 0.0
        self._engine = engine
        self._certain: i64 = 0  # the clipped `max_tokens` of the running requests that ignore EOS
        self._possible: i64 = 0  # and of the others
        self._ratio = 0.0
        self._mixed_decodes: i64 = 0
        self._taken: list[int] = []  # since the pass began
        self._summed = False

    def count(self, running: Sequence, sign: i64) -> None:
        if running.request.ignore_eos:
            self._certain += sign * min(running.max_tokens, OUTPUT_CLIP)
        else:
            self._possible += sign * min(running.max_tokens, OUTPUT_CLIP)

    def open(self, ratio: float, mixed_decodes: i64) -> None:
        self._ratio, self._mixed_decodes = ratio, mixed_decodes
        self._taken.clear()
        self._summed = False
        self.at_most = float(self._certain + mixed_decodes + 1) + float(self._possible) * ratio  # 1 covers rounding

    def take(self, tokens: i64) -> None:
        self.at_most += float(tokens)
        self._taken.append(tokens)

    def release(self, running: Sequence) -> None:
        """Before the request stops running."""
        self.at_most = self.exactly() - self.expected_output(running)

    def exactly(self) -> float:
        """Summed in SGLang's order."""
        if not self._summed:
            total = 0.0
            for sequence in self._engine.running:
                total += self.expected_output(sequence)
            total += float(self._mixed_decodes)
            for tokens in self._taken:
                total += float(tokens)
            self.at_most, self._summed = total, True
        return self.at_most

    def expected_output(self, running: Sequence) -> float:
        left = min(running.max_tokens - self._engine.generated(running), OUTPUT_CLIP)
        return float(left) * expected_share(running, self._ratio)


def expected_share(sequence: Sequence, ratio: float) -> float:
    return 1.0 if sequence.request.ignore_eos else ratio
