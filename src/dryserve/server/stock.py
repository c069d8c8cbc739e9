"""`dryserve serve` with `scheduler: real`: the engine's own HTTP server, whose steps are priced here."""

import signal
import socket
import sys
from argparse import Namespace
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event
from typing import Any

from msgspec import json, structs

from dryserve.cost.base import Batch, Cost
from dryserve.deployment.deploy import Deployment, deploy
from dryserve.deployment.real import real_setup
from dryserve.engines.real.launcher import Launcher
from dryserve.engines.real.worker.protocol import Failure, Launch, Price, Report, Serving, Setup
from dryserve.errors import InputError
from dryserve.files import prepare_folder
from dryserve.live import DEFAULT_ANSWER_TOKENS
from dryserve.report.files import write_result
from dryserve.report.terminal import format_summary
from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario
from dryserve.scenario.secrets import HIDDEN
from dryserve.server.listening import address_url, check_key, is_loopback, listen
from dryserve.server.stock_ledger import Ledger
from dryserve.server.stock_text import write_tokenizer
from dryserve.simulation import Result
from dryserve.workload.draws import Lengths, stream

_Address = tuple[str, int]

_DRAWN_LENGTHS = 1 << 16  # used in turn
_POLL_S = 0.1
_TEXT_ONLY = "The stock server runs this model for text alone, and refuses images. For those, use --set scheduler=fast."
# The flags that shape the API's answers. They are passed on, and those that are True here are always on.
_API_FLAGS: dict[str, dict[str, Any]] = {
    "vllm": {
        "default_chat_template_kwargs": None,
        "enable_auto_tool_choice": None,
        "enable_force_include_usage": None,
        "enable_prompt_tokens_details": True,
        "response_role": None,
    },
    "sglang": {
        "default_chat_template_kwargs": None,
        "enable_cache_report": True,
        "enable_metrics": True,
        "incremental_streaming_output": None,
        "stream_response_default_include_usage": None,
    },
}


def serve_stock(scenario: Scenario, arguments: Namespace) -> int:
    """Serves until Ctrl-C or SIGTERM."""
    deployment = deploy(scenario)
    _check(scenario, deployment)
    if deployment.image_tokens:
        print(_TEXT_ONLY, file=sys.stderr)
    if arguments.out:
        prepare_folder(arguments.out)
    # The engine would notice a port that is taken only after its long start, and cannot tell which one 0 picks.
    with listen(arguments.host, arguments.port) as listener:
        address, loopback = listener.getsockname()[:2], is_loopback(listener)
    check_key(scenario.serve, arguments.api_key, loopback)
    ledger = Ledger() if arguments.out else None
    stop = Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with Launcher(scenario.serve.engine, arguments.environment, "server") as launcher:
        print(f"Starting {launcher.engine}'s own server, which takes a while.", file=sys.stderr)
        setup = _setup(scenario, deployment, arguments, address, loopback, launcher.folder)
        with launcher.start_replica(setup) as connection:
            _announce(scenario.serve, address, connection, stop)
            try:
                failure = _answer(connection, deployment.cost, ledger, stop)
            except (EOFError, ConnectionError):
                failure = f"its process ended. {launcher.log()[-300:].strip()}"
    if ledger is not None:
        _write(ledger.finish(scenario, deployment), arguments.out, failure is not None)
    if failure is not None:
        reason = failure.replace(arguments.api_key, HIDDEN) if arguments.api_key else failure
        raise InputError(f"The real {launcher.engine} server stopped: {reason}")
    return 0


def _check(scenario: Scenario, deployment: Deployment) -> None:
    layout, settings = deployment.replica.layout, deployment.settings
    asked = {
        "several replicas": scenario.replicas > 1,
        "a prefill pool": scenario.prefill is not None,
        "events": bool(scenario.events),
        "a flow or packet fabric": deployment.fabric.chosen_model != "analytic",
        "data parallelism": layout.schedulers > 1,
        "pipeline parallelism": layout.pp > 1,
        "cache tiers": getattr(settings, "host_blocks", 0) or getattr(settings, "hicache", None),
        "speculative decoding": settings.features.speculation,
        "LoRA adapters": settings.features.lora,
    }
    if refused := [name for name, given in asked.items() if given]:
        raise InputError(
            f"With scheduler: real, dryserve serve runs one stock server with one scheduler, and cannot simulate "
            f"{' or '.join(refused)}. Use --set scheduler=fast."
        )


