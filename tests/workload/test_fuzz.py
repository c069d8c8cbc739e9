"""A damaged file gives a result or an InputError, and nothing else."""

import gzip
import json
import os
import re
from contextlib import closing, suppress
from io import BytesIO
from random import Random
from types import SimpleNamespace

import polars as pl
import pytest
from workload.samples import SAMPLES, trace

from dryserve.errors import InputError
from dryserve.workload.files import parquet
from dryserve.workload.preplayed import Played, Preplay, write_preplay

ROUNDS = int(os.environ.get("DRYSERVE_FUZZ_ROUNDS", 150))
WORD = re.compile(rb'"[^"\n]*"|[\w.+:-]+|\[[^][]*\]|\{[^{}]*\}')
NUMBERS = [0, 1, -1, 0.5, 64, 10**9, 10**9 + 1, 2**63, 10**30, 10**400, 1e18, -1e18, 1e300, 1e-300]
TEXTS = ["", " ", "nan", "inf", "1e999", "\u00b2", "\u0663", "9" * 5000, "0001-01-01T00:00:00+23:59", "\ud800", "1x1@0"]
VALUES = [json.dumps(one).encode() for one in (*NUMBERS, *TEXTS, None, True, [], {}, [[]], [None], [{}], {"a": [1]})]
VALUES += [text.encode(errors="replace") for text in TEXTS] + [
    b"[" * 900 + b"]" * 900,
    b'{"a":' * 400 + b"1" + b"}" * 400,
]


def mutated(data, random):
    for _ in range(random.choice((1, 1, 2, 3))):
        at, kind, words = (
            random.randint(0, len(data)),
            random.randrange(10),
            list(WORD.finditer(data, random.randrange(9))),
        )
        if kind < 7 and words:
            word = WORD.search(data, random.choice((at, random.choice(words).start()))) or words[0]
            new = random.choice(VALUES) if kind < 5 else random.choice(words)[0]
            data = data[: word.start()] + new + data[word.end() :]
        elif kind == 7:
            rows = data.splitlines(keepends=True)
            data = b"".join(random.choices(rows, k=len(rows)))
        else:
            data = data[:at] + random.randbytes(random.randrange(2)) + data[at + random.choice((0, 1, 1, 9, 999)) :]
    return data


def values_swapped(record, random):
    """It stays valid JSON, so it gets past the decoder."""
    if not isinstance(record, list | dict) or not record or random.random() < 0.1:
        return json.loads(
            random.choice(
                [one for one in VALUES[:-2] if one.startswith((b'"', b"[", b"{"))] + VALUES[:14] * 2 + [b"null"]
            )
        )
    key = random.choice(list(record) if isinstance(record, dict) else range(len(record)))
    record[key] = values_swapped(record[key], random)
    return record


def survives(read, path, damage):
    clean = path.read_bytes()
    assert read(path)
    for seed in range(ROUNDS):
        path.write_bytes(data := damage(clean, Random(seed)))
        try:
            with suppress(InputError):
                read(path)
        except Exception as error:
            error.add_note(f"seed {seed}: {data[:2000]}")
            raise


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_text(tmp_path, name):
    read, text = SAMPLES[name]
    (tmp_path / name).write_bytes(text.encode())
    survives(read, tmp_path / name, mutated)


@pytest.mark.parametrize("name", [name for name in SAMPLES if ".json" in name])
def test_json_with_wrong_values(tmp_path, name):
    def damage(data, random):
        records = [json.loads(line) for line in (data.splitlines() if name.endswith("l") else [data])]
        for _ in range(random.choice((1, 2))):
            at = random.randrange(len(records))
            records[at] = values_swapped(records[at], random)
        return "\n".join(map(json.dumps, records)).encode()

    read, text = SAMPLES[name]
    (tmp_path / name).write_bytes(text.encode())
    survives(read, tmp_path / name, damage)


def flipped(data, random):
    at = random.randrange(len(data))
    return data[:at] + random.randbytes(1) + data[at + 1 :]


def test_a_damaged_preplay_file(tmp_path):
    keys = {"input_tokens": 2, "output_tokens": 2, "max_tokens": 2, "stop": "stop", "choices": bytes([0, 1] * 3)}
    requests = [Played(**keys, arrival_ns=0), Played(**keys, arrival_ns=5, shared=1)]
    write_preplay(str(tmp_path / "file"), Preplay(layers=1, experts=4, active=2, requests=requests))
    survives(trace(), tmp_path / "file", flipped)


def test_a_damaged_gzip_file(tmp_path):
    read, text = SAMPLES["azure.csv"]
    (tmp_path / "file").write_bytes(gzip.compress(text.encode(), mtime=0))
    survives(read, tmp_path / "file", flipped)


@pytest.fixture
def one_decoder(monkeypatch):
    """A process for each round would take a minute."""
    with closing(parquet.ParquetReader()) as reader:
        shared = SimpleNamespace(pages=lambda *job: list(reader.pages(*job)), close=lambda: None)
        monkeypatch.setattr(parquet, "ParquetReader", lambda: shared)
        yield


def test_parquet_columns_of_any_type(tmp_path, one_decoder):
    def damage(_, random):
        name, kind = random.choice(table.columns), random.choice(kinds)
        changed = pl.lit(random.choice((0, -1, 7, 10**9, 2**62, None)), pl.Int64).cast(kind, strict=False)
        table.with_columns(changed.alias(name)).write_parquet(file := BytesIO())
        return file.getvalue()

    kinds = [pl.Float32, pl.Boolean, pl.String, pl.Binary, pl.Date, pl.Time, pl.Datetime("ms"), pl.Duration("ms")]
    kinds += [pl.Decimal(38, 2), pl.UInt64]
    read, text = SAMPLES["gateway.csv"]
    table = pl.read_csv(text.encode(), try_parse_dates=True)
    table.write_parquet(tmp_path / "file")
    survives(read, tmp_path / "file", damage)
