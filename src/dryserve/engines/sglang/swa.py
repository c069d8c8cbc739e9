"""SGLang's memory for sliding-window layers. A token takes room in both pools, and leaves the second one early."""

from heapq import heappop, heappush
from typing import Final, cast

from mypy_extensions import i64

from dryserve.cache.leaves import Node
from dryserve.cache.window_tree import WindowCache
from dryserve.engines.fast import FastEngine
from dryserve.engines.sglang.budget import PrefillBudget
from dryserve.engines.sglang.memory import Memory
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.engines.sglang.swa_budget import WindowBudget
from dryserve.workload.request import Request

EVICTION_INTERVAL: Final = 128  # a decoding request drops old keys once it has so many


class WindowSequence(SglangSequence):
    def __init__(self, request: Request, now: int, max_tokens: i64, root: Node) -> None:
        super().__init__(request, now, max_tokens, root)
        self.pinned_from: i64 = 0
        self.dropped: i64 = 0  # it has no window keys of its own before this token
        self.branch: i64 = 0  # where it left the tree, if only a missing window kept it from matching that far
        self.chunks: i64 = 0
        self.stashed: i64 = 0  # its length at the last checkpoint
        self.decoded = False
        self.alarm: i64 = 0  # which entry among the alarms is its own


class WindowMemory(Memory):
    def __init__(self, engine: FastEngine, settings: SglangSettings, cache: WindowCache) -> None:
        super().__init__(engine, settings, cache)
        self.retries = True
        self.windows = cache
        self._chunk_size: i64 = settings.chunked_prefill_size
        # A heap of the cohort's clocks at which a rider may have keys to drop, so that a step need not visit it.
        self._alarms: list[tuple[int, int, WindowSequence]] = []
        self._alarms_set: i64 = 0

    def budget(self) -> PrefillBudget:
        return WindowBudget(self.windows, self._settings, self.reserve)

    def sequence(self, request: Request, now: int, max_tokens: i64) -> SglangSequence:
        return WindowSequence(request, now, max_tokens, self.cache.root)

    def usage(self) -> float:
        return max(super().usage(), 1.0 - float(self.windows.second_room()) / float(self.windows.second_size))

    def make_room(self, tokens: i64) -> bool:
        fits = self.windows.make_room(tokens)
        return self.windows.make_second_room(tokens) and fits

    def match(self, sequence: SglangSequence) -> None:
        super().match(sequence)
        cast(WindowSequence, sequence).branch = self.windows.reach

    def hold(self, sequence: SglangSequence) -> None:
        super().hold(sequence)
        cast(WindowSequence, sequence).pinned_from = self.windows.pin_window(sequence.node)

    def pass_over(self, sequence: SglangSequence) -> None:
        self.windows.unpin_window(sequence.node, cast(WindowSequence, sequence).pinned_from)
        super().pass_over(sequence)

    def allocate_prefill(self, batch: list[SglangSequence]) -> i64:
        if not self.caching:
            for sequence in cast(list[WindowSequence], batch):
                if not self._engine.overlap:
                    self._drop(sequence, sequence.computed)
                elif sequence.chunks >= 2:  # the last chunk is still running
                    self._drop(sequence, sequence.computed - self._chunk_size)
                sequence.chunks += 1
        return super().allocate_prefill(batch)

    def allocate_decode(self, tokens: i64, room: i64, mixed: bool) -> None:
        self._ring(0)
        for sequence in cast(list[WindowSequence], self._engine.solo):
            if sequence.decoded:
                self._drop_if_due(sequence, sequence.known() - 1)
            sequence.decoded = True
            if sequence.alarm == 0:
                self._set_alarm(sequence, self._engine.cohort.clock, sequence.computed)
        self.allocate(tokens, room)

    def allocate(self, tokens: i64, room: i64) -> None:
        self.make_room(room)
        self.windows.free -= tokens
        self.windows.second_free -= tokens

    def horizon(self, steps: i64) -> i64:
        """It does not count on the keys that will be dropped."""
        pages = self.windows.second_room() // self.cache.page_size
        return self._engine.cohort.steps_within(pages, super().horizon(steps))

    def settle(self, steps: i64) -> None:
        """Goes from one step that drops or evicts to the next, as an eviction for either pool frees both."""
        cache, cohort, page = self.windows, self._engine.cohort, self.cache.page_size
        done: i64 = 0
        pages: i64 = 0
        while done < steps:
            self.make_room((cohort.new_pages(done + 1) - pages) * page)
            self._ring(done)
            self.make_room(cohort.size * page)
            quiet: i64 = min(steps, self._alarms[0][0] - cohort.clock) if self._alarms else steps
            spare = min(cache.free, cache.second_free) // page - cohort.size
            done = done + 1 if spare < 0 else cohort.steps_within(pages + spare, quiet - 1) + 1
            taken = cohort.new_pages(done) - pages
            self.allocate(taken * page, 0)
            pages += taken

    def checkpoint(self, sequence: SglangSequence, tokens: i64) -> None:
        """A request that has branched caches up to the branch first, so that the next finds a window there."""
        own, cache = cast(WindowSequence, sequence), self.windows
        finished = own.generated == own.length
        if not self.caching or (tokens == own.stashed and not finished):
            return
        own.stashed = tokens
        tokens -= own.lag
        branching = own.node.end < own.branch <= tokens
        end = own.branch if branching else tokens
        if not finished:
            self._drop(own, end - 1)
        held = own.node
        own.node = cache.insert_window(own.runs, end, held, own.dropped, own.inserted)
        cache.unpin_window(held, own.pinned_from)
        own.pinned_from = cache.pin_window(own.node)
        cache.policy.inserted(own.node, own.inserted, 0, own.request.priority)
        own.inserted = own.node.end
        if branching and not finished:
            self._drop(own, tokens - 1)

    def free(self, sequence: SglangSequence) -> None:
        own, cache = cast(WindowSequence, sequence), self.windows
        cache.second_free += cache.ceil(max(own.computed, own.allocated)) - max(own.node.end, own.dropped)
        cache.unpin_window(own.node, own.pinned_from)
        own.dropped = own.chunks = own.stashed = own.alarm = 0
        own.decoded = False
        super().free(own)

    def _drop_if_due(self, sequence: WindowSequence, length: i64) -> None:
        if length - self.windows.window >= sequence.dropped + EVICTION_INTERVAL:
            self._drop(sequence, length)

    def _drop(self, sequence: WindowSequence, length: i64) -> None:
        """Free its own keys that lie before the window which ends at `length`."""
        cache = self.windows
        if length - cache.window > sequence.dropped:
            start = max(sequence.dropped, sequence.node.end)
            edge = length - (cache.ceil(cache.window) if self.caching else cache.window)
            sequence.dropped = cache.floor(max(start, edge))
            cache.second_free += sequence.dropped - start

    def _set_alarm(self, sequence: WindowSequence, clock: i64, computed: i64) -> None:
        due = max(sequence.dropped + EVICTION_INTERVAL + self.windows.window, computed + 1)
        self._alarms_set += 1
        sequence.alarm = self._alarms_set
        heappush(self._alarms, (int(clock + due - computed), int(sequence.alarm), sequence))

    def _ring(self, ahead: i64) -> None:
        """Let riders drop keys, in the step that many after the cohort's next."""
        engine, alarms = self._engine, self._alarms
        clock = engine.cohort.clock + ahead
        while alarms and alarms[0][0] <= clock:
            _, alarm, sequence = heappop(alarms)
            if alarm != sequence.alarm:
                continue
            sequence.alarm = 0
            if sequence.riding:
                computed = sequence.computed + clock - sequence.boarded
                seen = (
                    computed - i64(engine.overlap) if ahead else sequence.input_tokens + engine.generated(sequence) - 1
                )
                self._drop_if_due(sequence, seen)
                self._set_alarm(sequence, clock, computed)
