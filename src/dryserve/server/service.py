"""What every endpoint works with, and the one way from a request's body to what the simulation is asked."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from time import monotonic_ns
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from dryserve.errors import InputError
from dryserve.live import Ask, Live
from dryserve.scenario.schema import Scenario
from dryserve.server import bodies
from dryserve.server.features import Features
from dryserve.server.images import around_images, is_image
from dryserve.server.metrics import Metrics
from dryserve.server.pacer import Pacer
from dryserve.server.refusals import Malformed, Refusal, too_long
from dryserve.server.text import IMAGE, IMAGE_TOKEN, Text
from dryserve.workload.request import Extras, Image

MAX_ANSWERS = 4096  # in one request: its prompts times `n`
MAX_TOKENS = 1 << 24  # in one request, over all of those
_CHARACTERS_A_TOKEN = 64  # text that is longer than this allows is refused unread
_INLINE_BYTES = 1 << 15  # a larger body is tokenized in a thread, so that streams go on

Prepared = TypeVar("Prepared")


class Service:
    def __init__(self, scenario: Scenario, text: Text, time_scale: float = 1, keep_results: bool = False) -> None:
        self.scenario = scenario
        self.engine = scenario.serve.engine
        self.flags = scenario.serve.flags
        names = self.flags.get("served_model_name") or scenario.serve.model
        self.names: list[str] = [names] if isinstance(names, str) else names
        self.text = text
        self.escaped = {token: msgspec.json.encode(piece)[1:-1] for token, piece in text.piece.items()}
        self.live = Live(scenario, text.filler, keep_results)
        self.features = Features(self.live.deployment, self.live.context_length)
        self.metrics = Metrics(self.live, self.names[0])
        self.pacer = Pacer(self.live, self.metrics, time_scale)

    async def prepare(self, request: Request, work: Callable[[bytes], Prepared]) -> tuple[Prepared, int]:
        """Also gives the time of arrival, taken first because the simulated engine has its own time to tokenize."""
        raw = await bodies.read(request)
        arrived_ns = monotonic_ns()
        try:
            return work(raw) if len(raw) <= _INLINE_BYTES else await asyncio.to_thread(work, raw), arrived_ns
        except InputError as error:
            raise Refusal(str(error)) from None
        except RecursionError:
            raise Malformed("The JSON is nested too deeply.") from None

    def model(self, asked: str | None) -> str:
        """The name that the reply carries. SGLang takes any."""
        if self.engine == "sglang":
            return asked or self.names[0]
        if asked and asked in self.features.adapters:
            return asked
        # A folder is named by its absolute path here, and by vLLM as it was typed.
        if asked and asked not in self.names and os.path.abspath(asked) not in self.names:
            raise Refusal(f"The model `{asked}` does not exist. Valid aliases: {', '.join(self.names)}.", 404, "model")
        return self.names[0]

    def tokens(self, prompt: str | list[int], add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return self.text.encode(prompt, add_special_tokens)
        if prompt and not 0 <= min(prompt) <= max(prompt) < self.live.vocab:
            for token in prompt:
                if not 0 <= token < self.live.vocab and token not in self.text.ids:
                    raise Refusal(f"Token id {token} is out of vocabulary")
        return prompt

    def pictured_tokens(self, prompt: str | list[int], sources: list[Any]) -> tuple[list[int], list[Image]]:
        if isinstance(prompt, str):
            tokens = self.tokens(IMAGE.join(around_images(prompt, len(sources))))
        else:
            tokens = [IMAGE_TOKEN] * len(sources) + self.tokens(prompt)
        return self.features.with_images(tokens, sources)

    def chat_tokens(self, body: bodies.Chat | bodies.Tokenize) -> tuple[list[int], list[Image]]:
        if not body.messages:
            raise Refusal("Messages cannot be empty.", param="messages")
        messages, sources = _mark_images(body.messages)
        self._check_characters(len(msgspec.json.encode([messages, body.tools, body.chat_template_kwargs])))
        options: dict[str, Any] = {"tools": body.tools, "add_generation_prompt": body.add_generation_prompt}
        if body.continue_final_message:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        options |= body.chat_template_kwargs or {}
        return self.features.with_images(self.text.chat(messages, **options), sources)

    def extras(self, model: str | None, lora_path: str | None, images: list[Image], schema: str) -> Extras | None:
        adapter = self.features.adapter(model, lora_path, self.names)
        return Extras(adapter, images, schema) if adapter or images or schema else None

    def spell(self, answer: Sequence[int]) -> str:
        return "".join(map(self.text.piece.__getitem__, answer))

    def check(self, asks: Iterable[Ask]) -> list[Ask]:
        """Given them lazily, it refuses a batch that is too large before the rest is tokenized."""
        checked: list[Ask] = []
        answers = tokens = 0
        for ask in asks:
            answers += ask.samples
            tokens += ask.samples * (len(ask.prompt) + self.asked_tokens(ask))
            if answers > MAX_ANSWERS or tokens > MAX_TOKENS:
                limit = f"One request may hold {MAX_ANSWERS} answers and {MAX_TOKENS} tokens. Split it."
                raise Refusal(limit, param="n")
            if not ask.prompt:
                raise Refusal("The prompt cannot be empty.")
            if ask.max_tokens is not None and ask.max_tokens < 0:
                raise Refusal(f"The number of new tokens cannot be {ask.max_tokens}.", param="max_tokens")
            checked.append(ask)
        return checked

    def asked_tokens(self, ask: Ask) -> int:
        """Of each answer. One that ends by itself has the length that the scenario gives it, and counts for none."""
        room = max(self.live.context_length - len(ask.prompt), 0)
        return room * ask.ignore_eos if ask.max_tokens is None else min(ask.max_tokens, room)

    def _check_characters(self, count: int) -> None:
        if count > _CHARACTERS_A_TOKEN * self.live.context_length:
            raise too_long(self.engine, self.live.context_length, f"{count} characters", "input_text")


def _mark_images(messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages with IMAGE in place of each image, and the images."""
    marked, sources = [], []
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            sources += [part["image_url"] for part in parts if is_image(part)]
            marked.append(message | {"content": [IMAGE if is_image(part) else part for part in parts]})
        else:
            marked.append(message)
    return marked, sources


def runs_to_the_cap(sampling: bodies.Sampling, least: int | None, most: int | None) -> bool:
    return bool(sampling.ignore_eos or (least and most and least >= most))


def routing_key(request: Request) -> str:
    return request.headers.get("x-smg-routing-key", "")
