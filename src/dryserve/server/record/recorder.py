"""Turns exchanges that have ended into lines, behind the traffic."""

import asyncio
import re
import secrets
import time
from itertools import accumulate, count

from msgspec import Struct

from dryserve.server.record.file import RecordingFile
from dryserve.server.record.hashing import Chain, Hasher
from dryserve.server.record.prompts import CHAT, Fields, Prompt, field, pack, read_prompts, said
from dryserve.server.record.replies import Answer, Reply, Usage
from dryserve.workload.limits import MAX_SIDE, MAX_TOKENS
from dryserve.workload.recorded import BROKEN, CLIENT_LEFT, ID_BYTES, VERSION, Line, Seen

_MODEL = re.compile(r"[\w./:@+-]{1,200}")
_ADAPTER = re.compile(r"[\w.+-]{1,200}")  # a name; a path is hashed
_BACKLOG_BYTES = 256 << 20
_EXCHANGE_BYTES = 4096
_HEAD_START_S = 0.003  # for a client that was woken on this core to read its reply, before hashing takes the core


class Exchange(Struct):
    """Times are `time.perf_counter`'s."""

    api: str
    fields: Fields | None
    size: int
    start: float
    end: float = 0.0
    status: int = CLIENT_LEFT
    reply: Reply | None = None


