"""`/v1/completions` and `/v1/chat/completions`."""

import time
from collections.abc import Iterable
from typing import Any
from uuid import uuid4

import msgspec
from starlette.requests import Request

from dryserve.live import Ask
from dryserve.server import bodies
from dryserve.server.bodies import Chat, Completion, OpenAiBody, StreamOptions, event
from dryserve.server.choices import Choice
from dryserve.server.exchange import Exchange
from dryserve.server.refusals import Malformed, Refusal
from dryserve.server.service import Service, routing_key, runs_to_the_cap
from dryserve.server.speculation import spec_meta
from dryserve.workload.request import Image

_COMPLETION_TOKENS = 16  # both engines' default; a chat has none
_TEXT = "\0"  # marks the place of a token in a chunk


async def completions(service: Service, request: Request) -> Exchange:
    def prepare(raw: bytes) -> Reply:
        body = bodies.parse(raw, Completion)
        model = service.model(body.model)
        given, _ = bodies.separate(body.prompt, "prompt")
        prompts = (service.tokens(prompt, body.add_special_tokens) for prompt in given)
        cap = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        if cap == 0 and not body.echo:
            raise Refusal("max_tokens must be at least 1, got 0.", param="max_tokens")
        reply = Reply(service, body, model, _asks(service, request, body, prompts, len(given), [], cap))
        if body.echo:
            reply.echoes = [prompt if isinstance(prompt, str) else service.text.decode(prompt) for prompt in given]
        return reply

    return Exchange(service, *await service.prepare(request, prepare))


async def chat(service: Service, request: Request) -> Exchange:
    def prepare(raw: bytes) -> Reply:
        body = bodies.parse(raw, Chat)
        model = service.model(body.model)
        cap = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        if cap == 0 and service.engine == "vllm":
            raise Refusal("max_tokens must be at least 1, got 0.", param="max_tokens")
        prompt, images = service.chat_tokens(body)
        return Reply(service, body, model, _asks(service, request, body, [prompt], 1, images, cap))

    return Exchange(service, *await service.prepare(request, prepare))


def _asks(
    service: Service,
    request: Request,
    body: OpenAiBody,
    prompts: Iterable[list[int]],
    count: int,
    images: list[Image],
    cap: int | None,
) -> list[Ask]:
    if service.engine == "vllm":
        if body.stream_options and not body.stream:
            raise Malformed("Stream options can only be defined when `stream=True`.", param="stream_options")
        if kept := body.truncate_prompt_tokens:
            kept = kept if kept > 0 else max(1, service.live.context_length - (cap or 1))
            prompts = (_truncated(prompt, kept, images) for prompt in prompts)
    shared = Ask(
        prompt=[],
        max_tokens=cap,
        ignore_eos=runs_to_the_cap(body, body.min_tokens, cap),
        priority=body.priority or 0,
        routing_key=routing_key(request),
        salt=body.cache_salt or "",
        samples=body.n or 1,
    )
    paths = body.lora_path if isinstance(body.lora_path, list) else [body.lora_path] * count
    if len(paths) != count:
        raise Refusal(f"lora_path has {len(paths)} items, for {count} prompts.", param="lora_path")
    schema = service.features.schema(msgspec.structs.asdict(body))
    return service.check(
        msgspec.structs.replace(shared, prompt=prompt, extras=service.extras(body.model, path, images, schema))
        for prompt, path in zip(prompts, paths, strict=True)
    )


def _truncated(prompt: list[int], kept: int, images: list[Image]) -> list[int]:
    if images and len(prompt) > kept:
        raise Refusal("A prompt with images cannot be truncated.", param="truncate_prompt_tokens")
    return prompt[-kept:]


