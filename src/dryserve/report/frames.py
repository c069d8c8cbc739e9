"""A result as Polars data frames."""

import polars as pl

from dryserve.metrics.rows import HEADER
from dryserve.report.series import time_series
from dryserve.simulation import Result


def requests_frame(result: Result) -> pl.DataFrame:
    """The rows of `requests.csv`."""
    rows = result.requests()
    return pl.DataFrame(rows, schema={name: _type(name) for name in (rows[0] if rows else HEADER)})


def series_frame(result: Result) -> pl.DataFrame:
    """What the report draws over time, a row an interval."""
    series = time_series(result.results, result.summary["cache_hit_rate"] is not None)
    return pl.DataFrame(series, schema=dict.fromkeys(series, pl.Float64))


def _type(column: str) -> type[pl.DataType]:
    if column in ("status", "class"):
        return pl.String
    return pl.Float64 if column.endswith(("_s", "_ms")) else pl.Int64
