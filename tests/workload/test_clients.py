from collections import Counter

import msgspec
import pytest
from workload.support import load, rows, write, write_jsonl

from dryserve.errors import InputError

SYNTHETIC = {"requests": 3000, "input_tokens": {"min": 9, "max": 99}, "output_tokens": 5, "rate": 7}
LOG = {"columns": {"input": "in", "output": "out"}, "rate": 1}


def clients(requests):
    return [(request.priority, request.routing_key, request.patience_ns, request.cancels) for request in requests]


def log(folder, text, columns, **keys):
    return load(write(folder, text), **LOG | {"columns": LOG["columns"] | columns} | keys)


def test_clients_are_plain_by_default():
    assert set(clients(load(**SYNTHETIC))) == {(0, "", 0, False)}


def test_fixed_priority_and_timeout():
    assert set(clients(load(**SYNTHETIC, priority=-3, timeout_s=1.5))) == {(-3, "", 1_500_000_000, False)}


def test_priorities_are_uniform_and_shift_no_other_draw():
    cancel = {"share": 0.5, "within_s": 1}
    requests, plain = load(**SYNTHETIC, cancel=cancel, priority={"min": -1, "max": 1}), load(**SYNTHETIC, cancel=cancel)
    counts = Counter(request.priority for request in requests)
    assert sorted(counts) == [-1, 0, 1] and min(counts.values()) > 900
    assert rows(requests) == rows(load(**SYNTHETIC))
    assert [request.patience_ns for request in requests] == [request.patience_ns for request in plain]


def test_the_earlier_of_cancel_and_timeout_counts():
    cancel = {"share": 0.4, "within_s": 2}
    alone, both = load(**SYNTHETIC, cancel=cancel), load(**SYNTHETIC, cancel=cancel, timeout_s=1)
    assert sum(request.cancels for request in alone) == pytest.approx(1200, abs=90)
    assert sum(request.cancels for request in both) == pytest.approx(600, abs=70)
    for first, second in zip(alone, both, strict=True):
        assert first.cancels == (0 < first.patience_ns <= 2e9)
        expected = (first.patience_ns, True) if 0 < first.patience_ns < 1e9 else (1e9, False)
        assert (second.patience_ns, second.cancels) == expected


def test_a_prefix_group_has_one_routing_key():
    requests = load(**SYNTHETIC, shared_prefix={"groups": 4, "tokens": 8})
    assert len({(request.routing_key, request.text.parent) for request in requests}) == 4
    assert len({request.routing_key for request in requests}) == 4


def test_columns(tmp_path):
    text = "in,out,p,key,wait,chat\n9,1,-2,a,0.5,s\n9,1,,,,s\n9,1,7.0,,250ms,\n9,1,+1,b,9,\n"
    columns = {"priority": "p", "routing_key": "key", "timeout": "wait", "session": "chat"}
    assert clients(log(tmp_path, text, columns, timeout_s=2, shared_prefix={"tokens": 4})) == [
        (-2, "a", 500_000_000, False),
        (0, "s", 2_000_000_000, False),
        (7, "prefix-0", 250_000_000, False),
        (1, "b", 2_000_000_000, False),
    ]


def test_a_timeout_takes_its_unit_from_its_name(tmp_path):
    [request] = log(tmp_path, "in;out;timeout_ms\n9;1;2,5\n", {"timeout": "timeout_ms"})
    assert request.patience_ns == 2_500_000


def test_autobench_routing_keys(tmp_path):
    trace = write_jsonl(tmp_path, [{"prompt": "Hello"}, {"prompt": "Bye", "routing_key": "k"}])
    assert [request.routing_key for request in load(trace, rate=1)] == ["", "k"]


@pytest.mark.parametrize(
    ("role", "cell"),
    [("priority", "high"), ("priority", "1.5"), ("priority", "--1"), ("priority", "1e30")]
    + [("timeout", cell) for cell in ("-1", "soon", "inf", "1e15")],
)
def test_bad_cells_name_their_line(tmp_path, role, cell):
    with pytest.raises(InputError, match=r"3.* x is"):
        log(tmp_path, f"in,out,x\n9,1,1\n9,1,{cell}\n", {role: "x"})


@pytest.mark.parametrize(
    "keys",
    [
        {"priority": {"min": 2, "max": 1}},
        {"priority": 1 << 70},
        {"timeout_s": 0},
        {"timeout_s": float("inf")},
        {"cancel": {"share": 10, "within_s": 1}},
        {"cancel": {"share": 0.1}},
    ],
)
def test_bad_keys(keys):
    with pytest.raises(msgspec.ValidationError):
        load(**SYNTHETIC, **keys)
