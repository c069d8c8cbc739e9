"""A request inside a fast scheduler, and a step on its way through the GPU."""

from typing import Final

from mypy_extensions import i64

from dryserve.cost.base import Batch
from dryserve.engines.base import Row
from dryserve.metrics.results import COMPLETED, Outcome
from dryserve.workload.request import Request

ARRIVING: Final = 0  # the scheduler has not read it yet
WAITING: Final = 1
DETACHED: Final = 2  # holds KV outside the running batch: before it joins, or while its last token is in flight
RUNNING: Final = 3
ENDED: Final = 4


class Sequence(Outcome):
    """While it rides in the cohort, `computed` and `generated` stand still; the cohort knows by how much."""

    def __init__(self, request: Request, now: int, max_tokens: i64) -> None:
        super().__init__(request, now)
        self.input_tokens = request.input_tokens
        self.adapter = "" if request.extras is None else request.extras.adapter
        self.max_tokens = max_tokens  # all that a policy may know of the answer's length
        self.length: i64 = min(request.output_tokens, max_tokens)
        self.fate: i64 = COMPLETED  # its status, once it has that many
        self.state: i64 = ARRIVING
        self.position: i64 = 0  # orders the running batch
        self.computed: i64 = 0  # tokens with KV, those of steps in flight included
        self.in_flight: i64 = 0  # tokens sampled by steps whose result has not come back
        self.chunk: i64 = 0  # its new tokens in the batch being formed
        self.claimed = False  # its KV is kept for a transfer between a prefill and a decode replica
        self.riding = False
        self.boarded: i64 = 0  # the cohort's clock when it joined
        self.due: i64 = 0  # and after the step whose token ends its answer or a streamed chunk
        self.rode: Step | None = None  # a step in flight that it took as a rider, before it left the cohort

    def known(self) -> i64:
        return self.input_tokens + self.generated

    def reaches_max_tokens(self) -> bool:
        """Whether the scheduler can tell that it needs no more steps."""
        return self.generated + self.in_flight >= self.max_tokens


class Step:
    def __init__(self) -> None:
        self.launched = False
        self.end = 0
        self.rows: list[Sequence] = []  # those that sample a token and do not ride, in batch order
        self.decodes = False  # whether the cohort takes part
        self.riders: i64 = 0


class OpenStep:
    """What is measured and logged of a step once the network has told its times."""

    def __init__(self, step: Step, host: i64, batch: Batch, rows: list[Row]) -> None:
        self.step = step
        self.host = host
        self.batch = batch
        self.rows = rows


def insert_in_order(sequences: list[Sequence], sequence: Sequence) -> None:
    at: i64 = len(sequences)
    if at == 0 or sequences[at - 1].position < sequence.position:
        sequences.append(sequence)
    else:
        sequences.insert(_place(sequences, sequence), sequence)


def remove_in_order(sequences: list[Sequence], sequence: Sequence) -> None:
    sequences.pop(_place(sequences, sequence))


def _place(sequences: list[Sequence], sequence: Sequence) -> i64:
    low: i64 = 0
    high: i64 = len(sequences)
    while low < high:
        middle = (low + high) >> 1
        if sequences[middle].position < sequence.position:
            low = middle + 1
        else:
            high = middle
    return low