class Recorder:
    def __init__(self, file: RecordingFile) -> None:
        self.file = file
        self._name = secrets.token_hex(6)
        self._ids = count()
        self._hasher = Hasher()
        self._epoch = time.time() - time.perf_counter()  # so that setting the clock moves no request
        self._queue: asyncio.Queue[Exchange | None] = asyncio.Queue()
        self._backlog = 0
        self._counted = (400, 100)  # the bytes and tokens of text prompts so far

    def add(self, exchange: Exchange) -> None:
        exchange.size += _EXCHANGE_BYTES + (exchange.reply.size if exchange.reply else 0)
        if self._backlog + exchange.size > _BACKLOG_BYTES:
            self.file.skip("requests come faster than they can be hashed")
            return
        self._backlog += exchange.size
        self._queue.put_nowait(exchange)

    def stop(self) -> None:
        self._queue.put_nowait(None)

    async def work(self) -> None:
        """One at a time, so that an answer is known before the turn that sends it back."""
        while exchange := await self._queue.get():
            if (early := exchange.end + _HEAD_START_S - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            try:
                await self._record(exchange)
            except Exception as error:  # Its message may quote the request.
                self.file.skip(f"a request or its reply was not understood ({type(error).__name__})")
            self._backlog -= exchange.size

    async def _record(self, exchange: Exchange) -> None:
        reply, fields = exchange.reply, exchange.fields
        if reply:
            reply.read_whole(exchange.end)
            if not reply.readable:
                self.file.skip("a reply was too large, or in an unknown encoding")
                return
            if reply.failed or (exchange.status == 200 and not reply.answers):
                exchange.status = BROKEN
        if reply is None or fields is None or exchange.status not in (200, CLIENT_LEFT):
            self.file.add(self._line(exchange))
            return
        prompts, model = read_prompts(exchange.api, fields), field(fields, "model")
        choices = count()
        answers = [[reply.answers.get(next(choices)) or Answer() for _ in range(prompt.n)] for prompt in prompts]
        lines = [self._line(exchange) for _ in prompts]
        for line, prompt, own in zip(lines, prompts, answers, strict=True):
            line.model = model if isinstance(model, str) and _MODEL.fullmatch(model) else ""
            self._describe(line, prompt, own)
            self._name_extras(line, prompt)
        self._count(lines, answers, reply.usage)
        for line, prompt, own in zip(lines, prompts, answers, strict=True):
            _time(line, own, exchange.start, reply.streamed)
            await self._hash(line, prompt, own)
            self.file.add(line)

    def _line(self, exchange: Exchange) -> Line:
        return Line(
            dryserve_record=VERSION,
            recorder=self._name,
            id=next(self._ids),
            time=round(self._epoch + exchange.start, 6),
            api=exchange.api,
            status=exchange.status,
            e2e_ms=_ms(exchange.end - exchange.start),
            input_tokens=0,
            output_tokens=0,
        )

    def _describe(self, line: Line, prompt: Prompt, answers: list[Answer]) -> None:
        """With estimates, for the server's counts to replace."""
        line.max_tokens, line.priority, line.n = prompt.max_tokens, prompt.priority, prompt.n
        line.images, line.token_ids = prompt.images, prompt.token_ids
        line.parts = [len(part) for part in prompt.parts if part]
        per_byte = self._counted[1] / self._counted[0]
        line.input_tokens = max(1, round(sum(line.parts) * (1 / ID_BYTES if prompt.token_ids else per_byte)))
        for one in answers:
            by_size = round((len(one.text) + len(one.calls)) * per_byte)
            line.output_tokens += len(one.token_ids) or (one.chunks if one.chunks > 1 else max(by_size, one.chunks))
        line.estimated = True

    def _name_extras(self, line: Line, prompt: Prompt) -> None:
        if isinstance(adapter := prompt.adapter, str) and adapter:
            line.adapter = adapter if _ADAPTER.fullmatch(adapter) else self._hasher.name(adapter.encode())
        line.schema = self._hasher.name(prompt.grammar) if prompt.grammar else ""
        kept = list(accumulate(map(bool, prompt.parts), initial=0))  # a line has no empty parts
        for place, (digest, size) in prompt.pictures:
            width, height = size if size and max(size) <= MAX_SIDE else (0, 0)
            line.pictures.append(Seen(hash=self._hasher.name(digest), part=kept[place], width=width, height=height))

    def _count(self, lines: list[Line], answers: list[list[Answer]], usage: Usage | None) -> None:
        """OpenAI's usage is a batch's sum, which is shared out as the estimates are. SGLang counts each answer."""
        inputs, outputs = sum(line.input_tokens for line in lines), sum(line.output_tokens for line in lines)
        for line, own in zip(lines, answers, strict=True):
            if usages := [one.usage for one in own if one.usage]:
                line.input_tokens, line.cached_tokens = usages[0].prompt_tokens, usages[0].cached
                line.output_tokens, line.estimated = sum(one.completion_tokens or 0 for one in usages), False
            elif usage and usage.prompt_tokens:
                share = line.output_tokens / outputs if outputs else 1 / len(lines)
                line.input_tokens = round(usage.prompt_tokens * line.input_tokens / inputs)
                line.output_tokens = round((usage.completion_tokens or 0) * share)
                line.estimated = len(lines) > 1
                line.cached_tokens = None if line.estimated else usage.cached
            if not all(0 <= n <= MAX_TOKENS for n in (line.input_tokens, line.output_tokens, line.cached_tokens or 0)):
                raise ValueError
            if not (line.estimated or line.token_ids or line.images):
                self._counted = (self._counted[0] + sum(line.parts), self._counted[1] + line.input_tokens)

    async def _hash(self, line: Line, prompt: Prompt, answers: list[Answer]) -> None:
        chain, is_chat = self._hasher.begin(prompt.scope), line.api == CHAT
        for part in prompt.parts:
            await self._hasher.add(chain, part, True)
        line.hashes = chain.hashes()
        _link(line, chain)
        answer = answers[0]
        if prompt.token_ids and not answer.token_ids:
            # The answer's ids are unknown, so a prompt that goes on from this one is taken to hold them.
            self._hasher.remember(chain, line.id, True)
            return
        if is_chat:
            self._hasher.remember(chain, line.id, False)
            text = said(answer.text.decode(), answer.calls.decode())
        else:
            text = pack(answer.token_ids) if prompt.token_ids else bytes(answer.text)
        if text:
            await self._hasher.add(chain, text, is_chat)
            # Reasoning stands between the prompt and the answer, and is not sent back.
            self._hasher.remember(chain, line.id, not answer.reasoned)


def _link(line: Line, chain: Chain) -> None:
    """The same prompt sent again is no later turn."""
    ends = [end for end in chain.ends if end[0] < chain.size]
    if ends:
        line.parent_bytes, line.parent, line.holds_answer = ends[-1]


def _time(line: Line, answers: list[Answer], start: float, streamed: bool) -> None:
    begun = [answer for answer in answers if answer.chunks]
    if not streamed or not begun:
        return
    first, last = min(answer.first_at for answer in begun), max(answer.last_at for answer in begun)
    line.ttft_ms, line.e2e_ms = _ms(first - start), _ms(last - start)
    if (later := line.output_tokens / line.n - 1) > 0:
        line.tpot_ms = _ms((last - first) / later)


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 3)
