"""The step cost that the engines call. It only looks up and adds what `roofline` works out."""

from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from dryserve.cost.base import UNBOUNDED, Batch, Cost, HostRates
from dryserve.network.collectives.exchange import Use, with_slack
from dryserve.units import SECOND

_REMEMBERED: Final = 1 << 16
_KNOT_BITS: Final = 4  # eight knots for each doubling


class Curve:
    """A slow function of a count, evaluated at knots, interpolated between them and remembered."""

    def __init__(self, picoseconds: Callable[[int], int]) -> None:
        self._picoseconds = picoseconds
        self._knots: dict[int, int] = {}
        self._values: list[int] = []

    def at(self, count: i64) -> i64:
        if count < len(self._values):
            value: i64 = self._values[count]
            if value:
                return value
        return self._learn(count)

    def _learn(self, count: int) -> int:
        spacing = 1 << max(0, count.bit_length() - _KNOT_BITS)
        past = count % spacing
        value = self._knot(count - past)
        if past:
            value += (self._knot(count - past + spacing) - value) * past // spacing
        if count < _REMEMBERED:
            self._values.extend([0] * (count + 1 - len(self._values)))
            self._values[count] = value
        return value

    def _knot(self, count: int) -> int:
        if count not in self._knots:
            self._knots[count] = self._picoseconds(count)
        return self._knots[count]


class AttentionRates:
    """Picoseconds over all the layers that see the whole context, or all that have a window."""

    def __init__(
        self, decode_key: i64, serial_key: i64, mixed_key: i64, prefill_key: i64, prefill_pair: i64, prefill_token: i64
    ) -> None:
        self.decode_key = decode_key
        self.serial_key = serial_key  # for the keys of one decode of the mean length, which others do not hide
        self.mixed_key = mixed_key  # in place of `decode_key` where the batch has a prefill
        self.prefill_key = prefill_key
        self.prefill_pair = prefill_pair
        self.prefill_token = prefill_token


