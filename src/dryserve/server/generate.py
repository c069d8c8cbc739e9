"""SGLang's `/generate`."""

from typing import Any, TypeVar
from uuid import uuid4

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from dryserve.live import Ask
from dryserve.server import bodies
from dryserve.server.bodies import Generate, SamplingParams, event
from dryserve.server.choices import Choice
from dryserve.server.exchange import DONE, Exchange
from dryserve.server.images import images_of_prompt, read_image
from dryserve.server.refusals import Malformed, Refusal
from dryserve.server.service import Service, routing_key, runs_to_the_cap
from dryserve.server.speculation import spec_meta
from dryserve.units import SECOND

_MOST_RIVALS = 20  # of `top_logprobs_num`
MAX_LOGPROBS = 1 << 22  # in one reply

Value = TypeVar("Value")


async def generate(service: Service, request: Request) -> ASGIApp:
    streams = False

    def prepare(raw: bytes) -> Reply:
        nonlocal streams
        body = bodies.parse(raw, Generate)
        streams = bool(body.stream)
        return Reply(service, body, routing_key(request))

    try:
        return Exchange(service, *await service.prepare(request, prepare))
    except Refusal as refusal:
        if not streams or isinstance(refusal, Malformed):
            raise
        return Response(_error_chunk(refusal) + DONE, media_type="text/event-stream")  # SGLang has sent 200 by then


def _error_chunk(refusal: Refusal) -> bytes:
    error = {"message": refusal.message, "type": "invalid_request_error", "code": refusal.status, "retryable": False}
    return event({"error": error})


def _pick(value: Value | list[Value], place: int) -> Value:
    return value[place] if isinstance(value, list) else value


def _prompts(body: Generate) -> tuple[list[str | list[int]], bool]:
    given = body.text if body.input_ids is None else body.input_ids
    if given is None:
        raise Refusal("Either text or input_ids should be provided.")
    prompts, batched = bodies.separate(given, "input_ids")
    for key, value in msgspec.structs.asdict(body).items():
        of_one = key in ("text", "input_ids") or (key == "image_data" and not (batched and value))
        if isinstance(value, list) and not of_one and len(value) != len(prompts):
            raise Refusal(f"{key} has {len(value)} items, for {len(prompts)} prompts.")
    return prompts, batched


