"""A request inside SGLang's scheduler."""

from typing import Any, Final

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.radix import RadixCache
from dryserve.engines.sequence import Sequence
from dryserve.workload.request import Request, Run

Place = tuple[Any, ...]  # a key that no other request has, and then the request

IN_BATCH_PREFIX: Final = 32


class SglangSequence(Sequence):
    def __init__(self, request: Request, now: int, max_tokens: i64, root: Node) -> None:
        super().__init__(request, now, max_tokens)
        self.runs = request.text.lineage()
        self.lag: i64 = 0  # by how many its keys in the cache are fewer than its tokens: 1 where they are pairs
        self.node = root  # where its last match ended; locked from admission on
        self.host_hit: i64 = 0  # the tokens after that on the host
        self.inserted: i64 = 0  # how much of it has entered the tree since admission
        self.allocated: i64 = 0  # the tokens that it has room for, where those are more than it has computed
        self.measured: i64 = 0  # its length when it was last tried for a prefill or mixed into one
        self.rank: i64 = 0  # its priority, the most urgent lowest; 0 without priority scheduling
        self.entry: i64 = 0  # orders the times at which requests last entered the queue
        self.place: Place = ()  # in the queue, which gives it its meaning
        self.prefilled_before: i64 = 0  # the queue's count of prefilled tokens at that time
        self.uncached = False  # its prefill has yet to enter the tree

    def match(self, cache: RadixCache, tokens: i64) -> None:
        self.node = cache.match(self.runs, tokens - self.lag)
        self.host_hit = cache.host_hit

    def start(self) -> Run:
        """It stands for the first tokens, by which SGLang tells that two waiting requests share a prefix."""
        return self.request.text.at(IN_BATCH_PREFIX - 1)

    def follows(self, starts: set[Run]) -> bool:
        """After a match: whether it does better to wait, as an earlier request will cache its start. Adds to those."""
        if self.node.end <= IN_BATCH_PREFIX <= self.known():
            if self.start() in starts:
                return True
            starts.add(self.start())
        return False


def schema_of(sequence: Sequence) -> str:
    extras = sequence.request.extras
    return "" if extras is None else extras.schema
