"""`dryserve serve` with the fast scheduler: dryserve's own HTTP server."""

import gc
import socket

from starlette.types import ASGIApp

from dryserve.errors import InputError
from dryserve.scenario.schema import Scenario
from dryserve.server.app import build_app
from dryserve.server.listening import Server, listen, say
from dryserve.server.pacer import MOST_YEARS
from dryserve.server.service import Service
from dryserve.server.serving import Ending, Options, only_loopback_guards
from dryserve.server.text import load_text

_GRACE_S = 2  # for clients to read that the server is shutting down
_YOUNG_OBJECTS = 20_000  # one step's chunks for many streams would set off the usual 700 several times


def serve_fast(scenario: Scenario, options: Options) -> Ending:
    text = load_text(scenario)
    service = Service(scenario, text, options.time_scale, options.keep_results)
    with listen(options.host, options.port) as listener:
        app = build_app(service, options.api_key, only_loopback_guards(scenario.serve, options.api_key, listener))
        if text.notice:
            say(text.notice)
        gc.set_threshold(_YOUNG_OBJECTS)
        _PacedServer(app, service).run_until_signal(listener)
    pacer = service.pacer
    if pacer.error or pacer.started_ns is None:
        return Ending(error=pacer.error)
    late = InputError(f"The simulated clock has run for its {MOST_YEARS} years. Lower --time-scale.")
    error = late if pacer.out_of_time() else None
    return Ending(service.live.finish(pacer.reached) if options.keep_results else None, error)


class _PacedServer(Server):
    """It ends with the simulation, and the simulation with it."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        super().__init__(app, f"Serving {service.names[0]} at", _GRACE_S, lifespan="off", log_level="warning")
        self._pacer = service.pacer

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._pacer.stopped or self._pacer.out_of_time()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._pacer.catch_up()
        self._pacer.stop()
        await super().shutdown(sockets)