class Attention:
    """A step's work on its contexts."""

    def __init__(self, full: AttentionRates, windowed: AttentionRates) -> None:
        self._full = full
        self._windowed = windowed

    def slope(self, batch: Batch) -> i64:
        """What one more token of context in each decode adds to `time`."""
        slope = self._full.decode_key * batch.decodes + self._windowed.decode_key * batch.decodes_in_window
        return slope + self._full.serial_key if batch.decodes else slope

    def time(self, batch: Batch) -> i64:
        full = self._full
        windowed = self._windowed
        time: i64 = 0
        if batch.decodes:
            time = full.serial_key * (batch.decode_context // batch.decodes)
        if batch.prefills == 0:
            time += full.decode_key * batch.decode_context + windowed.decode_key * batch.decode_windowed
        else:
            time += full.mixed_key * batch.decode_context + windowed.mixed_key * batch.decode_windowed
            time += full.prefill_key * batch.prefill_context + windowed.prefill_key * batch.prefill_windowed
            time += full.prefill_pair * batch.prefill_pairs + windowed.prefill_pair * batch.prefill_windowed_pairs
            time += (full.prefill_token + windowed.prefill_token) * batch.prefill_tokens
        return time


class Launches:
    """The sizes of CUDA graphs, and the picoseconds in which the host launches the layers without a whole graph."""

    def __init__(
        self, decode: tuple[int, ...], piecewise: tuple[int, ...], pieces: i64, eager: i64, pauses: i64
    ) -> None:
        self._decode = _padded(decode)
        self._piecewise = _padded(piecewise)
        self._pieces = pieces
        self._eager = eager
        self._pauses = pauses

    def choose(self, tokens: i64, prefills: bool) -> tuple[i64, i64, i64]:
        """(the tokens with their padding, the host's time to launch them, the GPU's pauses between launches)."""
        if not prefills and tokens < len(self._decode):
            return self._decode[tokens], 0, 0
        if tokens < len(self._piecewise):
            return self._piecewise[tokens], self._pieces, self._pauses
        return tokens, self._eager, self._pauses

    def captures(self, tokens: i64, prefills: bool) -> bool:
        return tokens < len(self._piecewise) or (not prefills and tokens < len(self._decode))


def _padded(sizes: tuple[int, ...]) -> list[int]:
    """For each count up to the largest size, the size that it is padded to."""
    table: list[int] = []
    for size in sizes:
        table.extend([size] * (size + 1 - len(table)))
    return table


class PhysicalCost(Cost):
    """`own` is a function of a rank's tokens, `shared` of those of all the `ranks`, and `requests` of its requests.

    `uses` gives the exchanges that they contain, for a rank's tokens and requests. `rerouted` gives what recorded
    choices of experts add to `shared` at so many tokens, which may be negative.
    """

    def __init__(
        self,
        own: Curve,
        shared: Curve,
        requests: Curve,
        attention: Attention,
        launches: Launches,
        uses: Callable[[int, int], list[Use]],
        rerouted: Callable[[list[Batch], int], int],
        host: HostRates,
        window: i64,
        ranks: i64,
    ) -> None:
        super().__init__(window, host)
        self._own = own
        self._shared = shared
        self._requests = requests
        self._attention = attention
        self._launches = launches
        self._uses = uses
        self._traffic: dict[tuple[int, int], list[Use]] = {}
        self._rerouted = rerouted
        self._ranks = ranks

    def gpu_time(self, batch: Batch) -> tuple[i64, i64, i64]:
        """Any other data-parallel ranks are taken to have batches like this one."""
        tokens, launching, pauses = self._launches.choose(batch.tokens(), batch.prefills > 0)
        layers = self._own.at(tokens) + self._shared.at(tokens * self._ranks) + self._attention.time(batch) + pauses
        if batch.routes is not None:
            layers += self._rerouted([batch], tokens * self._ranks)
        after = self._requests.at(batch.decodes + batch.prefills)
        slope = self._attention.slope(batch)
        if layers >= launching:
            return layers + after, slope, UNBOUNDED
        # The GPU waits for the host, until the contexts have grown enough.
        return launching + after, 0, (launching - layers) // slope + 1 if slope else UNBOUNDED

    def lockstep_time(self, batches: list[Batch]) -> i64:
        layers, launching, after = self._together(batches)
        return max(layers, launching) + after

    def _together(self, batches: list[Batch]) -> tuple[i64, i64, i64]:
        """(the GPU's time for the layers, the host's to launch them, the time after them)."""
        most: i64 = 0
        total: i64 = 0
        attention: i64 = 0
        requests: i64 = 0
        prefills = recorded = False
        for batch in batches:
            recorded = recorded or batch.routes is not None
            most = max(most, batch.tokens())
            total += max(1, batch.tokens())  # an idle rank runs a dummy token
            attention = max(attention, self._attention.time(batch))
            requests = max(requests, batch.decodes + batch.prefills)
            prefills = prefills or batch.prefills > 0
        if most == 0:
            return 0, 0, 0
        tokens, launching, pauses = self._launches.choose(most, prefills)
        if self._launches.captures(most, prefills):  # all the ranks then replay the same graph
            total = tokens * self._ranks
        layers = self._own.at(tokens) + self._shared.at(total) + attention + pauses
        if recorded:
            layers += self._rerouted(batches, total)
        return layers, launching, self._requests.at(requests)

    def traffic(self, batches: list[Batch]) -> list[Use]:
        most: i64 = 0
        requests: i64 = 0
        prefills = False
        for batch in batches:
            most = max(most, batch.tokens())
            requests = max(requests, batch.decodes + batch.drafts + batch.prefills)  # each draft has logits
            prefills = prefills or batch.prefills > 0
        if most == 0:
            return []
        tokens, launching, _ = self._launches.choose(most, prefills)
        shape = int(tokens), int(requests)
        if shape not in self._traffic:
            if len(self._traffic) == _REMEMBERED:
                self._traffic.clear()
            self._traffic[shape] = self._uses(shape[0], shape[1])
        slack = launching - self._together(batches)[0] if launching else 0
        return with_slack(self._traffic[shape], int(slack) / SECOND) if slack > 0 else self._traffic[shape]
