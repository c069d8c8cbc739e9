"""The seam for what a request's adapter, images and schema add to its steps."""

from mypy_extensions import i64, mypyc_attr

from dryserve.cost.base import Batch
from dryserve.metrics.results import Outcome
from dryserve.workload.request import Extras


@mypyc_attr(allow_interpreted_subclasses=True)
class Tally:
    """Of one scheduler. It hears only of requests with extras, and in no fixed order within a step."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # for the summary; the server swaps in the run's

    def prepare(self, extras: Extras, now: int) -> int:
        """When the API server has the request ready for the scheduler."""
        return now

    def accept(self, outcome: Outcome, now: int) -> None:
        """The request has reached the scheduler."""

    def add(self, outcome: Outcome, tokens: i64, context: i64) -> None:
        """It is in the step being formed."""

    def board(self, extras: Extras, riders: i64) -> None:
        """A request joins the cohort, or with -1 leaves it. It then takes its steps without `add`."""

    def ride(self) -> None:
        """The cohort is in the step being formed."""

    def repeat(self, batch: Batch) -> bool:
        """In place of `ride` and `close`, for each step of a span. It changes only the batch.

        Returns False if the steps would differ in what it adds.
        """
        return True

    def close(self, batch: Batch) -> None:
        """Add to the `extra_gpu` and `extra_host` of a step in which there was such a request."""

    def count(self, name: str, amount: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + amount
