"""State as C structures, which Python reads without importing NumPy. Times are picoseconds, and rates bytes in one.

A kernel never allocates. It says how many rows a table needs and returns, and is called again once that has grown.
"""

from ctypes import Structure, c_double, c_int32, c_int64
from functools import cache
from typing import Any, Final

HORIZON: Final = 1 << 62  # 53 days: what stands for never in 64 bits
NO_ROOM: Final = -1
NO_PATH: Final = -2
BAD_FLOW: Final = -3
MAX_HOPS: Final = 5  # between the routers of a dragonfly


def record(small: str = "", large: str = "", real: str = "", **tables: Any) -> Any:
    """Names 32-bit integers, 64-bit integers, floats, and tables with the type of their rows."""
    kinds = (small, c_int32), (large, c_int64), (real, c_double)
    fields = [(name, kind) for names, kind in kinds for name in names.split()]
    fields += [(name, _table(row)) for name, row in tables.items()]
    return type("Record", (Structure,), {"_fields_": fields})


@cache
def _table(row: Any) -> Any:
    """`blank` tells the compiler the type of a row. Where rows are lent, row 0 is not, so that 0 can end a list."""
    fields = [(name, c_int64) for name in ("address", "room", "need", "used", "top", "free")]
    return type("Table", (Structure,), {"_fields_": [*fields, ("blank", row)]})


INDEX = record("value")
NUMBER = record(large="value")
TIMER = record(large="time code")
# `flows` counts those that have not ended. The packet model uses nothing after `number`.
TRANSFER = record("next flows", "number start least sent end")


def state_record(large: str, real: str, link: Any, **tables: Any) -> Any:
    """A model's fields, after those that both have."""
    shared = {"leaf_of": INDEX, "links": link, "transfers": TRANSFER, "ended": NUMBER, "timers": TIMER}
    large = f"now started hosts spines uplinks sprays seed failures {large} refused"  # the flow that had no path
    return record("", large, real, **shared, **tables)


def dragonfly_record(large: str, real: str, link: Any, **tables: Any) -> Any:
    """`path` holds the links of the route that was last traced."""
    large, real = f"{large} groups group_size parallel first_global draws", f"{real} least_score detour_penalty"
    return state_record(large, real, link, **tables, path=INDEX)
