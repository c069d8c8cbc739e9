"""Tables with a row for each call: Bailian's chains, and a log with sessions and durations."""

from collections import Counter
from collections.abc import Iterator

from dryserve.errors import InputError
from dryserve.workload.reader import Batch, Reader
from dryserve.workload.scripts import Call, Script, grouped, link_by_time
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import Kept


class Rows:
    def __init__(self, spec: WorkloadSpec, has_parents: bool, support: Support) -> None:
        self.reader = Reader(spec, support, chained=True)
        self.batches = Kept(self.reader.batches, Batch.cells)
        self.has_parents = has_parents
        self.parents: dict[str, str] = {}
        self.roots: dict[str, str] = {}
        count, names = 0, Counter[str]()
        for batch in self.batches:
            count += len(batch.inputs)
            names.update(batch.chats if has_parents else batch.sessions)
            if has_parents:
                self.parents.update(zip(batch.chats, batch.parents, strict=True))
        self.reader.check_complete(count)
        self.parents.pop("", None)
        self.sizes = Counter[str]()
        for name, rows in names.items():
            self.sizes[self._root(name)] += rows

    def scripts(self) -> Iterator[Script]:
        for name, rows in grouped(self._rows(), self.sizes):
            rows.sort(key=lambda row: row[1].start)
            script = Script(name, [call for _, call in rows], self.reader.block_size)
            script.ids_cover_answers = True
            if self.has_parents:
                self._link(rows)
            else:
                link_by_time(script.calls)
                for call in script.calls:
                    call.base = call.after[-1] if call.after else None
            yield script

    def _link(self, rows: list[tuple[str, Call]]) -> None:
        earlier: dict[str, Call] = {}
        for chat, call in rows:
            call.base = earlier.get(self.parents.get(chat, ""))
            call.after = [] if call.base is None else [call.base]
            earlier[chat] = call

    def _root(self, chat: str) -> str:
        """A chain begins where a parent is not in the trace."""
        path: list[str] = []
        while chat not in self.roots and self.parents.get(chat) in self.parents:
            path.append(chat)
            chat = self.parents[chat]
            if len(path) > len(self.parents):
                raise InputError(f"{self.reader.path}: chat {chat[:40]} is its own ancestor. Correct parent_chat_id.")
        root = self.roots.get(chat, chat)
        self.roots.update(dict.fromkeys(path, root))
        return root

    def _rows(self) -> Iterator[tuple[str, tuple[str, Call]]]:
        for batch in self.batches:
            for at in range(len(batch.inputs)):
                if self.has_parents:
                    yield self._root(batch.chats[at]), (batch.chats[at], _call(batch, at))
                else:
                    yield batch.sessions[at], ("", _call(batch, at))


def _call(batch: Batch, at: int) -> Call:
    start = batch.times[at] if batch.times else 0
    call = Call(batch.inputs[at], batch.outputs[at], start, start + (batch.durations[at] if batch.durations else 0))
    call.ids = batch.ids[at] if batch.ids else []
    call.cached = batch.cached[at] if batch.cached else 0
    call.cap = batch.caps[at] if batch.caps else 0
    call.priority = batch.priorities[at] if batch.priorities else 0
    call.timeout = batch.timeouts[at] if batch.timeouts else 0
    call.key = batch.keys[at] if batch.keys else ""
    call.label = batch.classes[at] if batch.classes else ""
    call.asked = batch.asked[at] if batch.asked else None
    return call
