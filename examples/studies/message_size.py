"""How large must a message be to fill a 400G link? One pair of hosts on different leaves, on the packet model."""

from plotting import Panel, main, size_name

from dryserve.network.keys.fabric import Fabric
from dryserve.network.schedules.run import run_schedule
from dryserve.network.schedules.schedule import Operation, Schedule

FABRIC = Fabric(topology="clos", transport="pfc")
SIZES = tuple(1 << power for power in range(12, 25, 2))
ROUNDS = 50


def goodput_gbps(size: int, in_flight: int) -> float:
    """Each message that arrives lets another start."""
    sends = [Operation("send", 0, 0, 8, size, waits=at >= in_flight) for at in range(ROUNDS * in_flight)]
    for at, send in enumerate(sends[:-in_flight]):
        send.after_end.append(at + in_flight)
    summary = run_schedule(Schedule("messages", 16, sends), FABRIC)
    return summary["bytes"] * 8 / summary["duration_us"] / 1000


def study(sizes: tuple[int, ...] = SIZES) -> list[Panel]:
    lines = {f"{count} in flight": [goodput_gbps(size, count) for size in sizes] for count in (1, 4, 16)}
    return [Panel("Across two leaves", "message", "goodput, Gb/s", list(map(size_name, sizes)), lines)]


if __name__ == "__main__":
    main("Message size against goodput", study)
