"""The hit rate of an LRU prefix cache at every size, from one pass over the requests."""

from bisect import bisect_right
from itertools import accumulate

from mypy_extensions import i64

from dryserve.workload.request import Run


class _Holdings:
    """How many tokens each request was the last to use, as a Fenwick tree. Requests are numbered from 1."""

    def __init__(self) -> None:
        self.sums: list[int] = [0]
        self.total: i64 = 0

    def append(self, tokens: i64) -> None:
        self.total += tokens
        request: i64 = len(self.sums)
        step: i64 = 1
        while request & step == 0:
            tokens += self.sums[request - step]
            step <<= 1
        self.sums.append(tokens)

    def remove(self, request: i64, tokens: i64) -> None:
        self.total -= tokens
        size: i64 = len(self.sums)
        while request < size:
            self.sums[request] -= tokens
            request += request & -request

    def after(self, request: i64) -> i64:
        tokens = self.total
        while request:
            tokens -= self.sums[request]
            request &= request - 1
        return tokens


class Reuse:
    """Stack distances, in a cache that takes in a prompt and its answer on arrival and evicts a text from its end.

    A token is hit if the cache has room for it, for those before it in its text, and for all others used since.
    So the distances of tokens that one request used last are consecutive, and such a stretch is handled as one.
    """

    def __init__(self) -> None:
        self.prompt_tokens = 0
        # The cache sizes at which each stretch of reused tokens starts to be hit, and is hit whole.
        self.starts: list[int] = []
        self.ends: list[int] = []
        self._holdings = _Holdings()
        # For each run, a stack of (last user, end) laid flat. The newest, whose tokens come first, is on top.
        self._users: dict[Run, list[int]] = {}

    @property
    def distinct_tokens(self) -> int:
        return int(self._holdings.total)

    def add(self, text: Run, prompt: i64, answer: i64) -> None:
        self.prompt_tokens += int(prompt)
        total = prompt + answer
        request: i64 = len(self._holdings.sums)
        runs = text.at(total - 1).lineage()
        user: i64 = 0
        first: i64 = 0
        at: i64 = 0
        for depth, run in enumerate(runs):
            end = runs[depth + 1].start if depth + 1 < len(runs) else total
            stack = self._users.get(run)
            if stack is None:
                self._users[run] = [request, end]
                continue
            while stack and at < end:
                if stack[-2] != user:
                    self._take(user, first, at, prompt)
                    user, first = stack[-2], at
                if stack[-1] > end:
                    at = end
                else:
                    at = stack.pop()
                    stack.pop()
            stack.append(request)
            stack.append(end)
        self._take(user, first, at, prompt)
        self._holdings.append(total)

    def _take(self, user: i64, first: i64, end: i64, prompt: i64) -> None:
        if first == end:
            return
        if first < prompt:
            others = self._holdings.after(user)
            self.starts.append(others + first)
            self.ends.append(others + min(end, prompt))
        self._holdings.remove(user, end - first)


class Curve:
    """Prompt tokens that are hit, against the cache's size in tokens."""

    def __init__(self, reuse: Reuse) -> None:
        self._starts = sorted(reuse.starts)
        self._ends = sorted(reuse.ends)
        self._start_sums = list(accumulate(self._starts, initial=0))
        self._end_sums = list(accumulate(self._ends, initial=0))
        self.unlimited = self._end_sums[-1] - self._start_sums[-1]
        self.enough = self._ends[-1] if self._ends else 0  # the size beyond which nothing is gained

    def hits(self, size: int) -> int:
        started, ended = bisect_right(self._starts, size), bisect_right(self._ends, size)
        return (started - ended) * size + self._end_sums[ended] - self._start_sums[started]

    def size_for(self, percent: int) -> int:
        """The smallest size with that much of an unlimited cache's hits."""
        low, high = 0, self.enough
        while low < high:
            middle = (low + high) // 2
            if 100 * self.hits(middle) >= percent * self.unlimited:
                high = middle
            else:
                low = middle + 1
        return low
