"""OpenTelemetry GenAI spans, flattened or as OTLP JSON. The calls of one trace id are a program."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from zlib import adler32, crc32

import msgspec
from msgspec import Struct

from dryserve.workload import cells, prompts
from dryserve.workload.files import Page, plain
from dryserve.workload.scripts import Call, Script, grouped, link_by_time
from dryserve.workload.sessions.records import Records, Tokens
from dryserve.workload.survey import Kept

_GENERATES = ("chat", "text_completion", "generate_content")
_Object = dict[str, Any]
_plain = lru_cache(256)(plain)  # every span has the same few keys


class _Pair(Struct):
    key: str
    value: _Object = {}


class _Usage(Struct):
    input_tokens: Tokens | None = None
    prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    max_tokens: Tokens | None = None


class _Span(Struct):
    trace: str
    name: str
    parent: str
    messages: list[bytes]
    answer: bytes
    input_tokens: int
    output_tokens: int
    max_tokens: int
    start: int = 0
    end: int = 0

    def cells(self) -> int:
        return 12 + len(self.messages) + (sum(map(len, self.messages)) + len(self.answer)) // 40

    def call(self) -> Call:
        call = Call(self.input_tokens, self.output_tokens, self.start, self.end)
        call.cap = max(self.max_tokens, self.output_tokens)
        return call


class Spans:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.spans = Kept(self._spans, _Span.cells)
        self.sizes = Counter(span.trace for span in self.spans)

    def scripts(self) -> Iterator[Script]:
        for name, spans in grouped(((span.trace, span) for span in self.spans), self.sizes):
            spans.sort(key=lambda span: span.start)
            calls = [span.call() for span in spans]
            _link_by_text(spans, calls)
            _share(spans, calls)
            link_by_time(calls)
            yield Script(name, calls, prompts.TEXT_BLOCK)

    def _spans(self) -> Iterator[_Span]:
        empty = 0
        for page, at in self.records:
            for trace, fields in self._within(page, at, page.records[at], ("resourcespans", "scopespans", "spans"), ""):
                try:
                    attributes = self._attributes(page, at, fields.get("attributes") or {})
                    operation = attributes.get("gen_ai.operation.name")
                    # An agent's or a tool's span may repeat the usage of the calls within it.
                    if operation is not None and str(operation).strip().lower() not in _GENERATES:
                        continue
                    span = self._span(page, at, trace, fields, attributes)
                except RecursionError:
                    raise page.error(at, "a span's attributes are nested too deeply. Correct or remove it.") from None
                if span.input_tokens:
                    yield span
                elif operation is not None:
                    empty += 1
                    self.records.notes["empty"] = f"{empty:,} spans with no prompt or token count were left out."

    def _within(
        self, page: Page, at: int, record: _Object, levels: tuple[str, ...], trace: str
    ) -> Iterator[tuple[str, _Object]]:
        fields = {_plain(key): value for key, value in record.items()}
        trace = cells.label(fields.get("traceid")) or trace
        for depth, level in enumerate(levels):
            if level in fields:
                for inner in self.records.typed(page, at, list[_Object], fields[level] or []):
                    yield from self._within(page, at, inner, levels[depth + 1 :], trace)
                return
        yield trace, fields

    def _attributes(self, page: Page, at: int, written: object) -> _Object:
        if isinstance(written, dict):
            return written
        return {pair.key: _unwrapped(pair.value) for pair in self.records.typed(page, at, list[_Pair], written)}

    def _span(self, page: Page, at: int, trace: str, fields: _Object, attributes: _Object) -> _Span:
        counts = {key: attributes.get(f"gen_ai.usage.{key}") for key in _Usage.__struct_fields__}
        usage = self.records.typed(
            page, at, _Usage, counts | {"max_tokens": attributes.get("gen_ai.request.max_tokens")}
        )
        keys = ("gen_ai.system_instructions", "gen_ai.input.messages")
        messages = [text for key in keys for text in _messages(attributes.get(key))]
        answer = b"".join(_messages(attributes.get("gen_ai.output.messages"))[:1])
        answer = answer or _text(attributes.get("gen_ai.output.text"))
        prompt, output = usage.input_tokens or usage.prompt_tokens, usage.output_tokens or usage.completion_tokens
        if (messages and not prompt) or (answer and not output):
            self.records.notes["estimated"] = prompts.ESTIMATED
        prompt, output = prompt or sum(map(prompts.count_tokens, messages)), output or prompts.count_tokens(answer)
        name, parent = cells.label(fields.get("spanid")), cells.label(fields.get("parentspanid"))
        span = _Span(trace, name, parent, messages, answer, prompt, output, usage.max_tokens or 0)
        if prompt:
            span.start, span.end = _time(page, at, fields, "start"), _time(page, at, fields, "end")
            if span.end < span.start:
                raise page.error(at, "a span ends before it starts. Correct or remove it.")
        return span


def _time(page: Page, at: int, fields: _Object, edge: str) -> int:
    row = Page(page.path, page.noun, [page.numbers[at]], [fields])
    if (nanoseconds := fields.get(f"{edge}timeunixnano")) is not None:
        return cells.numbers_ns(row, f"{edge}TimeUnixNano", [nanoseconds], 1)[0]
    return cells.dates_ns(row, f"{edge}_time", [fields.get(f"{edge}time")])[0]


def _unwrapped(value: Any) -> Any:
    """OTLP's {"stringValue": ...} and the like, as plain values."""
    kind, inner = next(iter(value.items()), ("", None)) if isinstance(value, dict) else ("", value)
    items = inner.get("values") if isinstance(inner, dict) else None
    if not isinstance(items, list):
        return inner
    if _plain(kind) == "arrayvalue":
        return [_unwrapped(item) for item in items]
    return {str(item.get("key")): _unwrapped(item.get("value")) for item in items if isinstance(item, dict)}


