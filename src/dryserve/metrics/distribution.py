"""Statistics of very many integers, kept as arithmetic sequences."""

from math import sqrt
from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i64

PERCENTILES: Final = (("median", 50), ("p90", 90), ("p95", 95), ("p99", 99))
STATISTICS: Final = ("mean", "median", "std", "p90", "p95", "p99")
_FIELDS: Final = 4  # first, slope, terms, copies
_EXACT_SEQUENCES: Final = 1 << 21
_BUCKET_BITS: Final = 14
_LOOK_BACK: Final = 6  # for an equal value, as the gaps of one step differ only by the drafts accepted
_STRIDE: Final = 61  # between the sequences of a sample; a prime, so as to fall in with no pattern
_SMALLEST_SAMPLE: Final = 256
_BEYOND: Final = 1 << 62


class Distribution:
    """Exact up to `exact_sequences` sequences. Past that, values within 1 part in 8,192 become their mean."""

    def __init__(self, exact_sequences: i64 = _EXACT_SEQUENCES) -> None:
        self.count: i64 = 0
        self._sequences = vec[i64]()
        self._room = exact_sequences * _FIELDS
        self._buckets: _Buckets | None = None

    def add(self, first: i64, slope: i64 = 0, terms: i64 = 1, copies: i64 = 1) -> None:
        """Add `copies` of each of first, first + slope, ..., which has `terms` terms."""
        self.count += terms * copies
        if terms == 1:
            sequences, end = self._sequences, len(self._sequences)
            for at in range(end - _FIELDS, max(end - _LOOK_BACK * _FIELDS, 0) - 1, -_FIELDS):
                if sequences[at] == first and sequences[at + 2] == 1:
                    sequences[at + 3] += copies
                    return
        self._sequences = _append(self._sequences, first, slope, terms, copies)
        if len(self._sequences) > self._room:
            self._buckets = self._buckets or _Buckets()
            self._buckets.add(self._sequences)
            self._sequences = vec[i64]()

    def statistics(self, unit: float) -> dict[str, float | None]:
        """The STATISTICS in the given unit, as NumPy defines them; None without any value."""
        if self.count == 0:
            return dict.fromkeys(STATISTICS)
        sequences = self._sequences if self._buckets is None else self._buckets.beside(self._sequences)
        mean, deviation = _moments(sequences, self.count)
        found = {"mean": mean, "std": deviation}
        last = int(self.count) - 1
        values = _values(sequences, [last * percent // 100 for _, percent in PERCENTILES], last)
        for name, percent in PERCENTILES:
            rank, part = divmod(last * percent, 100)
            found[name] = values[rank] + (values[min(rank + 1, last)] - values[rank]) * part / 100
        return {name: round(found[name] / unit, 9) for name in STATISTICS}


def _moments(sequences: vec[i64], count: i64) -> tuple[float, float]:
    # Sums are taken about one of the values, so that the squares keep their precision.
    origin = sequences[0]
    total = squares = 0.0
    for at in range(0, len(sequences), _FIELDS):
        slope, terms = float(sequences[at + 1]), float(sequences[at + 2])
        centre = float(sequences[at] - origin) + slope * (terms - 1) / 2
        weight = terms * float(sequences[at + 3])
        total += weight * centre
        squares += weight * (centre * centre + slope * slope * (terms * terms - 1) / 12)
    shift = total / float(count)
    return float(origin) + shift, sqrt(max(squares / float(count) - shift * shift, 0.0))


class _Part:
    """Some of the values: `count` of them, with `skipped` others below."""

    def __init__(self, sequences: vec[i64], skipped: i64, count: i64) -> None:
        self.sequences = sequences
        self.skipped = skipped
        self.count = count


def _values(sequences: vec[i64], ranks: list[int], last: int) -> dict[int, int]:
    """The values at these ranks and at those that follow them, up to the `last`.

    Among many sequences a sample tells roughly where a rank lies, so one pass drops most of them.
    """
    values: dict[int, int] = {}
    if len(sequences) >= _SMALLEST_SAMPLE * _STRIDE * _FIELDS:
        sample = _sample(sequences)
        size, margin = int(sample.count), 4 / sqrt(len(sample.sequences) / _FIELDS)
        for rank in ranks:
            ends = [min(max(int((rank / last + off) * size), 0), size - 1) for off in (-margin, margin)]
            bounds: dict[int, int] = {}
            _select(sample.sequences, 0, ends, bounds)
            near = _between(sequences, bounds[ends[0]], bounds[ends[1]] + 1)
            if near.skipped <= rank < near.skipped + near.count - 1:
                _select(near.sequences, near.skipped, [rank, rank + 1], values)
    missing = sorted({min(rank + up, last) for rank in ranks for up in (0, 1)} - set(values))
    if missing:
        _select(sequences, 0, missing, values)
    return values


def _sample(sequences: vec[i64]) -> _Part:
    kept = vec[i64]()
    count: i64 = 0
    for at in range(0, len(sequences), _STRIDE * _FIELDS):
        kept = _append(kept, sequences[at], sequences[at + 1], sequences[at + 2], sequences[at + 3])
        count += sequences[at + 2] * sequences[at + 3]
    return _Part(kept, 0, count)


def _select(sequences: vec[i64], skipped: i64, ranks: list[int], values: dict[int, int]) -> None:
    """Quickselect of several ranks at once. `skipped` values lie below all of these sequences."""
    pivot = _pivot(sequences)
    below = up_to = skipped
    for at in range(0, len(sequences), _FIELDS):
        below += _terms_below(sequences, at, pivot) * sequences[at + 3]
        up_to += _terms_below(sequences, at, pivot + 1) * sequences[at + 3]
    values.update({rank: pivot for rank in ranks if below <= rank < up_to})
    lower = [rank for rank in ranks if rank < below]
    upper = [rank for rank in ranks if rank >= up_to]
    if lower:
        _select(_between(sequences, -_BEYOND, pivot).sequences, skipped, lower, values)
    if upper:
        _select(_between(sequences, pivot + 1, _BEYOND).sequences, up_to, upper, values)


def _pivot(sequences: vec[i64]) -> i64:
    """The median of a few sequences' middle terms."""
    size = len(sequences) // _FIELDS
    middles = []
    for pick in range(15):
        at = (pick * 2654435761 + size // 2) % size * _FIELDS
        middles.append(int(sequences[at] + sequences[at + 1] * (sequences[at + 2] // 2)))
    return sorted(middles)[7]


def _terms_below(sequences: vec[i64], at: i64, bound: i64) -> i64:
    first, slope, terms = sequences[at], sequences[at + 1], sequences[at + 2]
    if first >= bound:
        return 0
    if first + slope * (terms - 1) < bound:
        return terms
    return (bound - first - 1) // slope + 1


def _between(sequences: vec[i64], low: i64, high: i64) -> _Part:
    """The values from `low` up to `high`."""
    kept = vec[i64]()
    skipped: i64 = 0
    count: i64 = 0
    for at in range(0, len(sequences), _FIELDS):
        first, slope, terms, copies = sequences[at], sequences[at + 1], sequences[at + 2], sequences[at + 3]
        if first + slope * (terms - 1) < low:
            skipped += terms * copies
        elif first < high:
            before = _terms_below(sequences, at, low)
            terms = _terms_below(sequences, at, high) - before
            skipped += before * copies
            count += terms * copies
            if terms:
                kept = _append(kept, first + slope * before, slope, terms, copies)
    return _Part(kept, skipped, count)


def _append(sequences: vec[i64], first: i64, slope: i64, terms: i64, copies: i64) -> vec[i64]:
    return append(append(append(append(sequences, first), slope), terms), copies)


class _Buckets:
    """Values that agree in their first _BUCKET_BITS bits."""

    def __init__(self) -> None:
        size = (66 - _BUCKET_BITS) << (_BUCKET_BITS - 1)
        self._counts = vec[i64]([0] * size)
        self._totals = vec[float]([0.0] * size)
        self._used = vec[i64]()

    def add(self, sequences: vec[i64]) -> None:
        shift: i64 = 0  # the bits that a value drops, which are mostly as many as the last one's
        for at in range(0, len(sequences), _FIELDS):
            slope = sequences[at + 1]
            done: i64 = 0
            while shift and sequences[at] >> (shift - 1) >> _BUCKET_BITS == 0:
                shift -= 1
            while done < sequences[at + 2]:
                first = sequences[at] + slope * done
                while first >> shift >> _BUCKET_BITS:
                    shift += 1
                terms = _terms_below(sequences, at, ((first >> shift) + 1) << shift) - done
                weight = terms * sequences[at + 3]
                bucket = (shift << (_BUCKET_BITS - 1)) + (first >> shift)
                if self._counts[bucket] == 0:
                    self._used = append(self._used, bucket)
                self._counts[bucket] += weight
                self._totals[bucket] += float(weight) * (float(first) + float(slope * (terms - 1)) / 2)
                done += terms

    def beside(self, sequences: vec[i64]) -> vec[i64]:
        """A copy of the sequences, and each bucket as copies of its mean."""
        joined = sequences[:]
        for bucket in self._used:
            count = self._counts[bucket]
            joined = _append(joined, round(self._totals[bucket] / float(count)), 0, 1, count)
        return joined
