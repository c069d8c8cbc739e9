"""A progress bar that appears on a terminal once a job turns out to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE_S = 1.0


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None] | None]:
    """Gives a function that takes the share done, or None where nobody watches."""
    if not sys.stderr.isatty():
        yield None
        return
    start = time.monotonic()
    show: Callable[[float], None] | None = None

    def update(share: float) -> None:
        nonlocal show
        if show is None and time.monotonic() - start > _PATIENCE_S:
            show = _open_bar(title, stack)
        if show is not None:
            show(share)

    with ExitStack() as stack:
        yield update


def _open_bar(title: str, stack: ExitStack) -> Callable[[float], None]:
    from rich.console import Console
    from rich.progress import Progress

    bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
    task = bar.add_task(title, total=1)
    return lambda share: bar.update(task, completed=share)
