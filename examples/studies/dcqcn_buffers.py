"""Where DCQCN collapses and where it wins. Sixteen hosts send to host 0, through switches with more or less buffer."""

from plotting import Panel, main, size_name

from dryserve.network.build import build_network
from dryserve.network.keys.fabric import Fabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import MIB, NEVER, US

TRANSPORTS = {
    "DCQCN, no PFC": {"transport": "dcqcn", "pfc": False},
    "DCQCN with PFC": {"transport": "dcqcn"},
    "PFC alone": {"transport": "pfc"},
}
BUFFERS = tuple(size * MIB for size in (2, 4, 8, 16, 32, 64))
SENDERS = range(8, 24)


def burst_time(fabric: Fabric) -> int:
    """Until 1 MiB from each sender has arrived."""
    network = build_network(fabric, Topology(fabric, 24))
    network.start_many(SENDERS, [0] * len(SENDERS), [MIB] * len(SENDERS), 0)
    return network.run_until(NEVER)[0]


def bystander_time(fabric: Fabric, start: int = 20_000 * US) -> int:
    """For 16 MiB to idle host 1, from a host whose leaf has four of the senders in an incast that never ends."""
    network = build_network(fabric, Topology(fabric, 40))
    senders = [host for host in range(8, 40) if host % 2]
    network.start_many(senders, [0] * len(senders), [1 << 40] * len(senders), 0)
    network.run_until(start)
    network.start(8, 1, 16 * MIB, start)
    return network.run_until(NEVER)[0] - start


def study(buffers: tuple[int, ...] = BUFFERS) -> list[Panel]:
    panels = []
    for title, time in (("A burst of 16 x 1 MiB", burst_time), ("A bystander of a long incast", bystander_time)):
        fair = time(Fabric(routing="spray", model="flow"))
        lines = {
            name: [time(Fabric(routing="spray", buffer_bytes=size, **keys)) / fair for size in buffers]
            for name, keys in TRANSPORTS.items()
        }
        sizes = list(map(size_name, buffers))
        panels.append(Panel(title, "buffer", "time over that of fair sharing", sizes, lines, log_y=True))
    return panels


if __name__ == "__main__":
    main("Where DCQCN collapses and where it wins", study)
