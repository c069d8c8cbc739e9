"""Runs SGLang's own HTTP server, with its scheduler and detokenizer, on the simulated GPU."""

import multiprocessing
import tempfile
from importlib import import_module
from typing import Any

from . import sglang_driver
from .local_pages import LocalPages
from .paced_link import PacedLink
from .protocol import Setup

_FLAGS = {
    "grammar_backend": "none",  # filler follows no grammar, so SGLang is to refuse requests with one
    "skip_server_warmup": True,
    "sleep_on_idle": True,
}


def prepare() -> None:
    sglang_driver.hooks_module = f"{__package__}.sglang_watch"
    sglang_driver.prepare()
    # SGLang spawns its processes for the sake of CUDA. Forked ones inherit the link and the hooks, and import nothing.
    multiprocessing.set_start_method("fork", force=True)
    vars(multiprocessing)["set_start_method"] = lambda *args, **kwargs: None


def serve(setup: Setup, link: PacedLink) -> None:
    from . import sglang_watch

    sglang_watch.watcher = sglang_watch.Watcher(link, setup)
    flags = link.serving.flags | _FLAGS | {"api_key": link.serving.api_key}
    with sglang_driver.refusing_flags():
        args = sglang_driver.server_args(setup, flags)
        tempfile.tempdir = "/proc/self/cwd"  # the scratch folder, by a path short enough for a socket
        server = import_module("sglang.srt.entrypoints.http_server")
        if link.serving.local_pages:
            server.app.add_middleware(LocalPages)
        _refuse_images()
        server.launch_server(args)


def _refuse_images() -> None:
    """The stand-in model is for text, and for such a one /generate would drop the images without a word."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    normalize = GenerateReqInput.normalize_batch_and_arguments

    def normalize_text(request: Any) -> None:
        if request.contains_mm_input():
            raise ValueError("The stock server's simulated model takes only text. For images, use scheduler: fast.")
        normalize(request)

    GenerateReqInput.normalize_batch_and_arguments = normalize_text
