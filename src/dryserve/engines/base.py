"""The Engine seam: one replica, as the cluster sees it."""

from mypy_extensions import i64, mypyc_attr

from dryserve.metrics.results import Outcome
from dryserve.units import NEVER
from dryserve.workload.request import Request

Row = tuple[int, int, int]  # request, new tokens, context with them


class Claim:
    """KV memory that a replica keeps for a transfer of `tokens` tokens. Advance it to `now` before a call."""

    def __init__(self, tokens: i64, rank: i64) -> None:
        self.tokens = tokens
        self.rank = rank  # the data-parallel rank that holds it

    def settle(self, prefill: Outcome, now: int) -> None:
        """The transfer is over: a prefill replica frees the memory, and a decode replica runs the request."""
        raise NotImplementedError

    def refuse(self, status: i64, now: int) -> None:
        """Nothing will come: the decode replica ends the request."""
        raise NotImplementedError


@mypyc_attr(allow_interpreted_subclasses=True)
class Listener:
    """Hears what an engine does. Steps are spelled out only for a listener that asks for them."""

    def __init__(self, wants_steps: bool = False) -> None:
        self.wants_steps = wants_steps
        self.wants_tokens = False  # only for an engine without spans; its requests can then be cancelled too
        self.wants_first_tokens = False  # on time: an engine's `next_event` then never lies past one
        self.steps_from = 0  # it may be spared the steps outside this time
        self.steps_until = NEVER

    def first_token(self, request: Request) -> None:
        pass

    def tokens(self, outcome: Outcome) -> None:
        """More of a request's tokens have gone out."""

    def claimed(self, outcome: Outcome, claim: Claim) -> None:
        """A prefill replica has a request's KV ready to send, or a decode replica has made room for it."""

    def ended(self, outcome: Outcome, status: i64, now: int) -> None:
        """A request has completed, was refused, or was given up."""

    def stirred(self) -> None:
        """A step has ended on the network, so the engine's next event may be earlier than it was."""

    def step(self, replica: int, rank: int, start: int, end: int, rows: list[Row]) -> None:
        """A step was launched, with these rows in order of request."""


class Engine:
    """Runs only when it is advanced. At one instant the order is completions, then all arrivals, then scheduling."""

    def listen(self, listener: Listener) -> None:
        raise NotImplementedError

    def submit(self, request: Request, now: int) -> None:
        """Take a request at the time to which the engine was last advanced."""
        raise NotImplementedError

    def cancel(self, request: Request, now: int) -> None:
        """Its client leaves, if the request is here. A listener must want tokens, unless it is a sample."""
        raise NotImplementedError

    def advance(self, until: int) -> None:
        """Deliver the results that are due by `until`, and schedule whatever is scheduled before it."""
        raise NotImplementedError

    def reach(self, until: int) -> None:
        """Advance only as far as is needed to report the ends that are due, and to take a request at that time."""
        self.advance(until)

    def next_event(self) -> int:
        """A time worth advancing to, before which no request ends unless more arrive; NEVER for an idle engine."""
        raise NotImplementedError

    def load(self) -> i64:
        """The requests that have not ended."""
        raise NotImplementedError

    # What routers read, as of the time to which the engine was last advanced.

    def queued(self) -> i64:
        """The requests that wait to be admitted."""
        raise NotImplementedError

    def kv_usage(self) -> float:
        """The share of the pool that requests hold."""
        raise NotImplementedError

    def cached(self, request: Request) -> tuple[i64, i64, i64]:
        """The tokens of a prompt that the GPU has cached, then the further ones of the host tier and of storage."""
        raise NotImplementedError
