"""A graph and its GPU as a JSON file."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from dryserve.cost.graph.run import run_graph
from dryserve.cost.graph.tasks import Graph, Task, Timeline
from dryserve.errors import InputError
from dryserve.files import read_text
from dryserve.network.devices.gpu import GpuBox

VERSION = 1
MOST_MIB = 64
MOST_TASKS = 200_000
MOST_STREAMS = 16


class _Versioned(Struct):
    version: int


class _File(_Versioned, forbid_unknown_fields=True):
    gpu: GpuBox
    tasks: Annotated[list[Task], Meta(min_length=1, max_length=MOST_TASKS)]


def graph_text(graph: Graph, box: GpuBox) -> str:
    """With a task on each line."""
    encode = msgspec.json.encode
    tasks = b",\n".join(map(encode, graph.tasks))
    return (b'{"version":%d,\n"gpu":%s,\n"tasks":[\n%s\n]}\n' % (VERSION, encode(box), tasks)).decode()


def replay(path: str) -> tuple[Graph, Timeline]:
    text = read_text(path, MOST_MIB, "a graph")
    try:
        saved = _decode(text)
        graph = Graph(saved.tasks)
        return graph, run_graph(graph, saved.gpu)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _decode(text: str) -> _File:
    try:
        if (version := msgspec.json.decode(text, type=_Versioned, strict=False).version) != VERSION:
            raise InputError(f"has version {version}, and this dryserve reads version {VERSION}. Save it again.")
        saved = msgspec.json.decode(text, type=_File, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"is not a graph as `dryserve graph --out` writes it: {error}.") from None
    if len({task.stream for task in saved.tasks}) > MOST_STREAMS:
        raise InputError(f"has more than {MOST_STREAMS} streams, the limit. Put more of its tasks on the same stream.")
    if max(saved.gpu.usable_sms or 0, saved.gpu.communication_sms or 0) > saved.gpu.sms:
        raise InputError("gpu: usable_sms and communication_sms cannot be more than sms. Lower them.")
    return saved
