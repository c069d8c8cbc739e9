"""Communication among a group of GPUs: its closed-form price, and the flows that it puts on a fabric."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Phase(NamedTuple):
    """Flows between ranks on different nodes, which start together. What follows waits for them all.

    The time on links inside a node is in `wait`, or in `floor` where it overlaps the flows.
    """

    wait: float  # seconds before the flows start
    sources: Sequence[int] = ()
    targets: Sequence[int] = ()
    sizes: Sequence[float] = ()  # payload bytes
    floor: float = 0  # the least seconds from the flows' start to the phase's end
    repeat: int = 1  # times in a row, each with its wait


class Inside(NamedTuple):
    """All that an exchange sends between ranks of one node, for a run that simulates those links."""

    flows: Sequence[tuple[int, int, float]]  # from a rank, to a rank, so many bytes
    seconds: float  # the part of the closed form that grows with the bytes


class Exchange:
    """One collective or transfer among `ranks` GPUs, which fill one node before the next."""

    name: str  # such as "all-reduce" or "dispatch"
    ranks: int
    seconds: float  # on links that nothing else uses
    crosses_nodes: bool
    # Equal for exchanges that are so alike that a fabric slows them by the same factor: the algorithm, and sizes
    # within a factor of about 1.4.
    kind: Hashable
    layer = 0  # where each layer's exchange is known, and loads other links than the rest of its kind
    varies = False  # whether `phases` depends on the draw

    def phases(self, draw: int) -> list[Phase]:
        """On an idle star, they take about `seconds`. Each `draw` routes tokens to experts anew."""
        raise NotImplementedError

    def inside(self) -> Inside:
        return Inside((), 0)


class Use(NamedTuple):
    """An exchange as a step uses it, over all the pipeline's stages."""

    exchange: Exchange
    count: int  # type: ignore[assignment]
    groups: int = 1  # that run it at once: group g has a stage's ranks from g times the exchange's `ranks`
    cover: float = 0  # seconds of compute that run beside each one, and hide that much of it


def with_slack(uses: list[Use], slack: float) -> list[Use]:
    """For a step in which the GPU waits `slack` seconds for the host's launches, and so may lose as much on links."""
    if slack <= 0:
        return uses
    far = any(use.exchange.crosses_nodes for use in uses)
    weights = [use.exchange.seconds * (use.exchange.crosses_nodes == far) for use in uses]
    total = sum(use.count * weight for use, weight in zip(uses, weights, strict=True))
    return [
        use._replace(cover=max(use.cover, weight) + slack * weight / total) if weight and use.count else use
        for use, weight in zip(uses, weights, strict=True)
    ]
