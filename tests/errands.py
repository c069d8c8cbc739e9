"""Tasks for the tests of workers, in a module that a worker can import."""

import os
import signal
import time
from pathlib import Path

from dryserve import InputError


def errand(task):
    """Leaves its process's number in `log`, and then does what the task's other keys say."""
    if log := task.get("log"):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
    print("chatter that is no reply")
    if task.get("parent", os.getpid()) != os.getpid() and len(Path(log).read_text().split()) <= task["deaths"]:
        os.kill(os.getpid(), signal.SIGKILL)
    if "refuse" in task:
        raise InputError(task["refuse"])
    time.sleep(task.get("sleep", 0))
    return {"pid": os.getpid(), "pair": (task.get("n"), 1 / task.get("n", 1)), "far": float("inf")}


def read(path):
    return Path(path).read_text()
