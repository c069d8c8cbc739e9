"""The Network seam for transfers, whose ends are not known when they start, since later ones slow them."""

from typing import Final

NO_EVENT: Final = 1 << 100


class Network:
    def start(self, source: int, target: int, size: float, now: int) -> int:
        """Begin to move `size` bytes between two ports, once advanced to `now`. Returns the transfer's number."""
        raise NotImplementedError

    def next_event(self) -> int:
        raise NotImplementedError

    def advance(self, until: int) -> list[int]:
        """Go on to `until`, which is no later than the next event. Returns the transfers that end then."""
        raise NotImplementedError
