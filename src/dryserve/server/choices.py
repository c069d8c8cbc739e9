"""An answer on its way to a client."""

from collections.abc import Callable

from dryserve.live import Ask, Call


class Choice:
    __slots__ = ("ask", "call", "closed", "counted", "index", "streams", "token_at", "wake", "written")

    def __init__(self, index: int, ask: Ask, call: Call, streams: bool, wake: "Callable[[Choice], None]") -> None:
        self.index = index
        self.ask = ask
        self.call = call
        self.streams = streams
        self.wake = wake
        self.written = 0  # tokens handed to the connection
        self.closed = False  # whether its end has been too
        self.counted = 0  # tokens in the metrics
        self.token_at = 0

    def tokens(self) -> int:
        """How many the client is due by now."""
        return 0 if self.ask.max_tokens == 0 else self.call.sent

    def finish_reason(self) -> str:
        return "stop" if self.call.stopped else "length"

    def cached_by_tier(self) -> dict[str, int]:
        outcome = self.call.outcome
        lower = {"host": outcome.host_tokens, "storage": outcome.storage_tokens}
        return {"device": outcome.cached_tokens - sum(lower.values())} | lower
