"""Every command and feature on a tiny input, a usual one and ten times that, through each of its interfaces.

Run it on Linux with the Python of a compiled install. Ten times the work may take twelve times the CPU time.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from measure import run_once
from scaling_cases import CASES, Case, Words
from server import cpu_seconds, load, server

MOST_GROWTH = 12
SIMULATE = """
import sys, time, dryserve
dryserve.simulate(sys.argv[1]).summary  # imports what it needs
start = time.process_time()
dryserve.simulate(sys.argv[2]).summary
print(time.process_time() - start)
"""
# The usual size, and the (prompt, answer, delay) of each request at a size.
HTTP = {
    "streams": (200, lambda size: [(256, 128, 0)] * size),
    "tokens in a prompt": (3_900, lambda size: [(size, 8, 0)] * 50),
    "tokens in an answer": (2_000, lambda size: [(32, size, 0)] * 20),
}


def sizes(usual: int) -> tuple[int, int, int]:
    return max(2, usual // 1000), usual, 10 * usual


def by_command(runs: list[Words], repeats: int) -> list[float]:
    commands = [[sys.executable, "-m", "dryserve", *words] for words in runs]
    run_once(commands[0])  # which may compile a network model
    return [min(run_once(command).cpu_s for _ in range(repeats)) for command in commands]


def by_python(runs: list[Words], repeats: int) -> list[float]:
    """In a process that has started already, so that start-up hides no growth."""
    commands = [[sys.executable, "-c", SIMULATE, runs[0][1], words[1]] for words in runs]
    return [min(float(run_once(command).output) for _ in range(repeats)) for command in commands]


def by_http(requests: list[tuple[int, int, float]]) -> float:
    with server("--time-scale", "100") as (pid, port):
        before = cpu_seconds(pid)
        load(port, requests)
        return cpu_seconds(pid) - before


def show(name: str, interface: str, usual: int, times: list[float]) -> bool:
    growth = times[2] / max(times[1], 1e-3)
    print(f"| {name} | {usual:,} | {interface} |", *(f"{time:.3f} |" for time in times), f"{growth:.1f}x |", flush=True)
    return growth <= MOST_GROWTH


def measure(name: str, case: Case, repeats: int) -> bool:
    with tempfile.TemporaryDirectory() as top:
        runs = [case.prepare(Path(tempfile.mkdtemp(dir=top)), size) for size in sizes(case.usual)]
        met = show(name, "CLI", case.usual, by_command(runs, repeats))
        if runs[0][0] == "run" and runs[0][2:] == ["--json"]:
            met &= show(name, "Python", case.usual, by_python(runs, repeats))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--repeats", type=int, default=1, help="of which the least counts")
    arguments = parser.parse_args()
    print("| case | usual size | through | tiny, CPU s | usual | tenfold | growth |\n" + "|---" * 7 + "|")
    met = [measure(name, case, arguments.repeats) for name, case in CASES.items() if re.search(arguments.only, name)]
    for grown, (usual, requests) in HTTP.items():
        if re.search(arguments.only, name := f"serve: {grown}"):
            met.append(show(name, "HTTP", usual, [by_http(requests(size)) for size in sizes(usual)]))
    print(f"{sum(met)} of {len(met)} cases grow by at most {MOST_GROWTH}x.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
