"""A request inside SGLang's scheduler."""

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.engines.sequence import Sequence
from dryserve.workload.request import Request


class SglangSequence(Sequence):
    def __init__(self, request: Request, now: int, max_tokens: i64, root: Node) -> None:
        super().__init__(request, now, max_tokens)
        self.runs = request.text.lineage()
        self.node = root  # where its last match ended; locked from admission on
        self.chunk: i64 = 0  # its new tokens in the prefill batch being formed
        self.uncached = False  # its prefill has yet to enter the tree
