"""The flow or packet model with its background traffic, on a clock of its own that can stand still."""

from collections.abc import Sequence
from heapq import heappop, heappush

from dryserve.network.base import Network
from dryserve.network.keys.fabric import Background
from dryserve.network.shared.sites import Near
from dryserve.network.topologies.clos import bytes_per_ps
from dryserve.units import NEVER

_WINDOW = 4  # messages that a background flow has on their way at most, so that it yields to a full link


class _Stream:
    def __init__(self, flow: Background) -> None:
        self.flow = flow
        self.period = max(round(flow.message_bytes / bytes_per_ps(flow.gbps)), 1)
        self.sending = 0
        self.stalled = False
        self.delivered = 0


class Wire:
    """While time is skipped, queues, rates and background flows stay as they are."""

    def __init__(self, network: Network, background: Sequence[Background]) -> None:
        self.network = network
        self.streams = [_Stream(flow) for flow in background]
        self.now = 0  # its own time
        self.sent = 0.0  # bytes of exchanges and background flows
        self._skipped = 0
        self._due = [(0, index) for index in range(len(background))]
        self._messages: dict[int, int] = {}

    def start(
        self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[float], near: Sequence[Near], floor: int
    ) -> int:
        """`near`, and the time before which their end does not matter, are for a wire with the nodes' own links."""
        return self.network.start_many(sources, targets, sizes, self.now)

    def skip_to(self, time: int) -> None:
        self._skipped = time - self.now

    def run_until(self, limit: int) -> tuple[int, list[int]]:
        """As `Network.run_until`, in the run's time."""
        last = limit - self._skipped if limit < NEVER else NEVER
        while True:
            self.now, ended = self.network.run_until(min(last, self._due[0][0]) if self._due else last)
            if self.streams:
                ended = [number for number in ended if not self._delivered(number)]
                while self._due and self._due[0][0] <= self.now:
                    self._send(heappop(self._due)[1])
            if ended or self.now == last:
                return self.now + self._skipped, ended

    def background_flows(self, duration: int) -> list[tuple[int, int, float]]:
        """Their bytes in a run that long, at the rate that each got while the wire's time passed."""
        flows = []
        for stream in self.streams:
            rate = bytes_per_ps(stream.flow.gbps)
            if self.now:
                rate = min(rate, (stream.delivered + stream.sending * stream.flow.message_bytes) / self.now)
            flows.append((stream.flow.source, stream.flow.target, rate * duration))
        return flows

    def _send(self, index: int) -> None:
        stream = self.streams[index]
        stream.stalled = stream.sending == _WINDOW
        if not stream.stalled:
            flow = stream.flow
            stream.sending += 1
            self.sent += flow.message_bytes
            self._messages[self.network.start(flow.source, flow.target, flow.message_bytes, self.now)] = index
            heappush(self._due, (self.now + stream.period, index))

    def _delivered(self, number: int) -> bool:
        index = self._messages.pop(number, None)
        if index is None:
            return False
        stream = self.streams[index]
        stream.sending -= 1
        stream.delivered += stream.flow.message_bytes
        if stream.stalled:
            stream.stalled = False
            heappush(self._due, (self.now, index))
        return True
