"""A PCIe link: single transactions packet by packet, and the rates that long runs of them settle to."""

from fractions import Fraction
from math import ceil

from dryserve.network.keys.devices import Pcie
from dryserve.units import NS

# Gigatransfers a second on a lane, and the share of them that the line code leaves.
_GENERATIONS = {
    1: Fraction(5, 2) * Fraction(8, 10),
    2: 5 * Fraction(8, 10),
    3: 8 * Fraction(128, 130),
    4: 16 * Fraction(128, 130),
    5: 32 * Fraction(128, 130),
    6: 64 * Fraction(242, 256),
}
_CREDIT_BYTES = 16


class PcieLink:
    """Times are in picoseconds, rates in bytes of payload a picosecond, and buffers aligned. The device initiates."""

    def __init__(self, keys: Pcie) -> None:
        self._keys = keys
        gbps = _GENERATIONS[keys.generation or 5] * keys.lanes * (1 - Fraction(keys.link_overhead))
        self._byte_time = 8000 / gbps
        self._answer, self._credit_return = round(keys.read_ns * NS), round(keys.credit_return_ns * NS)
        self.write_window = min(keys.header_credits, keys.data_credits * _CREDIT_BYTES // keys.max_payload_bytes)

    def write_bytes(self, size: int) -> int:
        return size + ceil(size / self._keys.max_payload_bytes) * self._keys.request_overhead_bytes

    def read_bytes(self, size: int) -> int:
        """In both directions together."""
        parts = _cut(size, self._keys.max_read_bytes)
        return sum(self._keys.request_overhead_bytes + self._completion_bytes(part) for part in parts)

    def write_time(self, size: int) -> int:
        """A packet waits for the link, and for the credits of the one that is a window ahead of it."""
        ends: list[Fraction] = []
        free = Fraction(0)
        for part in _cut(size, self._keys.max_payload_bytes):
            if len(ends) >= self.write_window:
                free = max(free, ends[-self.write_window] + self._credit_return)
            free += self.write_bytes(part) * self._byte_time
            ends.append(free)
        return ceil(free)

    def read_time(self, size: int) -> int:
        """A request waits for a free tag, and its completions for their direction of the link."""
        keys = self._keys
        ends: list[int] = []
        asked = answered = Fraction(0)
        for part in _cut(size, keys.max_read_bytes):
            if len(ends) >= keys.outstanding_reads:
                asked = max(asked, Fraction(ends[-keys.outstanding_reads]))
            asked += keys.request_overhead_bytes * self._byte_time
            answered = max(answered, Fraction(ceil(asked) + self._answer))
            answered += self._completion_bytes(part) * self._byte_time
            ends.append(ceil(answered))
        return ceil(answered)

    @property
    def write_rate(self) -> float:
        size = self._keys.max_payload_bytes
        sending = self.write_bytes(size) * self._byte_time
        return float(size / max(sending, (sending + self._credit_return) / self.write_window))

    @property
    def read_rate(self) -> float:
        keys, size = self._keys, self._keys.max_read_bytes
        sending = max(self._completion_bytes(size), keys.request_overhead_bytes) * self._byte_time
        return size / max(float(sending), self.read_time(size) / keys.outstanding_reads)

    def _completion_bytes(self, size: int) -> int:
        return size + ceil(size / self._keys.max_payload_bytes) * self._keys.completion_overhead_bytes


def _cut(size: int, most: int) -> list[int]:
    return [min(most, size - at) for at in range(0, size, most)]
