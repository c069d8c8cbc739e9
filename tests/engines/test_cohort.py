from hypothesis import given
from hypothesis import strategies as st

from dryserve.cost.base import Batch
from dryserve.engines.cohort import Cohort
from dryserve.engines.sequence import Sequence
from dryserve.workload.request import Request, Run

TOTALS = ("decodes", "decode_context", "decode_windowed", "decodes_in_window")


@given(st.sampled_from([1, 4]), st.sampled_from([0, 12]), st.lists(st.tuples(st.integers(1, 20), st.integers(0, 5))))
def test_totals_equal_those_of_the_riders_one_by_one(page, window, moves):
    cohort, lengths = Cohort(page, window), {}
    for length, steps in moves:
        if length % 5 == 0 and lengths:
            leaver = next(iter(lengths))
            cohort.leave(leaver)
            assert leaver.computed == lengths.pop(leaver)
        sequence = Sequence(Request(0, 0, Run(), length, 1, 1), 0, 1)
        sequence.computed = lengths[sequence] = length
        cohort.join(sequence, 10_000)
        assert cohort.new_pages(steps) == sum((n + k) % page == 0 for n in lengths.values() for k in range(steps))
        cohort.advance(steps)
        lengths = {rider: n + steps for rider, n in lengths.items()}
        together, apart = Batch(window), Batch(window)
        cohort.add_to(together)
        for n in lengths.values():
            apart.add(1, n + 1)
        assert [getattr(together, name) for name in TOTALS] == [getattr(apart, name) for name in TOTALS]
        last = cohort.horizon() - 1
        grown = sum(min(n + 1 + last, window) for n in lengths.values())
        assert grown == together.decode_windowed + last * together.decodes_in_window
