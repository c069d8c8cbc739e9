"""The Cost seam: a batch's shape gives a duration."""

from typing import TYPE_CHECKING, Final

from mypy_extensions import i64, mypyc_attr

if TYPE_CHECKING:
    from dryserve.network.collectives.exchange import Use
    from dryserve.workload.request import Route

UNBOUNDED: Final = 1 << 40
LONGEST_STEP: Final = 10**15  # keeps a span of such steps within 64 bits
_MOST_STREAMS: Final = 1024  # beyond the most that run at once, requests only wait and send nothing


class Batch:
    """The totals of one step that its cost depends on. A context includes the step's new tokens.

    Where the model has a window (see `Cost.window`), the `windowed` totals count at most that much of each context.
    """

    def __init__(self, window: i64) -> None:
        self.window = window
        self.decodes: i64 = 0
        self.decode_context: i64 = 0
        self.decode_windowed: i64 = 0
        self.decodes_in_window: i64 = 0  # those whose windowed context grows with the next step
        self.prefills: i64 = 0
        self.prefill_tokens: i64 = 0
        self.prefill_context: i64 = 0
        self.prefill_windowed: i64 = 0
        self.prefill_pairs: i64 = 0  # of a query and a key that it attends to
        self.prefill_windowed_pairs: i64 = 0
        self.drafts: i64 = 0  # tokens that decodes verify besides their own
        self.extra_gpu: i64 = 0  # picoseconds for adapters, images and grammars, which engines add to the cost's
        self.extra_host: i64 = 0
        self.routes: list[tuple[int, int, int, Route]] | None = None  # request, first token, end, recorded experts

    def clear(self) -> None:
        self.decodes = self.decode_context = self.decode_windowed = self.decodes_in_window = 0
        self.prefills = self.prefill_tokens = self.prefill_context = self.prefill_windowed = 0
        self.prefill_pairs = self.prefill_windowed_pairs = self.drafts = self.extra_gpu = self.extra_host = 0
        self.routes = None

    def tokens(self) -> i64:
        return self.decodes + self.drafts + self.prefill_tokens

    def add_verify(self, new: i64, context: i64) -> None:
        """Add a decode whose new tokens after the first are drafts."""
        self.add(1, context)
        self.drafts += new - 1

    def add(self, new: i64, context: i64) -> None:
        """Add one request. With a single new token it is a decode."""
        windowed = min(context, self.window)
        if new == 1:
            self.decodes += 1
            self.decode_context += context
            self.decode_windowed += windowed
            if context < self.window:
                self.decodes_in_window += 1
            return
        self.prefills += 1
        self.prefill_tokens += new
        self.prefill_context += context
        self.prefill_windowed += min(context, self.window + new)
        self.prefill_pairs += attended_pairs(context, context) - attended_pairs(context - new, context)
        self.prefill_windowed_pairs += attended_pairs(context, self.window) - attended_pairs(context - new, self.window)


def attended_pairs(tokens: i64, window: i64) -> i64:
    """Causal attention over the first `tokens`, each seeing at most `window` keys."""
    ramp = min(tokens, window)
    return ramp * (ramp + 1) // 2 + (tokens - ramp) * window


class HostRates:
    """Picoseconds: the scheduler's for a step, then the API server's for a request."""

    def __init__(
        self,
        step: i64 = 0,
        request: i64 = 0,
        token: i64 = 0,
        http: i64 = 0,
        tokenize: i64 = 0,
        latency: i64 = 0,
        stream: i64 = 0,
    ) -> None:
        self.step = step
        self.request = request
        self.token = token
        self.http = http
        self.tokenize = tokenize
        self.latency = latency
        self.stream = stream


@mypyc_attr(allow_interpreted_subclasses=True)
class Cost:
    """Prices steps in picoseconds. It is a pure function of the batch, so replicas share one."""

    def __init__(self, window: i64 = 0, host: HostRates | None = None) -> None:
        self.window = window  # the most keys that a sliding-window or sparse layer reads; 0 without such layers
        self.host_rates = host or HostRates()

    def gpu_time(self, batch: Batch) -> tuple[i64, i64, i64]:
        """(first, slope, steps): this step takes `first`. Pipeline stages each take an equal share of that.

        If the batch only decodes, and goes on while no request passes the window, its step j takes exactly
        first + j * slope for every j below `steps`, which is at least 1. The slope is never negative.
        """
        raise NotImplementedError

    def host_time(self, batch: Batch) -> i64:
        """How long the scheduler takes to prepare the step. It does not depend on the contexts of decodes."""
        host = self.host_rates
        return host.step + host.request * (batch.decodes + batch.prefills) + host.token * batch.prefill_tokens

    def lockstep_time(self, batches: list[Batch]) -> i64:
        """A step that data-parallel ranks take together, waiting for the slowest. An idle rank's batch is empty."""
        longest: i64 = 0
        for batch in batches:
            if batch.decodes or batch.prefills:
                longest = max(longest, self.gpu_time(batch)[0])
        return longest

    def traffic(self, batches: list[Batch]) -> "list[Use]":
        """The exchanges that a step's time contains. It takes a batch for each lockstep rank, or a list of one.

        The list may be shared between calls, so it is not to be changed.
        """
        return []

    def intake_time(self, input_tokens: i64, streams: i64) -> tuple[i64, i64]:
        """(busy, latency) for a request that finds `streams` others unfinished.

        The API server is `busy` with one request at a time. The `latency` then passes before the scheduler can read it,
        and stands for the first token's way back too.
        """
        host = self.host_rates
        return host.http + host.tokenize * input_tokens, host.latency + host.stream * min(streams, _MOST_STREAMS)
