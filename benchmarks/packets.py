"""`dryserve net` beside htsim on the same flows: data packets a CPU second, as a whole process and simulating alone.

The fabric is a Clos of 400G links with 8 hosts a leaf and 8 spines. docs/network.md has the figures.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from math import ceil
from pathlib import Path
from statistics import median

from measure import run_once, side_by_side

from dryserve.network.schedules.flows import read_flows
from dryserve.network.schedules.run import run_schedule
from dryserve.runtime import hot_section
from dryserve.scenario.fabric import read_fabric

TARGET = 5
# htsim's own two-tier shape for 128 hosts is this fabric. A smaller pattern leaves the last leaves idle.
PEER_FABRIC = "-nodes 128 -tiers 2 -linkspeed 400000"
# Each mode's binary, its options, and our routing to match. The last is the fastest found: it has few ACKs, as we
# have none, and queues that never overflow.
MODES = {
    "RoCE, PFC": ("htsim_roce", "-strat ecmp_host -paths 1 -mtu 4096 -q 1000", "ecmp"),
    "UEC": ("htsim_uec", "-mtu 4160", "spray"),
    "UEC, lean": (
        "htsim_uec",
        "-mtu 4160 -sack_threshold 65536 -q 1000 -load_balancing_algo oblivious -sender_cc_algo constant "
        "-host_queue_type prio",
        "spray",
    ),
}


def peer_ends(command: list[str], end_us: int) -> list[float]:
    output = run_once([*command, "-end", str(end_us)]).output
    return [float(end) for end in re.findall(r"finished at ([\d.]+)", output)]


def simulation_alone(pattern: Path, fabric_file: Path, repeats: int) -> float:
    schedule, fabric = read_flows(str(pattern)), read_fabric(str(fabric_file))
    times = []
    for _ in range(repeats + 1):  # the first loads the kernel
        with hot_section():
            start = time.process_time()
            run_schedule(schedule, fabric)
            times.append(time.process_time() - start)
    return median(times[1:])


def compare(pattern: Path, mode: str, peer: Path, repeats: int) -> bool:
    binary, options, routing = MODES[mode]
    fabric, matrix = Path("fabric.yaml"), Path("flows.cm")
    fabric.write_text(f"routing: {routing}\ntransport: pfc\npause_bytes: 62400\n")
    matrix.write_text(re.sub(r"Nodes \d+", "Nodes 128", pattern.read_text()))
    ours = [sys.executable, "-m", "dryserve", "net", str(pattern), "--fabric", str(fabric), "--json"]
    theirs = [str(peer / binary), *PEER_FABRIC.split(), *options.split(), "-tm", str(matrix)]
    summary = json.loads(run_once(ours).output)
    # htsim's RoCE senders keep waking until the end, so it is told to end just after its last flow.
    end = ceil(1.3 * summary["duration_us"])
    while len(ends := peer_ends(theirs, end)) < summary["flows"]:
        if end > 20 * summary["duration_us"]:
            raise SystemExit(f"{binary} does not finish {pattern.name}.")
        end *= 2
    commands = [ours, [*theirs, "-end", str(ceil(max(ends)) + 1)], [*theirs, "-end", "1"]]
    our_run, their_run, their_start = side_by_side(commands, repeats)
    seconds = {
        "whole process": (our_run.cpu_s, their_run.cpu_s),
        "simulation": (simulation_alone(pattern, fabric, repeats), their_run.cpu_s - their_start.cpu_s),
    }
    packets = summary["packets"]
    print(f"{pattern.stem}, {mode}: {packets:,} packets, ", end="")
    print(f"last flow at {summary['duration_us']:,.0f} us (htsim {max(ends):,.0f})")
    for name, (our_s, their_s) in seconds.items():
        sides = [f"{cpu_s:.3f} s, {packets / cpu_s / 1e6:.2f} million a second" for cpu_s in (our_s, their_s)]
        print(f"  {name:<14}{sides[0]} (htsim {sides[1]}): {their_s / our_s:.1f}x", flush=True)
    return their_run.cpu_s >= TARGET * our_run.cpu_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder that holds htsim_roce and htsim_uec, optimised")
    parser.add_argument("patterns", type=Path, help="the folder that holds permutation.cm and alltoall.cm")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    peer, patterns = arguments.peer.resolve(), arguments.patterns.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # htsim writes its logs here
        met = [
            compare(patterns / f"{name}.cm", mode, peer, arguments.repeats)
            for name in ("permutation", "alltoall")
            for mode in MODES
        ]
    print(f"The target of {TARGET}x as a whole process is {'met' if all(met) else 'MISSED'}.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
