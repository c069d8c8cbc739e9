"""A task and its outcome as lines of JSON, so that it gives the same result wherever it runs.

Run as a module, this is a local worker: it answers each line of its input with one line of output.
"""

import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from dryserve.errors import InputError

Function = Callable[[Any], Any]
ATTEMPTS = 3  # a task that has killed so many workers would kill any


def request(function: Function, task: Any) -> str:
    return json.dumps([function.__module__, function.__qualname__, task])


def is_importable(function: Function) -> bool:
    """Whether another process finds the function by its name."""
    module = sys.modules.get(function.__module__)
    return function.__module__ != "__main__" and getattr(module, function.__qualname__, None) is function


def answer_here(function: Function, line: str) -> str:
    return json.dumps({"result": function(json.loads(line)[2])})


def answer(line: str) -> str:
    try:
        module, name, _ = json.loads(line)
        return answer_here(getattr(import_module(module), name), line)
    except InputError as error:
        return json.dumps({"refused": str(error)})
    except Exception:
        return json.dumps({"failed": traceback.format_exc()})


def death() -> str:
    cause = f"{ATTEMPTS} workers in turn died on one point, perhaps for lack of memory."
    return json.dumps({"refused": f"{cause} Try fewer --jobs, or a shorter workload."})


def result(reply: str) -> Any:
    """Raises here what the task raised there."""
    outcome = json.loads(reply)
    if "refused" in outcome:
        raise InputError(outcome["refused"])
    if "failed" in outcome:
        raise RuntimeError(f"A task failed in a worker.\n{outcome['failed']}")
    return outcome["result"]


def _serve() -> None:
    lines: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)  # even in the middle of a task: the search has gone, however it ended

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a task prints is no reply
    threading.Thread(target=listen, daemon=True).start()
    while True:
        print(answer(lines.get()), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
