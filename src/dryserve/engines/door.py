"""The API server in front of a scheduler. It is dryserve's own, whether the scheduler is fast or real."""

from mypy_extensions import i64

from dryserve.workload.request import Request


class Door:
    def __init__(self, stream_interval: i64) -> None:
        self.stream_interval = stream_interval  # after the first token, this many are sent at a time

    def refusal(self, request: Request, unfinished: i64, prefilling_tokens: i64) -> i64:
        """The status with which a request is turned away, or COMPLETED to let it in."""
        raise NotImplementedError

    def max_tokens(self, request: Request) -> i64:
        """The cap on the answer, as the scheduler has it."""
        raise NotImplementedError
