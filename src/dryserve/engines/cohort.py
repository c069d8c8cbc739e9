"""The requests that decode in lockstep, kept as totals so that a step need not visit them."""

from bisect import bisect_right, insort

from librt.vecs import vec
from mypy_extensions import i64

from dryserve.cost.base import Batch
from dryserve.engines.sequence import Sequence


class Cohort:
    """A request joins after a step that it shared with the cohort, so all riders have had their last token together."""

    def __init__(self, page_size: i64, window: i64) -> None:
        self.riders: list[Sequence] = []  # the next to finish is the last
        self.size: i64 = 0
        self.clock: i64 = 0  # steps taken
        self.token_at = 0
        self._context: i64 = 0
        self._page_size = page_size
        # Slot k counts the riders that start a page whenever the clock is k, modulo the page size.
        self._page_starts = vec[i64]([0] * page_size)
        self._phase: i64 = 0
        self._window = window
        self._crossings: list[int] = []  # sorted clocks at which a rider's next step fills the window
        self._crossings_total: i64 = 0

    def join(self, sequence: Sequence, steps: i64) -> None:
        sequence.riding = True
        sequence.boarded = self.clock
        sequence.due = self.clock + steps
        low: i64 = 0
        high = self.size
        while low < high:
            middle = (low + high) >> 1
            if self.riders[middle].due > sequence.due:
                low = middle + 1
            else:
                high = middle
        self.riders.insert(low, sequence)
        self._count(sequence, 1)

    def leave(self, sequence: Sequence) -> i64:
        """Bring the sequence's KV length up to date, and return how many steps it rode."""
        if self.riders[-1] is sequence:
            self.riders.pop()
        else:
            self.riders.remove(sequence)
        steps = self.clock - sequence.boarded
        sequence.computed += steps
        sequence.riding = False
        self._count(sequence, -1)
        return steps

    def advance(self, steps: i64) -> None:
        self.clock += steps
        self._context += steps * self.size
        self._phase = self.clock % self._page_size
        while self._crossings and self._crossings[0] <= self.clock:
            self._crossings_total -= self._crossings.pop(0)

    def horizon(self) -> i64:
        """Steps until a rider is due or passes the window."""
        steps = self.riders[-1].due - self.clock
        return min(steps, self._crossings[0] - self.clock + 1) if self._crossings else steps

    def new_pages(self, steps: i64) -> i64:
        """How many pages the next steps start."""
        pages: i64 = 0
        if steps >= self._page_size:
            pages = steps // self._page_size * self.size
            steps %= self._page_size
        phase = self._phase
        for _ in range(steps):
            pages += self._page_starts[phase]
            phase += 1
            if phase == self._page_size:
                phase = 0
        return pages

    def steps_within(self, pages: i64, steps: i64) -> i64:
        """The most steps, up to the given number, that start no more than `pages` pages."""
        if self.size * ((steps - 1) // self._page_size + 1) <= pages:
            return steps
        low: i64 = 0
        while low < steps:
            middle = (low + steps + 1) >> 1
            if self.new_pages(middle) <= pages:
                low = middle
            else:
                steps = middle - 1
        return low

    def add_to(self, batch: Batch) -> None:
        """Add the riders' next step."""
        inside: i64 = len(self._crossings)
        batch.decodes += self.size
        batch.decode_context += self._context + self.size
        batch.decode_windowed += self.size * self._window - self._crossings_total + inside * self.clock
        batch.decodes_in_window += inside

    def _count(self, sequence: Sequence, sign: i64) -> None:
        self.size += sign
        self._context += sign * sequence.computed
        self._page_starts[(self.clock - sequence.computed) % self._page_size] += sign
        if sequence.computed + 1 < self._window:
            crossing = self.clock + self._window - sequence.computed - 1
            self._crossings_total += sign * crossing
            if sign > 0:
                insort(self._crossings, crossing)
            else:
                self._crossings.pop(bisect_right(self._crossings, crossing) - 1)
