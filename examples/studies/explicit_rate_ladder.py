"""What do explicit rates cost, and what do they save? Hosts 1 to N each send one message to host 0."""

from plotting import Panel, main, size_name

from dryserve.network.keys.fabric import Fabric
from dryserve.network.schedules.run import run_schedule
from dryserve.network.schedules.schedule import Operation, Schedule
from dryserve.units import MIB

EXPLICIT = Fabric(topology="clos", transport="explicit-rate", buffer_bytes=MIB)
FAIR = Fabric(topology="clos", routing="spray", model="flow")
SIZES = tuple(1 << power for power in range(12, 25, 2))
FAN_INS = (1, 2, 4, 8, 16, 32, 63)


def incast(fabric: Fabric, senders: int, size: int) -> dict:
    sends = [Operation("send", 0, source, 0, size) for source in range(1, senders + 1)]
    return run_schedule(Schedule("incast", 64, sends), fabric)


def study(sizes: tuple[int, ...] = SIZES, fan_ins: tuple[int, ...] = FAN_INS) -> list[Panel]:
    slowdowns, queues = {}, {}
    for senders in fan_ins:
        runs = [(incast(EXPLICIT, senders, size), incast(FAIR, senders, size)) for size in sizes]
        slowdowns[f"{senders} to 1"] = [run["duration_us"] / fair["duration_us"] for run, fair in runs]
        queues[f"{senders} to 1"] = [run["max_buffer_bytes"] / 1024 for run, _ in runs]
    names = list(map(size_name, sizes))
    return [
        Panel("The last message", "message", "time over that of fair sharing", names, slowdowns),
        Panel("The fullest switch", "message", "KiB held, of 1,024", names, queues),
    ]


if __name__ == "__main__":
    main("The explicit-rate ladder", study)
