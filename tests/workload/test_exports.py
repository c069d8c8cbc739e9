"""Logs as spreadsheets, pandas and gateways write them."""

import gzip
from io import BytesIO

import polars as pl
import pytest
from workload.support import hits, load, opened, rows, write, write_jsonl

from dryserve.errors import InputError

COLUMNS = {"arrival": "t", "input": "in", "output": "out"}
EXPECTED = [(0, 1200, 6), (500_000_000, 7, 8)]
LENGTHS = "day,in,out\nMon,10,1\nTue,20,2\nWed,40,4\n"


@pytest.mark.parametrize(
    "time",
    [
        "[03/Feb/2025:10:00:00.5 +0100]",
        "2025-02-03 10:00:00.5 +0100 CET",
        "2025-02-03 09:00:00.5 +0000 UTC",
        "2025-02-03 09:00:00.5 UTC",
        "2025-02-03 04:00:00.5-05",
        "2025-02-03 09:00:00,500",
        "Mon Feb 03 2025 10:00:00.5 GMT+0100 (Central European Standard Time)",
        "Feb 3, 2025 @ 09:00:00.500",
        "Feb 3, 2025, 9:00:00.5\u202fAM",
        "2025-02-03 01:00:00.500000 PM +04:00",
    ],
)
def test_times_of_servers_databases_and_dashboards(tmp_path, time):
    path = write(tmp_path, f't,in,out\n2025-02-03T09:00:00Z,1200,6\n"{time}",7,8\n')
    assert rows(load(path, columns=COLUMNS)) == EXPECTED


@pytest.mark.parametrize("took", ["0 days 00:01:01.500000", "0:01:01.5", "61.5 s", "61500000\u00b5s"])
def test_a_pandas_frame_with_its_index_gaps_and_durations(tmp_path, took):
    text = f",end,took,in,out,user\n0,2025-02-03 09:00:01,1s,1200.0,6.0,<NA>\n1,2025-02-03 09:01:02,{took},7.0,8.0,\n"
    columns = {"end": "end", "duration": "took", "input": "in", "output": "out", "session": "user"}
    requests = load(write(tmp_path, text), columns=columns)
    assert (rows(requests), [request.routing_key for request in requests]) == (EXPECTED, ["", ""])


def test_lists_in_cells_and_an_empty_one(tmp_path):
    text = 'timestamp,input_length,output_length,hash_ids\n0,1024,1,"[1, 2]"\n1,600,1,\n2,1024,1,"[1, 3]"\n'
    assert hits(load(write(tmp_path, text))) == [0, 0, 512]


def test_a_gateway_log_with_failures_and_nested_usage(tmp_path):
    def call(time, prompt, answer, cached):
        usage = {"prompt_tokens": prompt, "completion_tokens": answer, "details": cached and {"cached_tokens": cached}}
        return {"startTime": time, "status": "success", "messages": [{"content": "a\nb"}], "response": {"usage": usage}}

    failed = {"startTime": 1738573200.1, "status": "failure", "response": None}
    path = write_jsonl(tmp_path, [call(1738573200.25, 1200, 6, None), failed, call(1738573200.75, 7, 8, 4)])
    usage = {"input": "prompt_tokens", "output": "completion_tokens", "cached": "details.cached_tokens"}
    columns = {role: f"response.usage.{name}" for role, name in usage.items()} | {"arrival": "startTime"}
    requests = load(path, columns=columns, time_unit="s", where={"status": "success"})
    assert (rows(requests), hits(requests)) == (EXPECTED, [0, 4])


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (LENGTHS + ",70,7\n", {"rate": 1}, "line 5: it holds the totals"),
        (LENGTHS + "Total,70,7\nAverage,23,2\n", {"rate": 1}, "line 5: the row 'Total' sums up"),
        ("t;in;out\n1,73857E+12;1;1\n1,73858E+12;1;1\n", {"time_unit": "ms"}, "line 2: a spreadsheet has rounded t"),
        ("t,in,out\n45691.375,1,1\n", {}, "a spreadsheet's count of days"),
        ("t,in,out\n2025-02-03 09:00:00 PST,1,1\n", {}, "line 2: .* in place of a zone's name"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, text, keys, message):
    columns = {"input": "in", "output": "out"} if "rate" in keys else COLUMNS
    with pytest.raises(InputError, match=message):
        opened(write(tmp_path, text), columns=columns, **keys)


def test_a_log_with_published_names_may_have_another_unit(tmp_path):
    path = write(tmp_path, "timestamp,input_length,output_length\n1738573200,1200,6\n1738573200.5,7,8\n")
    with pytest.raises(InputError, match="Mooncake writes ms, but this looks like a date in s"):
        opened(path)
    assert rows(load(path, time_unit="s")) == EXPECTED


def parquet(**columns):
    pl.DataFrame(columns).write_parquet(file := BytesIO(), compression="uncompressed")
    return file.getvalue()


def test_a_folder_of_parquet_files(tmp_path):
    write(tmp_path, parquet(t=[1.5], **{"in": [1200]}, out=[6]), "part-0")
    write(tmp_path, gzip.compress(parquet(t=[2], **{"in": [7]}, out=[8])), "part-1")
    assert rows(load(tmp_path, columns=COLUMNS, time_unit="s")) == EXPECTED


@pytest.mark.parametrize("end", ["raise BaseException('panic')", "os.kill(os.getpid(), 9)"])
def test_a_parquet_decoder_that_panics_or_dies_gives_one_error(tmp_path, monkeypatch, capfd, end):
    path = write(tmp_path, parquet(t=[1]))
    write(tmp_path, f"import os\nos.write(2, b'thread panicked')\n{end}", "polars.py")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"not a readable Parquet file \(it is damaged"):
        opened(path)
    assert capfd.readouterr() == ("", "")