def _setup(
    scenario: Scenario, deployment: Deployment, arguments: Namespace, address: _Address, loopback: bool, scratch: Path
) -> Setup:
    setup = real_setup(deployment, scenario.seed, scratch)
    vocabulary = write_tokenizer(scenario.serve, Path(setup.model))
    if vocabulary.notice:
        print(vocabulary.notice, file=sys.stderr)
    config = Path(setup.model, "config.json")
    size = max(vocabulary.size, deployment.replica.model.vocab)
    tokens = {"vocab_size": size, "bos_token_id": None, "eos_token_id": None}
    config.write_bytes(json.encode(json.decode(config.read_bytes()) | tokens))
    serving = Serving(
        flags=_api_flags(scenario.serve) | {"host": address[0], "port": address[1]},
        api_key=arguments.api_key,
        local_pages=loopback and not arguments.api_key,
        time_scale=arguments.time_scale,
        filler=vocabulary.filler,
        lengths=_lengths(scenario),
        open_answer=DEFAULT_ANSWER_TOKENS,
    )
    return structs.replace(setup, serving=serving, features={})  # no encoder: its stand-in model is for text


def _api_flags(command: Command) -> dict[str, Any]:
    names = {"served_model_name": [command.model] if command.engine == "vllm" else command.model}
    usual = _API_FLAGS[command.engine] | names
    return {name: value for name, default in usual.items() if (value := command.flags.get(name) or default)}


def _lengths(scenario: Scenario) -> list[int]:
    if scenario.workload is None or not scenario.workload.output_tokens:
        return []
    lengths = Lengths(scenario.workload.output_tokens, stream(scenario.seed, "outputs"))
    return [lengths.draw() for _ in range(_DRAWN_LENGTHS)]


def _announce(command: Command, address: _Address, connection: Connection, stop: Event) -> None:
    """Waits until the server listens or has failed."""
    while not stop.is_set():
        spoke = connection.poll(_POLL_S)
        with suppress(OSError), socket.create_connection(address, _POLL_S):
            names = _api_flags(command)["served_model_name"]
            name = names if isinstance(names, str) else names[0]
            print(f"Serving {name} at {address_url(address)}", file=sys.stderr)
            return
        if spoke:
            return


def _answer(connection: Connection, cost: Cost, ledger: Ledger | None, stop: Event) -> str | None:
    """Prices steps until told to stop, or returns why the server failed."""
    decode, batch = json.Decoder(Launch | Report | Failure).decode, Batch(cost.window)
    while (spoke := connection.poll(0 if stop.is_set() else _POLL_S)) or not stop.is_set():
        if not spoke:
            continue
        message = decode(connection.recv_bytes())
        if isinstance(message, Failure):
            return str(message.message)
        if isinstance(message, Launch) and not stop.is_set():
            connection.send_bytes(json.encode(_price(cost, batch, message.rows)))
        if ledger is not None:
            ledger.take(message)
    return None


def _price(cost: Cost, batch: Batch, rows: list[int]) -> Price:
    batch.clear()
    for at in range(0, len(rows), 3):
        batch.add(rows[at + 1], rows[at + 2])
    gpu, slope, steps = cost.gpu_time(batch)
    repeats = 0 if batch.prefills or batch.decodes_in_window else steps - 1
    return Price(cost.host_time(batch), gpu, slope, repeats)


def _write(result: Result | None, folder: str, failed: bool) -> None:
    if result is not None:
        write_result(result, folder)
        sys.stdout.write(format_summary(result.summary))
    elif not failed:
        print(f"No request came, so nothing was written to {folder}.", file=sys.stderr)
