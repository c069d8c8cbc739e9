"""Running an ASGI application until a signal stops it."""

import asyncio
import gc
import ipaddress
import resource
import signal
import socket
import sys
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from dryserve.errors import InputError
from dryserve.runtime import stop_signals

_BACKLOG = 4096
_FILES = 65536
_POLL_S = 0.1
_HANDLERS_END_S = 5  # after their connections


def listen(host: str, port: int) -> socket.socket:
    if not host:
        raise InputError("--host is empty, which would listen on every network. Give an address, or leave it out.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_url(address: tuple[Any, ...]) -> str:
    host, port = address[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def say(message: str) -> None:
    """A server outlives a terminal that has closed, and a log on a full disk."""
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


class Server(uvicorn.Server):
    """After a signal, requests have `grace_s` to end, or until another Ctrl-C. `options` are uvicorn's."""

    def __init__(self, app: ASGIApp, greeting: str, grace_s: int, **options: Any) -> None:
        options |= {"backlog": _BACKLOG, "timeout_graceful_shutdown": grace_s + _HANDLERS_END_S}
        super().__init__(uvicorn.Config(app, ws="none", access_log=False, proxy_headers=False, **options))
        self._greeting = greeting
        self._grace_s = grace_s

    def run_until_signal(self, listener: socket.socket) -> None:
        """The handlers stay, so that no later signal loses the files that are written next."""
        _allow_many_connections()
        for number in {signal.SIGINT, *stop_signals()}:
            signal.signal(number, self.handle_exit)
        gc.freeze()  # a full collection would otherwise walk all that is loaded while streams wait
        self.run([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            self._grace_s = 0
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            say(f"{self._greeting} {address_url(listener.getsockname())}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_late_clients())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_late_clients(self) -> None:
        """Their handlers end as when a client leaves. uvicorn would cancel them, and log a traceback for each."""
        began = monotonic()
        while monotonic() < began + self._grace_s:
            await asyncio.sleep(_POLL_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _allow_many_connections() -> None:
    """The usual soft limit is 1,024 files, and 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES if hard == resource.RLIM_INFINITY else min(hard, _FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
