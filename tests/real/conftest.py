import os
from contextlib import ExitStack
from functools import cache

import pytest

from dryserve import InputError
from dryserve.engines.real.environments import find_python
from dryserve.engines.real.launcher import Launcher


@pytest.fixture(scope="session")
def engine_python():
    """Gives the Python of an engine's environment, or skips the test."""

    def find(engine):
        try:
            return find_python(engine)
        except InputError as error:
            (pytest.fail if os.environ.get("DRYSERVE_REQUIRE_ENGINES") else pytest.skip)(str(error))

    return find


@pytest.fixture(scope="session")
def launcher(engine_python):
    """Gives an engine's launcher, which all tests share."""
    with ExitStack() as stack:
        yield cache(lambda engine: stack.enter_context(Launcher(engine, engine_python(engine))))
