"""LLMServingSim's sessions, with or without single requests among them."""

from collections.abc import Iterator

from msgspec import Struct

from dryserve.workload.blocks import check_blocks
from dryserve.workload.scripts import Call, Script
from dryserve.workload.sessions.records import Records, Time, Tokens


class _Request(Struct):
    input_toks: Tokens
    output_toks: Tokens
    input_tok_ids: list[int] | None = None
    output_tok_ids: list[int] | None = None
    tool_duration_ns: Time | None = None  # the wait after it


class _Session(Struct):
    arrival_time_ns: int = 0
    session_id: str | int = ""
    sub_requests: list[_Request] | None = None


def scripts(records: Records) -> Iterator[Script]:
    for page, at in records:
        session = records.typed(page, at, _Session)
        rows = [records.typed(page, at, _Request)] if session.sub_requests is None else session.sub_requests
        calls: list[Call] = []
        for number, row in enumerate(rows):
            call = Call(row.input_toks, row.output_toks, session.arrival_time_ns)
            call.ids = row.input_tok_ids or []
            check_blocks(page, at, call.ids, call.prompt, 1)
            if calls:
                last, answer = calls[-1], rows[number - 1].output_tok_ids or []
                call.after, call.delay = [last], max(0, round(rows[number - 1].tool_duration_ns or 0))
                call.base = last if call.ids[last.prompt : last.prompt + len(answer)] == answer else None
            calls.append(call)
        if calls:
            script = Script(str(session.session_id), calls, 1)
            script.ids_cover_answers = True
            yield script
