"""The Engine seam: one replica, as the cluster sees it."""

from typing import Final

from mypy_extensions import i64, mypyc_attr

from dryserve.workload.request import Request

NEVER: Final = 1 << 100

Row = tuple[int, int, int]  # request, new tokens, context with them


@mypyc_attr(allow_interpreted_subclasses=True)
class Listener:
    """Hears what an engine does. Steps are spelled out only for a listener that asks for them."""

    def __init__(self, wants_steps: bool = False) -> None:
        self.wants_steps = wants_steps

    def ended(self, request: Request, now: int) -> None:
        """A request has completed, was refused, or was given up."""

    def step(self, replica: int, rank: int, start: int, end: int, rows: list[Row]) -> None:
        """A step was launched, with these rows in order of request."""


class Engine:
    """Runs only when it is advanced. At one instant the order is completions, then all arrivals, then scheduling."""

    def listen(self, listener: Listener) -> None:
        raise NotImplementedError

    def submit(self, request: Request, now: int) -> None:
        """Take a request at the time to which the engine was last advanced."""
        raise NotImplementedError

    def advance(self, until: int) -> None:
        """Deliver the results that are due by `until`, and schedule whatever is scheduled before it."""
        raise NotImplementedError

    def next_event(self) -> int:
        """A time worth advancing to, before which no request ends unless more arrive; NEVER for an idle engine."""
        raise NotImplementedError

    def load(self) -> i64:
        """The requests that have not ended."""
        raise NotImplementedError
