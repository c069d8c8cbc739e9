"""Who gets the receiver's link in an incast? Two senders share its leaf, and the others cross the spines."""

from plotting import Panel, main

from dryserve.network.build import build_network
from dryserve.network.keys.fabric import Fabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import US

TRANSPORTS = {"PFC": "pfc", "DCQCN with PFC": "dcqcn", "explicit rate": "explicit-rate"}
SENDERS = (4, 8, 16, 32, 56)


def rates_gbps(transport: str, senders: int, window_us: int) -> list[float]:
    """Each sender's rate on the wire in the second of two windows, with no end to its data."""
    fabric = Fabric(topology="clos", transport=transport)
    network = build_network(fabric, Topology(fabric, 64))
    sources = [1, 2, *range(8, 6 + senders)]
    network.start_many(sources, [0] * senders, [1 << 40] * senders, 0)
    network.run_until(window_us * US)
    before = network.carried()
    network.run_until(2 * window_us * US)
    after = network.carried()
    return [(after[source] - before[source]) * 8 / window_us / 1000 for source in sources]


def jain(rates: list[float]) -> float:
    return sum(rates) ** 2 / len(rates) / sum(rate**2 for rate in rates)


def study(senders: tuple[int, ...] = SENDERS, window_us: int = 100_000) -> list[Panel]:
    runs = {name: [rates_gbps(one, count, window_us) for count in senders] for name, one in TRANSPORTS.items()}
    fairness = {name: list(map(jain, rates)) for name, rates in runs.items()}
    totals = {name: list(map(sum, rates)) for name, rates in runs.items()}
    return [
        Panel("Fairness", "senders", "Jain's index (1 is equal shares)", senders, fairness),
        Panel("Use of the 400G link", "senders", "total rate, Gb/s", senders, totals),
    ]


if __name__ == "__main__":
    main("Incast fairness", study)
