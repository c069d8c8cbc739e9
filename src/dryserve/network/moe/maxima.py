"""How far the busiest of many ranks is expected to be above their mean."""

from math import log2, sqrt


def expected_maximum(draws: int) -> float:
    """Of that many standard normal variables, within 5% up to 64 and 13% up to 1,024."""
    return float(0.58 * log2(draws) ** 0.8)


def expected_most(mean: float, draws: int) -> float:
    """The largest of that many Poisson counts, whose tail is longer."""
    excess = expected_maximum(draws)
    return mean + excess * sqrt(mean) + max(excess * excess - 1, 0) / 6 * min(1, sqrt(mean))
