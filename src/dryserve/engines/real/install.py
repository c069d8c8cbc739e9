"""Makes a light environment for an engine in the user's cache folder."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

from msgspec import json

from dryserve.engines.real.environments import Recipe, installed_release, own_folder, receipt, recipes
from dryserve.errors import InputError

Report = Callable[[str], None]

PLATFORMS = "Linux on x86-64 or ARM64, with glibc 2.34 or later; on macOS or Windows, use a container or WSL 2"


def install(engine: str, report: Report) -> bool:
    """Tells `report` of each step. Returns False if the engine was there already."""
    if sys.platform != "linux":
        raise InputError(f"The real engines need {PLATFORMS}. The fast schedulers run anywhere.")
    folder = own_folder(engine)
    if _is_current(engine):
        return False
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(folder.parent / f"{folder.name}.log", "ab", buffering=0) as log:
            _lock(log, report)
            if _is_current(engine):
                return False
            log.truncate(0)
            _replace(engine, folder, log, report)
    except OSError as error:
        raise InputError(f"Cannot install into {folder}: {error.strerror}. XDG_CACHE_HOME moves the cache.") from None
    return True


def _is_current(engine: str) -> bool:
    recipe = recipes()[engine]
    try:
        finished = receipt(engine).read_bytes() == json.encode(recipe)
    except OSError:
        return False
    return finished and installed_release(str(own_folder(engine) / "bin" / "python"), engine) == recipe.release


def _lock(log: IO[bytes], report: Report) -> None:
    """The steps write to the log, so its lock also lasts as long as a pip that outlives a killed install."""
    import fcntl

    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        report("Waiting for another install to end")
        fcntl.flock(log, fcntl.LOCK_EX)


def _replace(engine: str, folder: Path, log: IO[bytes], report: Report) -> None:
    """A virtual environment cannot be moved, so it is built in place."""
    recipe = recipes()[engine]
    base = _base_python(recipe)
    receipt(engine).unlink(missing_ok=True)
    try:
        _Builder(folder, log, report).build(engine, recipe, base)
        receipt(engine).write_bytes(json.encode(recipe))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _base_python(recipe: Recipe) -> str:
    if f"{sys.version_info.major}.{sys.version_info.minor}" in recipe.pythons:
        return sys.executable
    for version in recipe.pythons:
        if python := shutil.which(f"python{version}"):
            return python
    raise InputError(f"{recipe.title} {recipe.release} needs Python {' or '.join(recipe.pythons)}. Put one on PATH.")


class _Builder:
    def __init__(self, folder: Path, log: IO[bytes], report: Report) -> None:
        self.folder = folder
        self.log = log
        self.report = report
        self.python = str(folder / "bin" / "python")

    def build(self, engine: str, recipe: Recipe, base: str) -> None:
        self.report("Making a virtual environment")
        self._check(self._run(base, "venv", "--clear", str(self.folder)), "On Debian or Ubuntu, install python3-venv.")
        # The engine comes first, since its wheel decides whether the platform will do.
        self.report(f"Installing {recipe.title} {recipe.release}")
        bare = ["--no-deps", "--only-binary=:all:", f"{engine}=={recipe.release}", *recipe.without_dependencies]
        self._check(self._pip(*bare), f"Check the network and the platform: {PLATFORMS}.")
        self.report(f"Installing PyTorch {recipe.torch} for the CPU")
        if not self._cpu_torch(f"torch=={recipe.torch}+cpu"):
            self.report("No CPU build is within reach, so PyTorch comes with several GB of CUDA, which is not used")
        self.report("Installing the other packages")
        packages = ["--prefer-binary", f"torch=={recipe.torch}", *recipe.packages]
        self._check(self._pip(*packages), "Check the network and the free disk space.")
        # Bytecode halves the engine's start-up. PyTorch holds files for newer Pythons, so failures are expected.
        self.report("Compiling bytecode")
        self._run(self.python, "compileall", "-qq", "-j0", "-x", "site-packages/.*/tests/", str(self.folder / "lib"))

    def _cpu_torch(self, requirement: str) -> bool:
        """The CPU build is in pip's sources only if the user has added it. uv knows where PyTorch publishes it."""
        uv = ["pip", "install", "--python", self.python, "--no-cache", "--no-deps", "--torch-backend=cpu", requirement]
        return self._pip("--no-deps", requirement) or (self._pip("uv>=0.8") and self._run(self.python, "uv", *uv))

    def _pip(self, *words: str) -> bool:
        options = ["--no-compile", "--no-input", "--no-warn-conflicts", "--disable-pip-version-check"]
        return self._run(self.python, "pip", "install", *options, *words)

    def _run(self, python: str, module: str, *words: str) -> bool:
        command = [python, "-I", "-m", module, *words]
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log).returncode == 0

    def _check(self, succeeded: bool, remedy: str) -> None:
        if not succeeded:
            last = Path(self.log.name).read_text(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"The install failed: {last}\n{remedy} The whole log is in {self.log.name}.")
