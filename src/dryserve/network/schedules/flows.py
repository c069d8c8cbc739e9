"""Telling the two kinds of flow file apart."""

from itertools import chain

from dryserve.errors import InputError
from dryserve.network.schedules.goal import read_goal
from dryserve.network.schedules.matrix import read_matrix
from dryserve.network.schedules.schedule import Schedule
from dryserve.network.schedules.text import read_lines


def read_flows(path: str) -> Schedule:
    lines = read_lines(path)
    first = next(lines, None)
    word = first.text.split()[0].lower() if first else ""
    if first is None or word not in ("num_ranks", "nodes", "connections"):
        raise InputError(f"{path}: must start with `num_ranks N` (a GOAL file) or `Nodes N` (a connection matrix).")
    return read_goal(first, lines) if word == "num_ranks" else read_matrix(path, chain([first], lines))
