"""What `dryserve record` wrote: a line for each request, in the order in which they ended."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from sys import intern

from dryserve.errors import InputError
from dryserve.workload.asked import Asked, Picture
from dryserve.workload.files import Page
from dryserve.workload.recorded import CLIENT_LEFT, HASH_CHARS, UNSEEN_IMAGE, VERSION, Line, blocks
from dryserve.workload.request import Run
from dryserve.workload.scripts import Call, Script
from dryserve.workload.sessions.records import Records
from dryserve.workload.sessions.sharing import Prompt, Sharing
from dryserve.workload.support import Support
from dryserve.workload.texts import branch

_NOTES = {
    "failed": "Recorded requests that failed or got no answer, and are left out: {:,}.",
    "left": "Recorded requests whose client left, and that end at the token which it had reached: {:,}.",
    "estimated": "Recorded requests with estimated token counts, since the server gave none: {:,}.",
    "images": "Recorded requests with audio, video or other parts whose tokens are simulated as text: {:,}.",
    "unseen": f"Recorded requests with an image of unknown size, taken as {UNSEEN_IMAGE[0]}x{UNSEEN_IMAGE[1]}: {{:,}}.",
    "n": "Recorded requests with several answers, which are all simulated at their mean length: {:,}.",
    "restarts": "Restarts of the recorder, across which no prompts are shared: {:,}.",
}


def read_lines(records: Records) -> list[Line]:
    """Those that are replayed, in order of time, without their hashes and parts."""
    lines = []
    for line in _in_order(records):
        line.hashes, line.parts = "", []
        lines.append(line)
    return lines


def _in_order(records: Records) -> Iterator[Line]:
    """Each turn repeats the hashes of the last, so a line is held only until all that began earlier have been read."""
    counts: Counter[str] = Counter()
    due = _order(records, counts)
    wanted, waiting, recorders = set(due), {}, set()
    for number, (page, at) in enumerate(records):
        if number in wanted:
            wanted.remove(number)
            waiting[number] = records.typed(page, at, Line)
        while due and due[-1] in waiting:
            line = waiting.pop(due.pop())
            recorders.add(line.recorder)
            counts["left"] += line.status == CLIENT_LEFT
            counts["estimated"] += line.estimated and line.status != CLIENT_LEFT
            counts["images"] += line.images > len(line.pictures)
            counts["unseen"] += any(not seen.width for seen in line.pictures)
            counts["n"] += line.n > 1
            yield line
        if not due:
            break
    counts["restarts"] = len(recorders) - 1
    records.notes.update({key: note.format(counts[key]) for key, note in _NOTES.items() if counts[key] > 0})


def _order(records: Records, counts: Counter[str]) -> list[int]:
    """Checks every line, and gives the numbers of those to replay, the latest first."""
    answered = []
    for number, (page, at) in enumerate(records):
        line = _checked(records, page, at)
        if line.status in (200, CLIENT_LEFT) and line.input_tokens and line.output_tokens:
            answered.append((line.time, line.id, number))
        else:
            counts["failed"] += 1
    return [number for _, _, number in reversed(sorted(answered)[: records.spec.limit])]


def _checked(records: Records, page: Page, at: int) -> Line:
    version = page.records[at].get("dryserve_record")
    if isinstance(version, int) and version > VERSION:
        raise page.error(at, f"recorded in format {version}, and this release reads {VERSION}. Upgrade dryserve.")
    line = records.typed(page, at, Line)
    if len(line.hashes) != HASH_CHARS * sum(map(blocks, line.parts)):
        raise page.error(at, "its hashes do not fit its parts. Remove the line.")
    return line


class Recording:
    """A prompt's text may depend on any other line, so a few numbers are kept of each. Calls are made when needed."""

    def __init__(self, records: Records, support: Support) -> None:
        self._prompts = _prompts(records, support)
        self._programs: list[tuple[str, list[Prompt]]] = []
        chained = records.spec.chain_turns is not False
        program_of: list[tuple[str, list[Prompt]]] = []
        for prompt in self._prompts:
            parent = prompt.parent
            program = program_of[parent.number] if parent else (f"{prompt.recorder}-{prompt.id}", [])
            if not (parent and chained and parent.end_ns <= prompt.start_ns):
                program = program[0], []
                self._programs.append(program)
            program[1].append(prompt)
            program_of.append(program)

    def scripts(self) -> Iterator[Script]:
        texts: list[Run] = []
        for name, prompts in self._programs:
            for prompt in self._prompts[len(texts) : prompts[-1].number + 1]:
                text = texts[prompt.base.number] if prompt.base else Run()
                texts.append(text if prompt.goes_on or not prompt.base else branch(text, prompt.shared))
            calls: dict[Prompt | None, Call] = {}
            for prompt in prompts:
                calls[prompt] = _call(prompt, texts[prompt.number], calls.get(prompt.parent))
            yield Script(name, list(calls.values()))


def _prompts(records: Records, support: Support) -> list[Prompt]:
    prompts: list[Prompt] = []
    by_id: defaultdict[str, dict[int | None, Prompt]] = defaultdict(dict)
    sharings: defaultdict[str, Sharing] = defaultdict(Sharing)
    for line in _in_order(records):
        asked = _asked(line, support)
        in_images = sum(picture.tokens for picture in asked.pictures) if asked and not line.estimated else 0
        start_ns = round(line.time * 1e6) * 1000
        prompt = by_id[line.recorder][line.id] = Prompt(
            number=len(prompts),
            recorder=intern(line.recorder),
            id=line.id,
            start_ns=start_ns,
            end_ns=start_ns + round(line.e2e_ms * 1e6),
            input_tokens=max(1, line.input_tokens - in_images),
            answer=max(1, line.output_tokens // line.n),
            max_tokens=line.max_tokens,
            priority=line.priority,
            parent=by_id[line.recorder].get(line.parent),
            asked=asked,
        )
        sharings[line.recorder].add(prompt, line)
        prompts.append(prompt)
    by_id.clear()
    for sharing in sharings.values():
        sharing.settle()
    return prompts


def _asked(line: Line, support: Support) -> Asked | None:
    """As the deployment that replays it takes them. The pictures get their offsets once the texts are known."""
    # Only the launch command can tell an adapter from another name for the model.
    named = (name for name in (line.model, line.model.rpartition(":")[2]) if name in support.adapters)
    asked = Asked(adapter=line.adapter or next(named, ""), counted=False, schema=line.schema, samples=line.n)
    try:
        if asked.adapter:
            support.check_adapters()
        support.check_images(len(line.pictures))
        for seen in line.pictures:
            width, height = (seen.width, seen.height) if seen.width and seen.height else UNSEEN_IMAGE
            asked.pictures.append(Picture(seen.hash, width, height, support.tokens(width, height), -1))
    except InputError as error:
        raise InputError(f"In the recording, {error}") from None
    return asked if asked.changes_text or asked.schema or asked.samples > 1 else None


def _call(prompt: Prompt, text: Run, last: Call | None) -> Call:
    call = Call(prompt.input_tokens, prompt.answer, prompt.start_ns, prompt.end_ns)
    call.text = text
    call.cap = max(prompt.max_tokens, prompt.answer)
    call.priority = prompt.priority
    call.asked = prompt.asked
    if last:
        call.after, call.delay = [last], call.start - last.end
    return call
