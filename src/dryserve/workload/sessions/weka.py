"""WEKA's Claude Code sessions: one document each, with its own clock and block ids."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, field

from dryserve.workload.blocks import check_blocks
from dryserve.workload.files import Page
from dryserve.workload.scripts import Call, Script
from dryserve.workload.sessions.records import Records, Time, Tokens


class _Entry(Struct):
    """A call, or a sub-agent with its `requests`."""

    t: Time
    prompt: Tokens | None = field(name="in", default=None)
    out: Tokens | None = None
    hash_ids: list[int] | None = None
    api_time: Time | None = None
    think_time: Time | None = None
    requests: "list[_Entry] | None" = None
    duration_ms: Time | None = None
    tool_tokens: Tokens | None = None
    system_tokens: Tokens | None = None


class _Session(Struct):
    requests: list[_Entry]
    id: str | int = ""
    block_size: Annotated[int, Meta(ge=1, le=1 << 30)] = 64
    hash_id_scope: str = "local"
    tool_tokens: Tokens | None = None
    system_tokens: Tokens | None = None


def scripts(records: Records) -> Iterator[Script]:
    for number, (page, at) in enumerate(records):
        session = records.typed(page, at, _Session)
        script = Script(f"{session.id}#{number}", [], session.block_size)
        script.ids_cover_answers = True
        script.ids_are_local = session.hash_id_scope.lower() != "global"
        _Threads(script, page, at).add(session, 0.0, None)
        if script.calls:
            first = script.calls[0].start
            for call in script.calls:
                call.start = max(call.start, first)
            yield script


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)


class _Threads:
    def __init__(self, script: Script, page: Page, at: int) -> None:
        self.script = script
        self.page = page
        self.at = at

    def add(self, agent: _Session | _Entry, origin_s: float, parent: Call | None) -> Call | None:
        """Adds an agent's calls and its sub-agents', and gives its last."""
        own: list[Call] = []
        joined: list[Call] = []
        for entry in agent.requests or []:
            if entry.requests is not None:
                joined += self._subagent(entry, origin_s, own, parent)
                continue
            call = self._call(entry, origin_s)
            if self.script.ids_are_local:
                call.declared = (agent.tool_tokens or 0, agent.system_tokens or 0)
            last = own[-1] if own else parent
            call.after = ([last] if last else []) + joined
            call.base = own[-1] if own else None
            ended = last.end if last else call.start
            if own and entry.think_time is not None:
                # After a call with no api_time, think_time may reach back past that call's start.
                ended = max(call.start - _ns(entry.think_time), own[-1].start)
            # think_time covers the sub-agents too, whose time is simulated.
            call.delay = max(0, call.start - max([ended, *(end.end for end in joined)]))
            joined = []
            own.append(call)
            self.script.calls.append(call)
        return own[-1] if own else None

    def _subagent(self, entry: _Entry, origin_s: float, own: list[Call], parent: Call | None) -> list[Call]:
        """Its `t` is its end, and the times within it restart at 0."""
        inner = max((call.t + (call.api_time or 0) for call in entry.requests or []), default=0.0)
        start_s = origin_s + entry.t - (inner if entry.duration_ms is None else entry.duration_ms / 1000)
        if own:
            parent = own[max(0, bisect_right(own, _ns(start_s), key=lambda call: call.start) - 1)]
        last = self.add(entry, start_s, parent)
        return [last] if last else []

    def _call(self, entry: _Entry, origin_s: float) -> Call:
        if entry.prompt is None or entry.out is None:
            raise self.page.error(self.at, f"the request at t={entry.t:g} lacks in or out. Correct or remove it.")
        start = _ns(origin_s + entry.t)
        call = Call(entry.prompt, entry.out, start, start + _ns(entry.api_time or 0))
        call.ids = entry.hash_ids or []
        check_blocks(self.page, self.at, call.ids, call.prompt, self.script.block_size)
        return call
