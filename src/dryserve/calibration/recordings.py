"""A file of `dryserve record` as a measured run."""

import gzip
import os
import zlib
from contextlib import suppress
from typing import Any

from dryserve.errors import InputError
from dryserve.units import MIB
from dryserve.workload.formats import RECORDING
from dryserve.workload.recorded import Line
from dryserve.workload.sessions.recording import read_lines
from dryserve.workload.sessions.records import Records
from dryserve.workload.spec import WorkloadSpec


def is_recording(path: str) -> bool:
    """By its start alone, so that a fault further on is reported by the reader of the right kind."""
    if not os.path.isfile(path):  # a pipe can be read only once
        return False
    with suppress(OSError, EOFError, zlib.error), open(path, "rb") as file:
        head = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(MIB)
        return b'"dryserve_record"' in head
    return False


def recorded_workload(path: str, own: WorkloadSpec | None) -> WorkloadSpec:
    """The scenario's workload may select requests, if it names this file. Its load is never used."""
    if own and own.trace and os.path.realpath(own.trace) == os.path.realpath(path):
        return WorkloadSpec(trace=path, where=own.where, limit=own.limit, chain_turns=own.chain_turns)
    return WorkloadSpec(trace=path)


def recorded_figures(spec: WorkloadSpec, notes: list[str]) -> dict[str, Any]:
    """Under the summary's names."""
    lines = read_lines(Records(spec, RECORDING, ("chain_turns",)))
    if not lines:
        raise InputError(f"{spec.trace}: no recorded request was answered. Record some traffic first.")
    ttfts = [line.ttft_ms for line in lines if line.ttft_ms is not None]
    if len(ttfts) < len(lines):
        notes.append(
            f"{len(lines) - len(ttfts):,} of {len(lines):,} requests were not streamed, so their TTFT and TPOT are "
            "predicted but not measured."
        )
    return {
        **_spread("ttft", ttfts),
        **_spread("tpot", [line.tpot_ms for line in lines if line.tpot_ms is not None]),
        "mean_e2e_latency_ms": sum(line.e2e_ms for line in lines) / len(lines),
        "output_throughput": _throughput(lines),
    }


def _spread(name: str, values: list[float]) -> dict[str, float]:
    if not values:
        return {}
    import numpy as np  # which `compare` needs for nothing else

    figures = {"mean": np.mean(values), "median": np.median(values), "p99": np.percentile(values, 99)}
    return {f"{kind}_{name}_ms": float(value) for kind, value in figures.items()}


def _throughput(lines: list[Line]) -> float:
    seconds = max(line.time + line.e2e_ms / 1e3 for line in lines) - lines[0].time
    return sum(line.output_tokens for line in lines) / seconds if seconds else 0.0
