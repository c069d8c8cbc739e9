"""What `dryserve serve` is told and gives back, whichever scheduler answers."""

import socket

from msgspec import Struct

from dryserve.errors import InputError
from dryserve.scenario.command import Command
from dryserve.server.listening import is_loopback, say
from dryserve.simulation import Result


class Options(Struct, frozen=True, kw_only=True):
    host: str
    port: int
    api_key: str | None
    time_scale: float
    keep_results: bool


class Ending(Struct, frozen=True):
    result: Result | None = None  # None unless results were kept and a request came
    error: Exception | None = None  # what stopped the server, if no signal did


def only_loopback_guards(command: Command, api_key: str | None, listener: socket.socket) -> bool:
    """A key in the launch command guards nothing, though its user would think so."""
    if api_key:
        return False
    loopback = is_loopback(listener)
    if command.has_key:
        unread = "dryserve keeps no key from a launch command. Give yours with --api-key or DRYSERVE_API_KEY."
        if not loopback:
            raise InputError(unread)
        say(f"No key is required: {unread}")
    return loopback
