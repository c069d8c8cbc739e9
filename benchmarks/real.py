"""The fast schedulers beside the real ones on benchmark A's shape, loop against loop.

Run it with the Python of a compiled install, on Linux, after `dryserve engines install`.
"""

import os
import time
from pathlib import Path

from speed import COMMANDS, synthetic

from dryserve.engines.base import Listener
from dryserve.engines.real.launcher import Launcher
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run

REQUESTS = 2000


class Stopwatch(Listener):
    """Reads the CPU time of the replica and of this process at the first request's end, and at the last."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self.pid = launcher.process.pid
        self.ends = 0
        self.readings: list[tuple[float, float]] = []

    def ended(self, outcome, status, now) -> None:
        self.ends += 1
        if self.ends in (1, REQUESTS):
            replica = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()[-1]
            ticks = Path(f"/proc/{replica}/stat").read_text().rpartition(")")[2].split()[11:13]
            self.readings.append((sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), time.process_time()))


def main() -> None:
    print("| engine | real, requests a CPU s | fast | ratio | share of the simulation's process |\n" + "|---" * 5 + "|")
    for engine, command in COMMANDS.items():
        scenario = {"gpu": "h100-sxm", "serve": command, "workload": synthetic(REQUESTS, 10)[0]}
        with Launcher(engine) as launcher:
            watch = Stopwatch(launcher)
            run(load_scenario(scenario, {"scheduler": "real"}), listener=watch, launcher=launcher)
        replica, host = (last - first for first, last in zip(*watch.readings, strict=True))
        real = (REQUESTS - 1) / (replica + host)
        loaded = load_scenario(scenario)
        start = time.process_time()
        run(loaded)
        fast = REQUESTS / (time.process_time() - start)
        print(f"| {engine} | {real:,.0f} | {fast:,.0f} | {fast / real:,.0f}x | {host / (replica + host):.1%} |")


if __name__ == "__main__":
    main()
