"""How signals stop a command, and what the interpreter has to do differently while compiled code runs."""

import gc
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType

# Windows has no SIGHUP.
_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stopped(KeyboardInterrupt):
    """Ctrl-C by another signal, so that whatever cleans up after the one does so after the others."""

    def __init__(self, number: int) -> None:
        self.number = number


def stop_signals() -> list[int]:
    """Those that stop a command. One that is ignored, as SIGHUP is under nohup, stays so."""
    return [number for number in _STOPS if signal.getsignal(number) not in (signal.SIG_IGN, None)]


def stoppable() -> AbstractContextManager[None]:
    """SIGTERM and SIGHUP unwind the block, where they would end the process on the spot."""
    return _handled(_with_handler(signal.SIG_DFL), _stop)


@contextmanager
def hot_section() -> Iterator[None]:
    with ExitStack() as stack:
        # A run leaves no cycles behind as it goes, and looking for them would take a good part of its time.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        with _handled(_with_handler(signal.default_int_handler, _stop), _stop_at_next_call):
            yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and `kill` take effect after the block."""
    arrived: list[int] = []
    try:
        with _handled(stop_signals(), lambda number, _: arrived.append(number)):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


def _with_handler(*handlers: object) -> list[int]:
    return [number for number in _STOPS if signal.getsignal(number) in handlers]


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread gets signals
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _stop(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    # `timeout` and a closing terminal send their signal twice, and the second must not cut the cleaning up short.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise Stopped(number)


def _stop_at_next_call(number: int, frame: FrameType | None) -> None:
    """Python also handles signals while it multiplies large integers, and mypyc aborts if that raises.

    So the exception waits for the next call of an interpreted function.
    """

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code is not _stop_at_next_call.__code__:
            sys.setprofile(None)
            _stop(number, frame)

    sys.setprofile(on_event)
