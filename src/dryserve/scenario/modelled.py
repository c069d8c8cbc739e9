"""Ways to say which values of a flag are modelled, besides a tuple of them."""

from collections.abc import Callable, Container
from typing import Any

from msgspec import Struct

ANY = None


class Between(Struct, frozen=True):
    """Every value is modelled, and the engine accepts only these."""

    low: float
    high: float


class Where:
    """The values that pass a test."""

    def __init__(self, test: Callable[[Any], object]) -> None:
        self._test = test

    def __contains__(self, value: object) -> bool:
        return bool(self._test(value))


class Keys:
    """A JSON object, with what is modelled of each key."""

    def __init__(self, any_value: str, **some_values: Container[Any]) -> None:
        self._any_value = any_value.split()
        self._some_values = some_values

    def others(self, config: dict[str, Any]) -> list[str]:
        named = ((key.replace("-", "_"), value) for key, value in config.items() if value is not None)
        return [key for key, value in named if not (key in self._any_value or value in self._some_values.get(key, ()))]

    def __contains__(self, config: object) -> bool:
        return isinstance(config, dict) and not self.others(config)


Flags = dict[str, Between | Container[Any] | None]
