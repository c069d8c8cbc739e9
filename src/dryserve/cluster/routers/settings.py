"""The scenario's `router`."""

from typing import Literal

RouterSpec = Literal["round-robin"]
