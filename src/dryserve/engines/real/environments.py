"""The Python environments that hold the real engines."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from msgspec import Struct, json

from dryserve.errors import InputError

_ASK_RELEASE = "import importlib.metadata as m, sys; print(*[d.version for d in m.distributions(name=sys.argv[1])][:1])"


class Recipe(Struct, frozen=True):
    """What an engine needs to run with no GPU: far less than its own dependencies, which bring all of CUDA."""

    title: str
    release: str
    pythons: tuple[str, ...]  # those that the release has wheels for
    torch: str
    without_dependencies: tuple[str, ...]
    packages: tuple[str, ...]


@cache
def recipes() -> dict[str, Recipe]:
    return json.decode(Path(__file__).with_name("packages.json").read_bytes(), type=dict[str, Recipe])


def variable(engine: str) -> str:
    return f"DRYSERVE_{engine.upper()}_ENV"


def own_folder(engine: str) -> Path:
    """Where `dryserve engines install` puts the engine."""
    from platformdirs import user_cache_path

    return user_cache_path("dryserve").absolute() / "engines" / f"{engine}-{recipes()[engine].release}"


def receipt(engine: str) -> Path:
    """Holds the recipe. It is written last, so an environment without it is unfinished."""
    return own_folder(engine) / "dryserve.json"


def find_python(engine: str, environment: str | None = None) -> str:
    """The Python of the named environment, else of the one in the engine's variable, else of dryserve's own."""
    recipe = recipes()[engine]
    install = f"`dryserve engines install {engine}`"
    if environment:
        source, remedy = environment, f"Name another environment, or name none and run {install}."
    elif environment := os.environ.get(variable(engine)):
        source, remedy = f"{variable(engine)}={environment}", f"Correct the variable, or unset it and run {install}."
    elif receipt(engine).exists():
        source = environment = str(own_folder(engine))
        remedy = f"Run {install} to repair it."
    else:
        raise InputError(f"{recipe.title} {recipe.release} is not installed. Run {install}.")
    python = _python_in(environment)
    release = None if python is None else installed_release(python, engine)
    if python is None or release is None:
        raise InputError(f"{source} is neither a Python environment nor a Python executable. {remedy}")
    if release != recipe.release:
        found = f"{recipe.title} {release}" if release else f"no {recipe.title}"
        raise InputError(f"{source} holds {found}, and this dryserve runs {recipe.title} {recipe.release}. {remedy}")
    return python


def _python_in(environment: str) -> str | None:
    path = os.path.expanduser(environment)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    # Links stay as they are: a virtual environment's Python is a link to one that lacks its packages.
    return found and os.path.abspath(found)


def installed_release(python: str, package: str) -> str | None:
    """Read from metadata, with no import. It is "" where the package is absent, and None where Python does not run."""
    try:
        # As when the engine starts, neither PYTHONPATH nor the user's current folder is searched.
        answer = subprocess.run(
            [python, "-E", "-c", _ASK_RELEASE, package], cwd=os.sep, input="", capture_output=True, text=True
        )
    except OSError:
        return None
    return None if answer.returncode else answer.stdout.strip().partition("+")[0]