class Reply:
    def __init__(self, service: Service, body: OpenAiBody, model: str, asks: list[Ask]) -> None:
        self.asks = asks
        self.streams = bool(body.stream)
        self.echoes: list[str] = []  # by prompt
        self._service = service
        self._escaped = service.escaped
        self._chat = isinstance(body, Chat)
        self._n = body.n or 1
        self._vllm = service.engine == "vllm"
        self._gives_meta = isinstance(body, Chat) and bool(body.return_meta_info) and not self._vllm
        options, forced = body.stream_options or StreamOptions(), service.flags.get("enable_force_include_usage")
        self._ends_with_usage = bool(options.include_usage or forced)
        self._counts_always = bool(
            forced or (options.continuous_usage_stats and (options.include_usage or not self._vllm))
        )
        prefix = ("chatcmpl-" if self._chat else "cmpl-") if self._vllm else ""
        kind = "chat.completion" + ".chunk" * self.streams if self._chat else "text_completion"
        self._head = {"id": prefix + uuid4().hex, "object": kind, "created": int(time.time()), "model": model}
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # by choice: what comes before a token, and after it

    def chunk(self, choice: Choice, tokens: int) -> bytes:
        if not choice.written or choice.closed:
            return self._edge(choice, tokens)
        before, after = self._frames[choice.index]
        answer, escaped = choice.call.answer, self._escaped
        if self._counts_always:
            after %= (tokens, tokens + len(choice.ask.prompt))
        if tokens == choice.written + 1:
            return before + escaped[answer[choice.written]] + after
        return before + b"".join([escaped[token] for token in answer[choice.written : tokens]]) + after

    def last_chunk(self, choices: list[Choice]) -> bytes:
        return event(self._head | {"choices": [], "usage": self._usage(choices)}) if self._ends_with_usage else b""

    def error_chunk(self, refusal: Refusal) -> bytes:
        body = refusal.body(self._service.engine)
        return event(body if self._vllm else {"error": body})

    def whole(self, choices: list[Choice]) -> dict[str, Any]:
        entries = []
        for choice in choices:
            text = self._text(choice, choice.tokens())
            message = {"role": "assistant", "content": text}
            said: dict[str, Any] = {"message": message} if self._chat else {"text": text}
            if self._gives_meta:
                said["meta_info"] = self._meta(choice)
            entries.append(self._entry(choice, said, choice.finish_reason()))
        return self._head | {"choices": entries, "usage": self._usage(choices)}

    def _meta(self, choice: Choice) -> dict[str, Any]:
        speculation = self._service.live.deployment.settings.features.speculation
        counts = _counts(len(choice.ask.prompt), choice.tokens())
        return counts | {"cached_tokens": choice.call.outcome.cached_tokens} | spec_meta(speculation, choice.call)

    def _edge(self, choice: Choice, tokens: int) -> bytes:
        """A choice's first chunk or its last: the only ones that are encoded."""
        opening = b""
        if not choice.written:
            self._frames[choice.index] = self._frame(choice)
            if self._chat:
                opening = self._event(choice, {"delta": {"role": "assistant", "content": ""}}, None, 0)
        said = self._said(self._text(choice, tokens))
        reason = choice.finish_reason() if choice.closed else None
        if reason and self._chat and not self._vllm:  # SGLang ends a chat with a chunk of its own
            ending = self._event(choice, {"delta": {"content": None}}, reason, tokens)
            return opening + self._event(choice, said, None, tokens) + ending
        return opening + self._event(choice, said, reason, tokens)

    def _frame(self, choice: Choice) -> tuple[bytes, bytes]:
        plain = event(self._head | {"choices": [self._entry(choice, self._said(_TEXT), None)]})
        before, _, after = plain.rpartition(msgspec.json.encode(_TEXT)[1:-1])
        if self._counts_always:
            usage = b',"usage":{"prompt_tokens":%d,"completion_tokens":%%d,"total_tokens":%%d}}\n\n'
            after = after.removesuffix(b"}\n\n") + usage % len(choice.ask.prompt)
        return before, after

    def _event(self, choice: Choice, said: dict[str, Any], reason: str | None, tokens: int) -> bytes:
        usage = {"usage": _counts(len(choice.ask.prompt), tokens)} if self._counts_always else {}
        return event(self._head | {"choices": [self._entry(choice, said, reason)]} | usage)

    def _said(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}} if self._chat else {"text": text}

    def _entry(self, choice: Choice, said: dict[str, Any], reason: str | None) -> dict[str, Any]:
        stop_key = "stop_reason" if self._vllm else "matched_stop"
        return {"index": choice.index, **said, "logprobs": None, "finish_reason": reason, stop_key: None}

    def _text(self, choice: Choice, tokens: int) -> str:
        echo = self.echoes[choice.index // self._n] if self.echoes and not choice.written else ""
        return echo + self._service.spell(choice.call.answer[choice.written : tokens])

    def _usage(self, choices: list[Choice]) -> dict[str, Any]:
        firsts = choices[:: self._n]  # a prompt counts once, however many answers it has
        counts = _counts(sum(len(choice.ask.prompt) for choice in firsts), sum(choice.tokens() for choice in choices))
        cached = sum(choice.call.outcome.cached_tokens for choice in firsts)
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def _counts(prompt: int, answer: int) -> dict[str, Any]:
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
