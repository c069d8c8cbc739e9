import gzip
import json
from datetime import datetime, timedelta
from random import Random

import polars as pl
import pytest
from workload.support import drain, hits, load, opened, rows, write, write_jsonl

from dryserve.errors import InputError
from dryserve.workload.reader import Reader
from dryserve.workload.replay import Replay
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import RowSurvey

COLUMNS = {"arrival": "t", "input": "in", "output": "out"}
LOG = {"columns": COLUMNS, "time_unit": "s"}
CLEAN = "t,in,out\n1.5,1200,6\n2,7,8\n"
EXPECTED = [(0, 1200, 6), (500_000_000, 7, 8)]
RECORDS = [{"t": 1.5, "in": 1200, "out": 6}, {"t": 2, "in": 7, "out": 8}]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        'Gateway export, Monday\n\n T , In ,OUT,\n\n1.5, "1,200",6.0\n,,,\n2,7,8e0,\n',
        CLEAN.replace("out", "out,,"),
        't,in,out,note\n1.5,1200,6,"\n{""a"": 1}"\n2,7,8,\n',
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
        '{"T": "1.5", "in": "1200", "out": 6.0}\n{"t": 2, "In": 7, "out": 8}',
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, pack):
    assert rows(load(write(tmp_path, pack(text.encode())), **LOG)) == EXPECTED


@pytest.mark.parametrize("day", ["2025-02-03", "2025/2/3", "03.02.2025", "3 Feb 2025", "FEBRUARY 3, 2025"])
def test_spellings_of_a_date(tmp_path, day):
    path = write(tmp_path, f't,in,out\n2025-02-03T09:00:00,1200,6\n"{day} 9:00:00.5",7,8\n')
    assert rows(load(path, columns=COLUMNS)) == EXPECTED


def test_letter_case_does_not_split_a_class(tmp_path):
    path = write(tmp_path, "t,in,out,tier\n0,1,1,PAID\n1,1,1,Free\n2,1,1,paid\n3,1,1,free\n")
    requests = load(path, time_unit="s", columns=COLUMNS | {"class": "tier"}, classes={"Paid": {"priority": 5}})
    assert [(request.group, request.priority) for request in requests] == [(0, 5), (1, 0)] * 2


def test_columns_may_be_written_either_way_round(tmp_path):
    columns = {"t": "arrival", "in": "input_tokens", "out": "output"}
    assert rows(load(write(tmp_path, CLEAN), columns=columns, time_unit="s")) == EXPECTED


def test_a_folder_is_one_trace(tmp_path):
    write(tmp_path, "t,in,out\n2,7,8\n", "a.csv")
    write(tmp_path, gzip.compress(b"out,in,t\n6,1200,1.5\n"), "b.csv.gz")
    write(tmp_path, "Notes", "README.md")
    requests = load(tmp_path, **LOG)
    assert (rows(requests), [request.index for request in requests]) == (EXPECTED, [1, 0])


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_parquet_keeps_nanoseconds_durations_and_nesting(tmp_path, zone):
    table = pl.DataFrame(
        {
            "done": [datetime(2025, 1, 1), datetime(2025, 1, 1, 0, 0, 2)],
            "took": [timedelta(seconds=1), timedelta(seconds=1.5)],
            "prompt": ["never", "read"],
            "usage": [{"in": 1200, "out": 6}, {"in": 7, "out": 8}],
        }
    )
    done = (pl.col("done").cast(pl.Datetime("ns")).cast(pl.Int64) + pl.Series([0, 3])).cast(pl.Datetime("ns", zone))
    table.with_columns(done).write_parquet(tmp_path / "log")
    columns = {"end": "done", "duration": "took", "input": "usage.in", "output": "usage.out"}
    assert rows(load(tmp_path / "log", columns=columns)) == [(0, 1200, 6), (1_500_000_003, 7, 8)]


