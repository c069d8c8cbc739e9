"""`dryserve serve`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from dryserve.cli import scenario
from dryserve.errors import InputError

if TYPE_CHECKING:
    from dryserve.scenario.schema import Scenario
    from dryserve.server.pacer import Pacer

_PORTS = {"vllm": 8000, "sglang": 30000}
_KEY_VARIABLE = "DRYSERVE_API_KEY"


def add_arguments(parser: ArgumentParser) -> None:
    scenario.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 picks one (default: the launch command's, else the engine's)")
    parser.add_argument("--api-key", metavar="KEY", help=f"require this bearer token (default: ${_KEY_VARIABLE})")
    parser.add_argument("--time-scale", type=float, default=1.0, metavar="N", help="run N times as fast as the clock")
    parser.add_argument("--out", metavar="DIR", help="on shutdown, write summary.json, requests.csv and report.html")


def main(arguments: Namespace) -> int:
    if not 1e-3 <= arguments.time_scale <= 1e6:
        raise InputError(f"--time-scale is {arguments.time_scale:g}. Give a number from 0.001 to 1000000, such as 10.")
    if arguments.api_key == "":
        raise InputError("--api-key is empty, which would leave the server open. Give a key, or leave the option out.")
    arguments.api_key = arguments.api_key or os.environ.get(_KEY_VARIABLE) or None
    loaded = scenario.load(arguments)
    if arguments.port is None:
        port = loaded.serve.flags.get("port")
        arguments.port = port if isinstance(port, int) else _PORTS[loaded.serve.engine]
    if loaded.scheduler == "real":
        from dryserve.server.stock import serve_stock

        return serve_stock(loaded, arguments)
    _serve(loaded, arguments)
    return 0


def _serve(loaded: "Scenario", arguments: Namespace) -> None:
    from dryserve.files import prepare_folder
    from dryserve.server.app import build_app
    from dryserve.server.listening import check_key, is_loopback, listen, serve
    from dryserve.server.service import Service
    from dryserve.server.text import load_text

    if arguments.out:
        prepare_folder(arguments.out)
    text = load_text(loaded)
    service = Service(loaded, text, arguments.time_scale, keep_results=bool(arguments.out))
    with listen(arguments.host, arguments.port) as listener:
        check_key(loaded.serve, arguments.api_key, is_loopback(listener))
        if text.notice:
            print(text.notice, file=sys.stderr)
        app = build_app(service, arguments.api_key, is_loopback(listener))
        serve(app, listener, service.pacer, f"Serving {service.names[0]}")
    if service.pacer.error:
        raise service.pacer.error
    if arguments.out:
        _write(service.pacer, arguments.out)


def _write(pacer: "Pacer", folder: str) -> None:
    from dryserve.report.files import write_result
    from dryserve.report.terminal import format_summary

    if pacer.started_ns is None:
        print(f"No request came, so nothing was written to {folder}.", file=sys.stderr)
        return
    result = pacer.live.finish(pacer.reached)
    write_result(result, folder)
    sys.stdout.write(format_summary(result.summary))
