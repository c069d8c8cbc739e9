"""`dryserve serve`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from dryserve.cli import scenario
from dryserve.errors import InputError
from dryserve.files import prepare_folder

if TYPE_CHECKING:
    from dryserve.scenario.schema import Scenario
    from dryserve.server.serving import Ending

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
    loaded = scenario.load(arguments)
    if arguments.out:
        prepare_folder(arguments.out)
    ending = _serve(loaded, arguments)
    if ending.result:
        from dryserve.report.files import write_result
        from dryserve.report.terminal import format_summary

        write_result(ending.result, arguments.out)
        sys.stdout.write(format_summary(ending.result.summary))
    elif arguments.out and not ending.error:
        print(f"No request came, so nothing was written to {arguments.out}.", file=sys.stderr)
    if ending.error:
        raise ending.error
    return 0


def _serve(loaded: "Scenario", arguments: Namespace) -> "Ending":
    from dryserve.server.serving import Options

    port = loaded.serve.flags.get("port") if arguments.port is None else arguments.port
    options = Options(
        host=arguments.host,
        port=port if isinstance(port, int) else _PORTS[loaded.serve.engine],
        api_key=arguments.api_key or os.environ.get(_KEY_VARIABLE) or None,
        time_scale=arguments.time_scale,
        keep_results=bool(arguments.out),
    )
    if loaded.scheduler == "real":
        from dryserve.server.stock import serve_stock

        return serve_stock(loaded, options, arguments.environment)
    from dryserve.server.fast import serve_fast

    return serve_fast(loaded, options)
