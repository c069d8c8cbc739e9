from random import Random

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve.metrics.distribution import Distribution

sequences = st.lists(
    st.tuples(st.integers(0, 10**10), st.sampled_from([0, 1, 50_000, 10**8]), st.integers(1, 40), st.integers(1, 5)),
    min_size=1,
    max_size=40,
)


def both(drawn, distribution):
    values = []
    for first, slope, terms, copies in drawn:
        distribution.add(first, slope, terms, copies)
        values += [first + slope * term for term in range(terms)] * copies
    expected = {"mean": numpy.mean(values), "median": numpy.median(values), "std": numpy.std(values)}
    return distribution.statistics(1.0), expected | {f"p{p}": numpy.percentile(values, p) for p in (90, 95, 99)}


@given(sequences)
def test_statistics_are_those_of_the_values_written_out(drawn):
    found, expected = both(drawn, Distribution())
    assert found == pytest.approx(expected, rel=1e-11, abs=1e-3)


@settings(max_examples=40)
@given(sequences)
def test_past_its_limit_it_stays_within_one_part_in_8192(drawn):
    found, expected = both(drawn, Distribution(3))
    assert found.pop("std") == pytest.approx(expected.pop("std"), abs=expected["p99"] / 8192 + 1)
    assert found == pytest.approx(expected, rel=1 / 8192, abs=1)


@pytest.mark.parametrize("heavy", [1, 100_000])
def test_many_sequences_give_the_same_even_where_a_sample_misses_most_of_the_values(heavy):
    draw = Random(0).randrange
    drawn = [(draw(10**6), draw(3) * 500, 1 + draw(4), 1 + draw(2)) for _ in range(16_000)]
    drawn[1] = (200_000, 1, heavy, 1)
    found, expected = both(drawn, Distribution())
    assert found == pytest.approx(expected, rel=1e-11, abs=1e-3)


def test_nothing_has_no_statistics():
    assert set(Distribution().statistics(1.0).values()) == {None}
