"""Times whole processes, as the operating system accounts for them."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from statistics import median


@dataclass
class Usage:
    cpu_s: float
    peak_mb: float
    output: str


def run_once(command: list[str]) -> Usage:
    # Both sides get to cache their bytecode, as they do for users.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()[-2000:]}")
        return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read())


def side_by_side(commands: list[list[str]], repeats: int) -> list[Usage]:
    """Each command's median. They take turns, so that a change in the machine's load reaches all alike."""
    rounds = [[run_once(command) for command in commands] for _ in range(repeats)]
    return [
        Usage(median(run.cpu_s for run in runs), max(run.peak_mb for run in runs), runs[-1].output)
        for runs in zip(*rounds, strict=True)
    ]
