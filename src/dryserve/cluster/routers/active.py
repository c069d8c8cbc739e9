"""The prompts in flight on a replica, with the tokens that they share counted once."""

from mypy_extensions import i64

from dryserve.cluster.routers.history import own_end
from dryserve.cluster.routers.ranking import only
from dryserve.workload.request import Run


class _Reach:
    """How far prompts follow one run."""

    def __init__(self, start: i64) -> None:
        self.furthest = start
        self.prompts: dict[int, int] = {}  # how many leave it at each token


class ActivePrompts:
    """A prompt is given as its lineage and its length. `holders` is the whole pool's: who has each run in flight."""

    def __init__(self, number: int, holders: dict[Run, int]) -> None:
        self.tokens: i64 = 0
        self._number = number
        self._holders = holders
        self._reaches: dict[Run, _Reach] = {}

    def shared(self, runs: list[Run], tokens: i64) -> i64:
        shared: i64 = 0
        for depth in range(len(runs)):
            reach = self._reaches.get(runs[depth])
            if reach is None:
                break
            shared = min(reach.furthest, own_end(runs, depth, tokens))
        return shared

    def add(self, runs: list[Run], tokens: i64) -> None:
        for depth in range(len(runs)):
            run, end = runs[depth], own_end(runs, depth, tokens)
            if run.start >= tokens:
                break
            reach = self._reaches.get(run)
            if reach is None:
                reach = _Reach(run.start)
                self._reaches[run] = reach
                self._holders[run] = self._holders.get(run, 0) | only(self._number)
            reach.prompts[end] = reach.prompts.get(end, 0) + 1
            if end > reach.furthest:
                self.tokens += end - reach.furthest
                reach.furthest = end

    def remove(self, runs: list[Run], tokens: i64) -> None:
        for depth in range(len(runs)):
            run, end = runs[depth], own_end(runs, depth, tokens)
            if run.start >= tokens:
                break
            reach = self._reaches[run]
            others = reach.prompts.pop(end) - 1
            if others:
                reach.prompts[end] = others
            elif not reach.prompts:
                self._forget(run)
            elif end == reach.furthest:
                reach.furthest = max(reach.prompts)
                self.tokens -= end - reach.furthest

    def clear(self) -> None:
        for run in list(self._reaches):
            self._forget(run)

    def _forget(self, run: Run) -> None:
        self.tokens -= self._reaches.pop(run).furthest - run.start
        others = self._holders.pop(run) ^ only(self._number)
        if others:
            self._holders[run] = others