def test_nested_names_cached_tokens_caps_and_where(tmp_path):
    def call(time, status, prompt, **more):
        return {"ts_ms": time, "http.info": {"status": status}, "usage": {"prompt": prompt, "answer": 50, **more}}

    calls = [call(0, 200, 100), call(1, 500, None), call(2, 201, 300, details={"cached": 64}, cap=20)]
    columns = {"arrival": "ts_ms", "input": "usage.prompt", "output": "usage.answer", "cached": "usage.details.cached"}
    where = {"http.info.status": [200, 201]}
    requests = load(write_jsonl(tmp_path, calls), columns=columns, where=where, max_tokens="usage.cap")
    assert rows(requests) == [(0, 100, 50), (2_000_000, 300, 20)]
    assert [(request.index, request.max_tokens) for request in requests] == [(0, 50), (1, 20)]
    assert hits(requests) == [0, 64]


@pytest.mark.parametrize(
    ("unit", "first", "second"),
    [
        ("s", "1735689600.000000001", "1767225600.000000124"),
        ("ms", "1735689600000.000001", "1767225600000.000124"),
        ("us", "0", "31536000000000.123"),
        ("ns", "1735689600000000001", "1767225600000000124"),
    ],
)
@pytest.mark.parametrize("form", ["t,in,out\n%s,1,1\n%s,1,1", '{"t":%s,"in":1,"out":1}\n' * 2])
def test_a_year_of_epoch_time_is_exact(tmp_path, unit, first, second, form):
    requests = load(write(tmp_path, form % (first, second)), columns=COLUMNS, time_unit=unit)
    assert requests[1].arrival_ns == 365 * 86_400 * 10**9 + 123


def test_end_and_duration_each_have_their_unit(tmp_path):
    path = write(tmp_path, "end,latencyMs,in,out\n10,500,7,8\n12,3000,1200,6\n")
    columns = {"end": "end", "duration": "latencyMs", "input": "in", "output": "out"}
    assert rows(load(path, columns=columns, time_unit="s")) == EXPECTED


def test_speedup_limit_cap_and_eos(tmp_path):
    path = write(tmp_path, CLEAN + "broken,,\n")
    workload = opened(path, **LOG, speedup=2.5, limit=2, max_tokens=7, ignore_eos=True)
    requests = drain(workload)
    assert rows(requests) == [(0, 1200, 6), (200_000_000, 7, 7)]
    assert [request.max_tokens for request in requests] == [7, 7]
    assert workload.ignore_eos


def test_a_rate_replaces_the_times_and_a_shared_prefix_adds_reuse(tmp_path):
    workload = opened(write(tmp_path, CLEAN), columns=COLUMNS, rate=10, burstiness="inf", shared_prefix={"tokens": 5})
    requests = drain(workload)
    assert (requests[1].arrival_ns, hits(requests), workload.knows_prefixes) == (100_000_000, [0, 5], True)


def replay(path, unit, kept_cells):
    spec = WorkloadSpec(trace=str(path), columns=COLUMNS, time_unit=unit)
    return Replay(spec, 0, RowSurvey(Reader(spec, Support()), kept_cells), 0, Support())


