"""ShareGPT's conversations: a call for each answer."""

from collections.abc import Iterator

from dryserve.workload import prompts
from dryserve.workload.files import Page, plain
from dryserve.workload.formats import HasNoTimes
from dryserve.workload.scripts import Call, Script
from dryserve.workload.sessions.records import Records

_ANSWERERS = ("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call")


def scripts(records: Records) -> Iterator[Script]:
    if not records.spec.replaces_times:
        raise HasNoTimes(records.spec.trace)
    records.notes["estimated"] = prompts.ESTIMATED
    dropped = 0
    for number, (page, at) in enumerate(records):
        if calls := _calls(page, at):
            for call in calls:
                call.asked = records.asked(page, at)
            yield Script(f"conversation-{number}", calls, prompts.TEXT_BLOCK)
        else:
            dropped += 1
            records.notes["dropped"] = f"{dropped:,} conversations with no question and answer were left out."


def _calls(page: Page, at: int) -> list[Call]:
    fields = {plain(key): value for key, value in page.records[at].items()}
    turns = fields.get("conversations", fields.get("conversation"))
    if not isinstance(turns, list):
        raise page.error(at, "conversations is not a list of turns. Correct or remove it.")
    roles = [str(turn.get("from", turn.get("role"))).lower() if isinstance(turn, dict) else "" for turn in turns]
    answers = [role in _ANSWERERS for role in roles]
    if not any(answers) and "system" not in roles:
        answers = [place % 2 == 1 for place in range(len(turns))]
    calls: list[Call] = []
    unanswered: list[bytes] = []
    for turn, answer in zip(turns, answers, strict=True):
        text = prompts.turn_text(page, at, turn)
        if not (answer and text and unanswered):
            unanswered += [text] if text else []
            continue
        new = b"".join(unanswered)
        call = Call(prompts.count_tokens(new), prompts.count_tokens(text))
        if calls:
            call.continues(calls[-1], 0)
        else:
            call.ids = prompts.block_ids(new, call.prompt)
        calls.append(call)
        unanswered = []
    return calls
