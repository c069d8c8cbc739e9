"""SGLang's waiting queue and `--schedule-policy`. Sorts are stable and in place, and their matches use the cache."""

from collections import deque
from typing import Final

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.radix import RadixCache
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.workload.request import Run

_MOST_MATCHES: Final = 128
_REFRESH_INTERVAL: Final = 32
_IN_BATCH_PREFIX: Final = 32


class WaitingQueue:
    def __init__(self, cache: RadixCache, settings: SglangSettings) -> None:
        self.sequences: deque[SglangSequence] = deque()
        self.size: i64 = 0
        self._cache = cache
        self._caching = not settings.disable_radix_cache
        self._policy: str = settings.schedule_policy if self._caching else "fcfs"
        self._fcfs = self._policy == "fcfs"
        self._refreshes: i64 = 0

    def append(self, sequence: SglangSequence) -> None:
        self.sequences.append(sequence)
        self.size += 1

    def pop(self) -> None:
        self.sequences.popleft()
        self.size -= 1

    def sort(self) -> None:
        if self.size == 0:
            return
        if self._fcfs or (self._policy == "lpm" and self.size > _MOST_MATCHES):
            self._refresh()
            return
        followers = self._match_all()
        if self._policy == "lpm":
            self._sort_by([1 if one in followers else -_matched(one) for one in self.sequences])
        else:
            self.sequences = deque(_depth_first(list(self.sequences), self._cache.root))

    def _sort_by(self, keys: list[int]) -> None:
        sequences = list(self.sequences)
        self.sequences = deque([sequences[at] for at in sorted(range(len(keys)), key=keys.__getitem__)])

    def _refresh(self) -> None:
        """Now and then, keep the prefixes of the next requests from being evicted."""
        if self._caching and self._refreshes % _REFRESH_INTERVAL == 0:
            for at in range(min(self.size, _MOST_MATCHES) - 1, -1, -1):
                sequence = self.sequences[at]
                self._cache.match(sequence.runs, sequence.known())
        self._refreshes += 1

    def _match_all(self) -> set[SglangSequence]:
        """Returns those that do better to wait, since an earlier request will cache the start of their prompt."""
        starts: set[Run] = set()
        followers: set[SglangSequence] = set()
        for sequence in self.sequences:
            sequence.node = self._cache.match(sequence.runs, sequence.known())
            if sequence.node.end <= _IN_BATCH_PREFIX <= sequence.known():
                start = sequence.request.text.at(_IN_BATCH_PREFIX - 1)
                if start in starts:
                    followers.add(sequence)
                starts.add(start)
        return followers


def _matched(sequence: SglangSequence) -> int:
    return min(sequence.node.end, sequence.known() - 1)


def _depth_first(sequences: list[SglangSequence], root: Node) -> list[SglangSequence]:
    """Subtrees with more requests come first, and a node's own requests after those of its children."""
    own: dict[Node, list[SglangSequence]] = {}
    for sequence in sequences:
        own.setdefault(sequence.node, []).append(sequence)
    weights: dict[Node, int] = {}
    children: dict[Node, list[Node]] = {}
    for node, matched in own.items():
        while node.parent is not None:
            if node not in weights:
                children.setdefault(node.parent, []).append(node)
            weights[node] = weights.get(node, 0) + len(matched)
            node = node.parent
    backwards: list[SglangSequence] = []
    stack = [root]
    while stack:
        node = stack.pop()
        backwards.extend(reversed(own.get(node, [])))
        stack.extend(sorted(children.get(node, []), key=lambda child: (-weights[child], child.born)))
    backwards.reverse()
    return backwards