@pytest.mark.parametrize("jitter", [0, 3, 3000, 10**6])
@pytest.mark.parametrize("kept_cells", [0, 10**6])
def test_rows_are_sorted_stably_whether_kept_or_streamed(tmp_path, jitter, kept_cells):
    random = Random(jitter)
    times = [at // 3 + random.randint(0, jitter) for at in range(9000)]
    path = write(tmp_path, "t,in,out\n" + "".join(f"{time},{at + 1},1\n" for at, time in enumerate(times)))
    requests = drain(replay(path, "ns", kept_cells))
    first = min(times)
    assert [(r.arrival_ns, r.index) for r in requests] == sorted((time - first, at) for at, time in enumerate(times))
    assert all(request.input_tokens == request.index + 1 for request in requests)


def test_a_nearly_ordered_log_is_not_held_in_memory(tmp_path):
    path = write(tmp_path, "t,in,out\n" + "".join(f"{at + 50 * (at % 2)},1,1\n" for at in range(20_000)))
    workload = replay(path, "s", 0)
    while workload.take():
        assert len(workload.waiting) < 4500


def test_rows_appended_during_the_run_are_left_out(tmp_path):
    path = write(tmp_path, CLEAN)
    workload = replay(path, "s", 0)
    write(tmp_path, CLEAN + "3,1,1\n")
    assert rows(drain(workload)) == EXPECTED


GOOD = '{"t": 1, "in": 1, "out": 1}\n'


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (CLEAN + "\n3,-1,1\n", {}, "line 5: in is '-1'"),
        (CLEAN + "3,1.5,1\n", {}, "line 4: in is '1.5'"),
        (CLEAN + "3,1.000,1\n", {}, "line 4: in is '1.000'"),
        (CLEAN + "3,1,99999999999999999999\n", {}, "line 4: out"),
        (CLEAN + "3,1,\n", {}, "line 4: out is missing"),
        (CLEAN + "3,1\n", {}, "line 4: 2 cells"),
        (CLEAN + "nan,1,1\n", {}, "line 4: t is 'nan'"),
        (CLEAN + '3,1,"1\n', {}, "line 4: not valid CSV"),
        (CLEAN + "1e12,1,1\n", {}, "over 100 years"),
        ('t,in,out,note\n1,1,1,"two\nlines"\nx,1,1,\n', {}, "line 4: t is 'x'"),
        pytest.param(GOOD * 20_000 + "\n{oops\n", {}, "line 20002: not a JSON object", id="late"),
        (GOOD + "[1]\n", {}, "line 2: not a JSON object"),
        (GOOD + '{"t": 1, "in": true, "out": 1}', {}, "line 2: in is 'True'"),
        pytest.param(GOOD + '{"t":' + "[" * 100_000, {}, "line 2: not a JSON object", id="deep"),
        ("[\n" + GOOD + GOOD + "]", {}, "line 3: not a JSON array"),
        ("# exported\n" + GOOD, {}, "'# exported' stands above the JSON"),
        ("```json\n" + json.dumps(RECORDS, indent=2) + "\n```", {}, "'```json' stands above the JSON"),
        ("```csv\n" + CLEAN + "```", {}, "line 5: 1 cells, the first '```'"),
        (GOOD + '{"t": NaN}', {}, "line 2: not a JSON object .* at 'NaN"),
        (CLEAN + '"1,204.5",1,1', {}, "line 4: .*no thousands separators"),
        (CLEAN, {"time_unit": None}, "unit of t .* is ambiguous"),
        ("t,in,out\n2025-01-01 00:00:00,1,1", {}, "remove workload.time_unit"),
        ("t,in,out\n01/02/2025 00:00:00,1,1", {}, "line 2: .*year first"),
        (CLEAN, {"columns": None}, "columns are 't', 'in', 'out'.*workload.columns"),
        (CLEAN, {"columns": COLUMNS | {"output": "outs"}}, "Did you mean out"),
        (GOOD, {"columns": COLUMNS | {"session": "user"}}, "columns.session names 'user'"),
        (CLEAN, {"columns": COLUMNS | {"cached": "out"}}, r"line 3: out \(8\) is above in \(7\)"),
        (CLEAN, {"columns": COLUMNS | {"cached": "out"}, "shared_prefix": {"tokens": 1}}, "remove workload.shared"),
        (CLEAN, {"where": {"in": 3}}, "no row matches"),
        (CLEAN, {"where": {"model": "x"}}, "where names 'model'"),
        (CLEAN, {"block_size": 16}, "no hash ids"),
        ("t,in,in,out\n1,1,1,1", {}, "2 columns named in"),
        ("", {}, "no requests"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.encode() + b"3,1,\xe9\n", {}, "line 4: not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], {}, "cut short"),
        (b"PAR1 and nothing more", {}, "not a readable Parquet"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, text, keys, message):
    path = write(tmp_path, text)
    with pytest.raises(InputError, match=message) as caught:
        opened(path, **LOG | keys)
    assert str(path) in str(caught.value)


def test_missing_empty_and_mixed_folders(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        opened(tmp_path / "absent")
    with pytest.raises(InputError, match="no trace files"):
        opened(tmp_path)
    write(tmp_path, "arrived_at,num_prefill_tokens,num_decode_tokens\n0,1,1", "a")
    write(tmp_path, "Timestamp,Request tokens,Response tokens\n0,1,1", "b")
    with pytest.raises(InputError, match="differ"):
        opened(tmp_path)