class Reply:
    def __init__(self, service: Service, body: Generate, key: str) -> None:
        self.streams = bool(body.stream)
        self._service = service
        self._body = body
        prompts, batched = _prompts(body)
        # What all the prompts of a batch share is read once.
        if batched and isinstance(body.image_data, str | dict):
            body.image_data = read_image(body.image_data)
        self._schema: str | None = None
        self.asks = service.check(self._ask(place, prompt, key, batched) for place, prompt in enumerate(prompts))
        self._places = [place for place, ask in enumerate(self.asks) for _ in range(ask.samples)]
        if body.return_logprob and sum(map(self._most_logprobs, self._places)) > MAX_LOGPROBS:
            raise Refusal(f"One reply may hold {MAX_LOGPROBS} logprobs. Split the request, or raise logprob_start_len.")
        self._batched = batched or len(self._places) > 1
        named = body.rid if len(self._places) == len(prompts) else None
        if isinstance(named, str) and batched:
            named = [f"{named}_{place}" for place in self._places]
        self._ids = [_pick(named or uuid4().hex, place) for place in self._places]
        self._incremental = self.streams and bool(service.flags.get("incremental_streaming_output"))
        self._so_far: dict[int, tuple[bytes, bytes, bytes]] = {}  # by choice: its text, its ids, and the rest

    def _ask(self, place: int, prompt: str | list[int], key: str, batched: bool) -> Ask:
        body, service = self._body, self._service
        sampling: SamplingParams = _pick(body.sampling_params or SamplingParams(), place)
        tokens, images = service.pictured_tokens(prompt, images_of_prompt(body.image_data, place, batched))
        if self._schema is None or isinstance(body.sampling_params, list):
            self._schema = service.features.schema(msgspec.structs.asdict(sampling))
        path = body.lora_path[place] if isinstance(body.lora_path, list) else body.lora_path
        return Ask(
            prompt=tokens,
            max_tokens=sampling.max_new_tokens,
            ignore_eos=runs_to_the_cap(sampling, sampling.min_new_tokens, sampling.max_new_tokens),
            priority=body.priority or 0,
            routing_key=body.routing_key or key,
            salt=_pick(body.cache_salt or "", place) + _pick(body.extra_key or "", place),
            samples=sampling.n or 1,
            extras=service.extras(None, path, images, self._schema),
        )

    def chunk(self, choice: Choice, tokens: int) -> bytes:
        if choice.closed or self._body.return_logprob:
            return event(self._output(choice, tokens))
        text, ids, rest = self._so_far.get(choice.index) or (b"", b"", self._rest(choice))
        answer, escaped = choice.call.answer, self._service.escaped
        if tokens == choice.written + 1 and ids:
            text += escaped[answer[choice.written]]
            ids += b",%d" % answer[choice.written]
        else:
            new = answer[choice.written : tokens]
            text += b"".join([escaped[token] for token in new])
            ids += b"," * bool(ids) + msgspec.json.encode(new)[1:-1]
        self._so_far[choice.index] = (b"", b"", rest) if self._incremental else (text, ids, rest)
        return b'data: {"text":"%b","output_ids":[%b],%b%d}}\n\n' % (text, ids, rest, tokens)

    def last_chunk(self, choices: list[Choice]) -> bytes:
        return b""

    def error_chunk(self, refusal: Refusal) -> bytes:
        return _error_chunk(refusal)

    def whole(self, choices: list[Choice]) -> Any:
        outputs = [self._output(choice, choice.tokens()) for choice in choices]
        return outputs if self._batched else outputs[0]

    def _rest(self, choice: Choice) -> bytes:
        """What follows a chunk's ids, up to the count of tokens, which is its last value."""
        rest = self._index(choice) | {"meta_info": self._meta(choice, 0)}
        return msgspec.json.encode(rest)[1:].removesuffix(b"0}}")

    def _index(self, choice: Choice) -> dict[str, Any]:
        return {"index": choice.index} if self._batched and self.streams else {}

    def _output(self, choice: Choice, tokens: int) -> dict[str, Any]:
        call = choice.call
        ids = call.answer[choice.written if self._incremental else 0 : tokens]
        meta = self._meta(choice, tokens)
        if choice.closed:
            stopped = call.stopped and tokens
            meta["finish_reason"] = (
                {"type": "stop", "matched": None} if stopped else {"type": "length", "length": tokens}
            )
            meta["e2e_latency"] = (call.ended_at - call.outcome.arrived_at) / SECOND
            meta |= spec_meta(self._service.live.deployment.settings.features.speculation, call)
        if _pick(self._body.return_logprob or False, self._places[choice.index]):
            meta |= self._logprobs(choice, ids)
        return {"text": self._service.spell(ids), "output_ids": ids, **self._index(choice), "meta_info": meta}

    def _meta(self, choice: Choice, tokens: int) -> dict[str, Any]:
        outcome = choice.call.outcome
        return {
            "id": self._ids[choice.index],
            "finish_reason": None,
            "prompt_tokens": len(choice.ask.prompt),
            "weight_version": "default",
            "num_retractions": outcome.preemptions,
            "cached_tokens": outcome.cached_tokens,
            "cached_tokens_details": choice.cached_by_tier() if outcome.cached_tokens else None,
            "completion_tokens": tokens,
        }

    def _logprobs(self, choice: Choice, answer: list[int]) -> dict[str, Any]:
        """Filler too, but the same each time, so that a program's `select` has something to choose by."""
        place, prompt = self._places[choice.index], choice.ask.prompt
        asked = prompt[self._first_logprob(place) :]
        inputs = [self._logprob(token) for token in asked]
        if len(asked) == len(prompt):
            inputs[0][0] = None  # nothing predicts the first token
        found = {"input_token_logprobs": inputs, "output_token_logprobs": [self._logprob(token) for token in answer]}
        if count := self._top_logprobs(place):
            rivals = [self._logprob(token, -9.0) for token in self._service.text.filler[: count - 1]]
            for side in ("input", "output"):
                found[f"{side}_top_logprobs"] = [[entry, *rivals] for entry in found[f"{side}_token_logprobs"]]
        return found

    def _first_logprob(self, place: int) -> int:
        """By default, of the prompt's last token."""
        start = -1 if self._body.logprob_start_len is None else _pick(self._body.logprob_start_len, place)
        return start if start >= 0 else len(self.asks[place].prompt) - 1

    def _top_logprobs(self, place: int) -> int:
        return min(max(_pick(self._body.top_logprobs_num or 0, place), 0), _MOST_RIVALS)

    def _most_logprobs(self, place: int) -> int:
        ask = self.asks[place]
        tokens = max(len(ask.prompt) - self._first_logprob(place), 0) + self._service.asked_tokens(ask)
        return tokens * (1 + self._top_logprobs(place))

    def _logprob(self, token: int, base: float = -1.0) -> list[Any]:
        text = self._service.text.decode([token]) if self._body.return_text_in_logprobs else None
        return [base - token % 8 / 8, token, text]