def _messages(value: Any) -> list[bytes]:
    if value is None:
        return []
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return [value.encode()]  # plain text, or JSON that the exporter cut short
    return [text for text in map(_text, value if isinstance(value, list) else [value]) if text]


def _text(value: Any) -> bytes:
    """What a message says, without the labels that differ between an answer and its copy in a later prompt."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "type", "finish_reason", "index")]
    if isinstance(value, list):
        return b"".join(map(_text, value))
    return b"" if value is None else str(value).encode()


def _link_by_text(spans: list[_Span], calls: list[Call]) -> None:
    """A call waits for its parent, and for the calls whose answers are among its messages, if they had ended."""
    named: dict[str, Call] = {}
    answers: dict[bytes, Call] = {}
    for span, call in zip(spans, calls, strict=True):
        found = [named.get(span.parent), *map(answers.get, span.messages)]
        call.after = [earlier for earlier in dict.fromkeys(found) if earlier and earlier.end <= call.start]
        if span.name:
            named[span.name] = call
        answers[span.answer] = call


def _share(spans: list[_Span], calls: list[Call]) -> None:
    """A prompt shares its leading messages with the call that first had them, as prompt or as answer."""
    known: dict[tuple[int, int], tuple[Call, int]] = {}
    for span, call in zip(spans, calls, strict=True):
        keys = [(0, 1)]
        for text in [*span.messages, span.answer]:
            keys.append((crc32(text + b"\0", keys[-1][0]), adler32(text, keys[-1][1])))
        matched = next((count for count in range(len(span.messages), 0, -1) if keys[count] in known), 0)
        if matched:
            call.base, shared = known[keys[matched]]
            # Only a call that waits for an answer can go on from it.
            call.shared = min(shared, call.prompt, shared if call.base in call.after else call.base.prompt)
        elif span.messages:
            call.ids = prompts.block_ids(b"".join(span.messages), call.prompt)
        # The rest of the prompt's tokens are spread over the other messages by their length.
        sizes = [prompts.count_tokens(text) for text in span.messages[matched:]]
        total, reached = sum(sizes), 0
        for count, size in enumerate(sizes, matched + 1):
            reached += size
            known[keys[count]] = (call, call.shared + (call.prompt - call.shared) * reached // total)
        if span.messages and span.answer:
            known[keys[-1]] = (call, call.prompt + call.answer)
