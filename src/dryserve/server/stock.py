"""`dryserve serve` with `scheduler: real`: the engine's own HTTP server, whose steps are priced here."""

import signal
import socket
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
from dryserve.live import DEFAULT_ANSWER_TOKENS
from dryserve.runtime import stop_signals
from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario
from dryserve.scenario.secrets import HIDDEN
from dryserve.server.listening import address_url, listen, say
from dryserve.server.serving import Ending, Options, only_loopback_guards
from dryserve.server.stock_ledger import Ledger
from dryserve.server.stock_text import write_tokenizer
from dryserve.workload.draws import Lengths, stream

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


def serve_stock(scenario: Scenario, options: Options, environment: str | None) -> Ending:
    deployment = deploy(scenario)
    _check(scenario, deployment)
    if deployment.image_tokens:
        say(_TEXT_ONLY)
    # The engine would notice a port that is taken only after its long start, and cannot tell which one 0 picks.
    with listen(options.host, options.port) as listener:
        host, port = listener.getsockname()[:2]
        local_pages = only_loopback_guards(scenario.serve, options.api_key, listener)
    options = structs.replace(options, host=host, port=port)
    ledger = Ledger() if options.keep_results else None
    stop = Event()
    for number in {signal.SIGINT, *stop_signals()}:
        signal.signal(number, lambda *_: stop.set())
    with _reserved(listener.family, (host, port)), Launcher(scenario.serve.engine, environment, "server") as launcher:
        say(f"Starting {launcher.engine}'s own server, which takes a while.")
        setup = _setup(scenario, deployment, options, local_pages, launcher.folder)
        with launcher.start_replica(setup) as connection:
            _announce(scenario.serve, (host, port), connection, stop)
            try:
                failure = _answer(connection, deployment.cost, ledger, stop)
            except (EOFError, ConnectionError):
                failure = f"its process ended. {launcher.log()[-300:].strip()}"
    result = ledger.finish(scenario, deployment) if ledger else None
    if failure is None:
        return Ending(result)
    reason = failure.replace(options.api_key, HIDDEN) if options.api_key else failure
    return Ending(result, InputError(f"The real {launcher.engine} server stopped: {reason}"))


def _reserved(family: socket.AddressFamily, address: tuple[str, int]) -> socket.socket:
    """Keeps the kernel from handing the port to another while the engine starts. The engine can still listen on it."""
    holder = socket.socket(family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(address)
    return holder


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


def _setup(scenario: Scenario, deployment: Deployment, options: Options, local_pages: bool, scratch: Path) -> Setup:
    setup = real_setup(deployment, scenario.seed, scratch)
    vocabulary = write_tokenizer(scenario.serve, Path(setup.model))
    if vocabulary.notice:
        say(vocabulary.notice)
    config = Path(setup.model, "config.json")
    size = max(vocabulary.size, deployment.replica.model.vocab)
    tokens = {"vocab_size": size, "bos_token_id": None, "eos_token_id": None}
    config.write_bytes(json.encode(json.decode(config.read_bytes()) | tokens))
    serving = Serving(
        flags=_api_flags(scenario.serve) | {"host": options.host, "port": options.port},
        api_key=options.api_key,
        local_pages=local_pages,
        time_scale=options.time_scale,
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


def _announce(command: Command, address: tuple[str, int], connection: Connection, stop: Event) -> None:
    """Waits until the server listens or has failed."""
    while not stop.is_set():
        spoke = connection.poll(_POLL_S)
        with suppress(OSError), socket.create_connection(address, _POLL_S):
            names = _api_flags(command)["served_model_name"]
            name = names if isinstance(names, str) else names[0]
            say(f"Serving {name} at {address_url(address)}")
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
