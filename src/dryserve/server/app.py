"""Which path leads where under each engine, and who may ask."""

import re
from collections.abc import Awaitable, Callable
from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from dryserve.server import controls, openai
from dryserve.server.bodies import json_response
from dryserve.server.generate import generate
from dryserve.server.refusals import Malformed, Refusal
from dryserve.server.service import Service

Handler = Callable[[Service, Request], Awaitable[ASGIApp]]

_BOTH: dict[str, Handler] = {
    "POST /v1/completions": openai.completions,
    "POST /v1/chat/completions": openai.chat,
    "GET /v1/models": controls.models,
    "GET /health": controls.health,
    "GET /metrics": controls.metrics,
    "POST /tokenize": controls.tokenize,
    "POST /detokenize": controls.detokenize,
}
_OWN: dict[str, dict[str, Handler]] = {
    "vllm": {
        "GET POST /ping": controls.health,
        "GET /version": controls.version,
        "GET /load": controls.server_load,
        "POST /reset_prefix_cache": controls.reset_prefix_cache,
    },
    "sglang": {
        "POST PUT /generate": generate,
        "GET /health_generate": controls.health,
        "GET /ready": controls.health,
        "GET /ping": controls.health,
        "GET /server_info": controls.server_info,
        "GET /get_server_info": controls.server_info,
        "GET /model_info": controls.model_info,
        "GET /get_model_info": controls.model_info,
        "GET /get_load": controls.get_load,
        "GET /v1/loads": controls.loads,
        "GET /v1/models/{name:path}": controls.model,
        "GET POST /flush_cache": controls.flush_cache,
        "POST /v1/tokenize": controls.tokenize,
        "POST /v1/detokenize": controls.detokenize,
    },
}
# Probes and scrapers carry no key.
_OPEN = {
    "vllm": ("/health", "/ping", "/metrics", "/version", "/load"),
    "sglang": ("/health", "/health_generate", "/ready", "/metrics"),
}
_LOCAL_PAGES = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


def build_app(service: Service, api_key: str | None, local_pages: bool) -> ASGIApp:
    """Where only loopback guards the server, pages from other sites may not use it, whatever their name resolves to."""
    pages = _LOCAL_PAGES if local_pages else ".*"
    app = _App(service, api_key, pages)
    return CORSMiddleware(app, allow_origin_regex=pages, allow_methods=["*"], allow_headers=["*"])


class _App:
    """Starlette's own application would wrap every `send`, and so every token, three times."""

    def __init__(self, service: Service, api_key: str | None, pages: str) -> None:
        self._engine = service.engine
        self._key = api_key.encode() if api_key else None
        self._pages = re.compile(pages)
        routes = []
        for line, handler in (_BOTH | _OWN[service.engine]).items():
            *methods, path = line.split()
            routes.append(Route(path, _Endpoint(service, handler), methods=methods))
        self._router = Router(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not self._admits(scope["path"], headers):
            await json_response({"error": "Unauthorized"}, 401)(scope, receive, send)
            return
        scope["app"] = self  # makes the router raise for an unknown path or method
        try:
            if "origin" in headers and not self._pages.fullmatch(headers["origin"]):
                raise Refusal("Pages from other sites may use this server only if it has an --api-key.", 403)
            await self._router(scope, receive, send)
            return
        except ClientDisconnect:
            return
        except HTTPException as error:
            refusal: Refusal = Malformed(error.detail, error.status_code)
        except Refusal as error:
            refusal = error.with_traceback(None)
        await json_response(refusal.body(self._engine, scope["path"]), refusal.status)(scope, receive, send)

    def _admits(self, path: str, headers: Headers) -> bool:
        if self._key is None or path in _OPEN[self._engine]:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and compare_digest(key.encode("latin-1"), self._key)


class _Endpoint:
    def __init__(self, service: Service, handler: Handler) -> None:
        self._service = service
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._handler(self._service, Request(scope, receive))
        await response(scope, receive, send)
