"""How often a trace is read, and what is kept of it."""

import json
import os
import tracemalloc

import pytest
from workload.samples import SAMPLES, lines, recorded
from workload.support import calls, load, opened, rows, write

from dryserve.errors import InputError
from dryserve.workload import files
from dryserve.workload.open import open_workload
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import Kept

VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n0,5,1\n2,7,1\n"


def old_file(folder, text):
    os.utime(path := write(folder, text), (10**9, 10**9))
    return path


@pytest.fixture
def reads(monkeypatch):
    found = []
    monkeypatch.setattr(files, "open", lambda path, mode: found.append(path) or open(path, mode), raising=False)  # noqa: SIM115
    return found


@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.startswith(("prompts", "metrics"))])
def test_a_remembered_trace_replays_as_it_did_at_first(tmp_path, name):
    read, text = SAMPLES[name]
    path = old_file(tmp_path, text.replace(', "pictures"', ', "ignored"'))
    assert read(path) == read(path)


def test_another_pace_or_seed_does_not_read_the_rows_again(tmp_path, reads):
    path = old_file(tmp_path, VIDUR)
    opened(path)
    reads.clear()
    assert rows(load(path, speedup=2, seed=1)) == [(0, 5, 1), (10**9, 7, 1)]
    assert len(reads) == 1  # for its first bytes
    assert rows(load(path, limit=1)) == [(0, 5, 1)]


def test_a_changed_file_is_read_again(tmp_path):
    opened(old_file(tmp_path, VIDUR))
    assert rows(load(write(tmp_path, VIDUR.replace("5", "6"))))[0] == (0, 6, 1)
    assert rows(load(write(tmp_path, VIDUR.replace("5", "4"))))[0] == (0, 4, 1)


def test_each_deployment_judges_adapters_for_itself(tmp_path):
    path = old_file(tmp_path, "arrived_at,num_prefill_tokens,num_decode_tokens,adapter\n0,5,1,sql\n")
    opened(path)
    with pytest.raises(InputError, match="--enable-lora"):
        open_workload(WorkloadSpec(trace=str(path)), 0, 0, Support(lora=False))


@pytest.mark.parametrize(("room", "passes"), [(5, 1), (4, 3)])
def test_only_what_fits_is_kept(room, passes):
    begun = []
    kept = Kept(lambda: begun.append(1) or iter(range(5)), lambda _: 1, room)
    assert ([list(kept) for _ in range(3)], len(begun)) == ([[0, 1, 2, 3, 4]] * 3, passes)


def test_the_repeated_history_of_recorded_turns_takes_no_memory(tmp_path):
    turns = 400  # which repeat 80,000 parts, with 3 MB of hashes
    records = (recorded(turn, [300] * turn, "abcde" * turn, parent=turn - 1) for turn in range(1, turns + 1))
    path = write(tmp_path, lines(*records))
    opened(path, limit=1)  # for the imports
    tracemalloc.start()
    try:
        workload = opened(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(calls(workload.take()[0])) == turns
    assert peak < 3_000_000


def test_a_recorded_line_that_is_torn_after_a_picture_is_skipped(tmp_path):
    whole, torn = recorded(1, [9], "a"), recorded(2, [9], "b", pictures=[{"hash": "h", "part": 0}])
    assert len(load(write(tmp_path, lines(whole) + json.dumps(torn)[:-2]))) == 1
    assert len(load(write(tmp_path, lines(whole) + json.dumps(torn)))) == 2
