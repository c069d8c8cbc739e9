"""One request's reply, from its submission to the last byte."""

import asyncio
import types
from collections.abc import Awaitable, Generator
from typing import Any, Protocol

from starlette.types import Receive, Scope, Send

from dryserve.live import Ask
from dryserve.metrics.results import CANCELLED
from dryserve.server.bodies import json_response
from dryserve.server.choices import Choice
from dryserve.server.refusals import Refusal, failure
from dryserve.server.service import Service

DONE = b"data: [DONE]\n\n"
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


class Format(Protocol):
    """How an API words a reply."""

    asks: list[Ask]
    streams: bool

    def chunk(self, choice: Choice, tokens: int) -> bytes:
        """The events that take a choice from `written` to this many tokens, and that end it if it is `closed`."""

    def last_chunk(self, choices: list[Choice]) -> bytes: ...

    def error_chunk(self, refusal: Refusal) -> bytes: ...

    def whole(self, choices: list[Choice]) -> Any: ...


class Exchange:
    """An ASGI response. Tokens wait as a count and not in a queue, so a client that stops reading costs nothing."""

    def __init__(self, service: Service, reply: Format, arrived_ns: int) -> None:
        self._service = service
        self._pacer = service.pacer
        self._reply = reply
        self._loop = asyncio.get_running_loop()
        self._news: dict[Choice, None] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._gone = False
        self._send: Send | None = None  # set while a stream's task waits, with all that it had sent
        self._held_up: Awaitable[None] | None = None  # a send that the client was not ready for
        if self._pacer.stopped:
            raise failure(service.engine, CANCELLED, 0, 0, None)
        wake = self._pass_on if reply.streams else self._wake_at_end
        self._choices = self._pacer.submit(arrived_ns, reply.asks, reply.streams, wake)
        self._unfinished = len(self._choices)
        for choice in self._choices:
            if choice.call.status:
                self._release()
                raise self._failure(choice)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._reply.streams:
                await self._stream(send)
                return
            while self._unfinished and not self._gone:
                await self._wait()
                self._take()
            if not self._gone:
                await json_response(self._reply.whole(self._choices))(scope, receive, send)
        finally:
            watcher.cancel()
            self._release()

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        chunk = self._reply.chunk
        while self._unfinished and not self._gone:
            if not self._news:
                self._send = send
                await self._wait()
            if self._held_up is not None:
                await self._held_up
                self._held_up = None
            try:
                news = self._take()
            except Refusal as refusal:
                await send({"type": "http.response.body", "body": self._reply.error_chunk(refusal) + DONE})
                return
            parts = []
            for choice in news:
                tokens = choice.tokens()
                if tokens > choice.written or choice.closed:
                    parts.append(chunk(choice, tokens))
                    choice.written = tokens
            if not self._unfinished:
                parts += self._reply.last_chunk(self._choices), DONE
            await send({"type": "http.response.body", "body": b"".join(parts), "more_body": self._unfinished > 0})

    def _take(self) -> dict[Choice, None]:
        """The choices with news, of which those that have ended are now closed."""
        news, self._news = self._news, {}
        for choice in news:
            status = choice.call.status
            if status or (status is None and self._pacer.stopped):
                raise self._failure(choice)
            if status is not None:
                choice.closed = True
                self._unfinished -= 1
        return news

    def _wait(self) -> "asyncio.Future[None]":
        self._waiter = self._loop.create_future()
        if self._news:
            self._resume()
        return self._waiter

    def _pass_on(self, choice: Choice) -> None:
        """Sends a token in the middle of a stream straight away, which is cheaper than waking the task for it."""
        call, send = choice.call, self._send
        if send is None or call.status is not None or self._pacer.stopped or not 0 < choice.written < call.sent:
            self._wake(choice)
            return
        message = {"type": "http.response.body", "body": self._reply.chunk(choice, call.sent), "more_body": True}
        choice.written = call.sent
        sending = send(message).__await__()
        try:
            awaited = next(sending, sending)
        except (OSError, RuntimeError):  # a closed connection must not stop the pacer
            self._leave()
            return
        if awaited is not sending:
            self._held_up = _go_on(sending, awaited)
            self._resume()

    def _wake(self, choice: Choice) -> None:
        if not choice.closed:
            self._news[choice] = None
            self._resume()

    def _wake_at_end(self, choice: Choice) -> None:
        if choice.call.status is not None or self._pacer.stopped:
            self._wake(choice)

    def _resume(self) -> None:
        self._send = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def _watch(self, receive: Receive) -> None:
        """The body has been read, so the next message says that the client has left."""
        await receive()
        self._leave()

    def _leave(self) -> None:
        self._gone = True
        self._resume()

    def _release(self) -> None:
        self._send = None
        self._pacer.cancel(self._choices)
        self._choices, self._news = [], {}  # they point back here, and prompts should not wait for a collection

    def _failure(self, choice: Choice) -> Refusal:
        service, ask = self._service, choice.ask
        status = choice.call.status or CANCELLED
        return failure(service.engine, status, service.live.context_length, len(ask.prompt), ask.max_tokens)


@types.coroutine
def _go_on(started: Generator[Any, Any, None], awaited: Any) -> Generator[Any, Any, None]:
    """The rest of a coroutine that has run up to its first wait."""
    yield awaited
    yield from started
