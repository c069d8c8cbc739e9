"""htsim's connection matrices."""

from collections.abc import Iterable

from dryserve.errors import InputError
from dryserve.network.keys.fabric import MAX_HOSTS
from dryserve.network.schedules.schedule import Operation, Schedule
from dryserve.network.schedules.text import MAX_MESSAGE_BYTES, MAX_PICOSECONDS, Line

_FIRED = ("send_done_trigger", "recv_done_trigger")
_NOT_BUILT = ("prio", "msg")
_KEYWORDS = ("size", "id", "start", "trigger", *_FIRED, *_NOT_BUILT)


def read_matrix(path: str, lines: Iterable[Line]) -> Schedule:
    header: dict[str, int] = {}
    flows: list[tuple[Line, list[str]]] = []
    operations: list[Operation] = []
    triggers: dict[int, int] = {}
    for line in lines:
        words = line.text.lower().replace("->", " -> ").split()
        if words[1:2] == ["->"] and len(words) > 2:
            flows.append((line, words))
        elif words[0] in ("nodes", "connections", "triggers", "failures") and len(words) == 2:
            limits = (1, MAX_HOSTS) if words[0] == "nodes" else ()
            header[words[0]] = line.whole(words[0], words[1], *limits)
        elif words[0] == "trigger":
            number, trigger = _trigger(line, words[1:])
            if triggers.setdefault(number, len(operations)) != len(operations):
                raise line.error(f"trigger {number} is declared twice. Keep one.")
            operations.append(trigger)
        elif words[0] == "failure":
            raise line.unsupported("a failure line (use failed_links in the fabric)")
        else:
            raise line.error("expected a flow, such as `0->1 start 0 size 4096`.")
    if "nodes" not in header:
        raise InputError(f"{path}: has no line `Nodes N`. Add it.")
    if header.get("connections", len(flows)) != len(flows):
        raise InputError(f"{path}: says Connections {header['connections']}, but has {len(flows)}. Is it cut short?")
    for line, words in flows:
        _add_flow(line, words, header["nodes"], triggers, operations)
    return Schedule(path, header["nodes"], operations)


def _trigger(line: Line, words: list[str]) -> tuple[int, Operation]:
    kinds = [word for word in words if word in ("oneshot", "multishot", "barrier")]
    keys = line.pairs([word for word in words if word not in kinds], ("id", "count"))
    if len(kinds) != 1 or "id" not in keys or ("count" in keys) != (kinds == ["barrier"]):
        raise line.error("a trigger is `trigger id N`, then oneshot, multishot or `barrier count N`.")
    waits = line.whole("count", keys.get("count", "1"), 1)
    operation = Operation("multishot" if kinds == ["multishot"] else "gate", line.number, waits=waits)
    return line.whole("id", keys["id"]), operation


def _add_flow(line: Line, words: list[str], hosts: int, triggers: dict[int, int], operations: list[Operation]) -> None:
    keys = line.pairs(words[3:], _KEYWORDS)
    for key in _NOT_BUILT:
        if key in keys:
            raise line.unsupported(key)
    if "size" not in keys or ("start" in keys) == ("trigger" in keys):
        raise line.error("a flow needs a size, and either a start or a trigger.")
    source, target = line.whole("a host", words[0], 0, hosts - 1), line.whole("a host", words[2], 0, hosts - 1)
    send = Operation("send", line.number, source, target, line.whole("size", keys["size"], 1, MAX_MESSAGE_BYTES))
    send.earliest = round(line.real("start", keys.get("start", "0"), 0, MAX_PICOSECONDS))
    for key in ("trigger", *_FIRED):
        if key not in keys:
            continue
        if (trigger := triggers.get(line.whole(key, keys[key]))) is None:
            raise line.error(f"trigger {keys[key][:30]} is not declared. Add a line `trigger id N oneshot`.")
        if key == "trigger":
            send.waits = 1
            operations[trigger].after_end.append(len(operations))
        else:
            send.after_end.append(trigger)
    operations.append(send)
