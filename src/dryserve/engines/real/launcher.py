"""The processes of a real engine. They share one process group and one scratch folder, and both go when it closes."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from msgspec import json

from dryserve.engines.real.environments import find_python
from dryserve.engines.real.worker.protocol import Setup
from dryserve.runtime import uninterrupted

# The engine finds dryserve's plugins only through this file, which lives in the scratch folder.
_ENTRY_POINTS = """\
[vllm.platform_plugins]
dryserve = dryserve_worker.vllm_plugin:register

[sglang.srt.plugins]
dryserve = dryserve_worker.sglang_plugin:register
"""
# All else is dropped: keys, proxies, and variables that would change what the engine does.
_KEPT_VARIABLES = ("HOME", "LANG", "LD_LIBRARY_PATH", "PATH")
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}


class Launcher:
    """Importing an engine takes seconds, so one process does it and forks the replicas."""

    def __init__(self, engine: str, environment: str | None = None, driver: str = "driver") -> None:
        """The `driver` named "server" runs the engine's own HTTP server in place of a bare scheduler."""
        python = find_python(engine, environment)
        self.engine = engine
        self._scratch = tempfile.TemporaryDirectory(prefix="dryserve-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        self._write_plugins()
        variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ} | _VARIABLES
        variables |= dict.fromkeys(("PYTHONPATH", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(self.folder))
        self._control, theirs = socket.socketpair()
        with theirs, open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                [python, "-m", "dryserve_worker", engine, str(theirs.fileno()), driver],
                cwd=self.folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start_replica(self, setup: Setup) -> Connection:
        """The replica ends when its connection is closed."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # a dead launcher shows as the end of the connection
            socket.send_fds(self._control, [b"r"], [theirs.fileno()])
        connection = Connection(ours.detach())
        with suppress(ConnectionError):
            connection.send_bytes(json.encode(setup))
        return connection

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with uninterrupted():
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._control.close()
            self._scratch.cleanup()

    def _write_plugins(self) -> None:
        (self.folder / "dryserve_worker").symlink_to(Path(__file__).with_name("worker"))
        metadata = self.folder / "dryserve_worker-0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: dryserve-worker\nVersion: 0\n")
        (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
