import subprocess
import sys
from itertools import pairwise
from statistics import mean, median, pstdev

import msgspec
import pytest
from workload.support import hits, load, mooncake, opened, rows, write_jsonl

from dryserve.errors import InputError

FIXED = {"requests": 5000, "input_tokens": 100, "output_tokens": 10}
VARIED = {"requests": 5000, "input_tokens": {"median": 500, "sigma": 0.8}, "output_tokens": {"min": 3, "max": 6}}


def test_lengths_follow_their_distributions():
    requests = load(**VARIED)
    inputs = sorted(request.input_tokens for request in requests)
    assert [request.index for request in requests] == list(range(5000))
    assert median(inputs) == pytest.approx(500, rel=0.05)
    assert inputs[round(0.8413 * 5000)] == pytest.approx(500 * 2.2255, rel=0.06)  # One sigma up.
    assert {request.output_tokens for request in requests} == {3, 4, 5, 6}


@pytest.mark.parametrize(("burstiness", "variation"), [(None, 1), (0.25, 2), (4, 0.5), ("inf", 0)])
def test_gaps_are_gamma_with_the_given_rate(burstiness, variation):
    times = [request.arrival_ns for request in load(**FIXED, rate=20, burstiness=burstiness)]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times[0] == 0
    assert min(gaps) >= 0
    assert mean(gaps) == pytest.approx(50e6, rel=0.005)
    assert pstdev(gaps) / mean(gaps) == pytest.approx(variation, rel=0.08, abs=1e-6)


@pytest.mark.parametrize("keys", [{}, {"rate": "inf"}, {"rate": float("inf")}, {"concurrency": 8}])
def test_without_a_finite_rate_all_arrive_at_once(keys):
    assert {request.arrival_ns for request in load(**FIXED, **keys)} == {0}
    assert opened(**FIXED, **keys).concurrency == keys.get("concurrency", 0)


def test_each_purpose_has_its_own_stream():
    base = rows(load(**VARIED, rate=5))
    other = rows(load(**VARIED, rate=50, burstiness=0.3, shared_prefix={"groups": 3, "tokens": 9}))
    assert [row[1:] for row in base] == [row[1:] for row in other]
    assert [row[0] for row in base] == [row[0] for row in rows(load(**FIXED, rate=5))]
    assert base != rows(load(**VARIED, rate=5, seed=1))


def test_a_seed_gives_the_same_requests_compiled_or_not():
    assert rows(load(**VARIED, rate=5, seed=7))[-1] == (999683366622, 405, 5)


def test_only_a_groups_first_request_misses_the_prefix():
    found = hits(load(**FIXED, shared_prefix={"groups": 7, "tokens": 60}))
    assert (found.count(0), found.count(60)) == (7, 4993)
    assert not any(hits(load(**FIXED)))
    assert opened(**FIXED).knows_prefixes


def test_a_prompt_shorter_than_the_prefix_keeps_its_answer_to_itself():
    requests = load(**VARIED, shared_prefix={"tokens": 400})
    assert all(request.text.start == min(400, request.input_tokens) for request in requests)


def test_max_tokens_caps_the_answer():
    assert {(r.output_tokens, r.max_tokens) for r in load(**VARIED, max_tokens=4)} == {(3, 4), (4, 4)}
    assert all(request.max_tokens == request.output_tokens for request in load(**VARIED))


def test_synthetic_requests_ignore_eos_by_default():
    assert opened(**FIXED).ignore_eos
    assert not opened(**FIXED, ignore_eos=False).ignore_eos


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"requests": 5}, "input_tokens, output_tokens"),
        (FIXED | {"rate": 0}, "rate"),
        (FIXED | {"rate": float("nan")}, "rate"),
        (FIXED | {"rate": 1, "concurrency": 2}, "not both"),
        (FIXED | {"burstiness": 2}, "finite rate"),
        (FIXED | {"speedup": 2}, "only to a trace"),
        (FIXED | {"max_tokens": "cap"}, "only with a trace"),
        (FIXED | {"input_tokens": {"min": 5, "max": 4}}, "above max"),
        (FIXED | {"input_tokens": {"min": 5, "sigma": 1}}, "median, sigma"),
        (FIXED | {"shared_prefix": {"tokens": 101}}, "includes the shared prefix"),
        ({"trace": "t", "requests": 5}, "use limit"),
        ({"trace": "t", "rate": 5, "speedup": 2}, "no effect"),
        ({"trace": "t", "columns": {"arival": "t"}}, "Did you mean arrival"),
        ({"trace": "t", "columns": {"end": "t"}}, "both end and duration"),
    ],
)
def test_keys_that_would_be_ignored_or_cannot_hold_are_errors(keys, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        opened(**keys)


def test_a_rate_too_low_for_the_clock_is_refused():
    with pytest.raises(InputError, match="raise the rate"):
        opened(**FIXED, rate=1e-300)


def test_synthetic_and_jsonl_workloads_import_nothing_heavy(tmp_path):
    path = write_jsonl(tmp_path, [mooncake(0, 600, [1, 2])])
    code = (
        "import sys; from dryserve.workload.open import open_workload, WorkloadSpec as S\n"
        f"open_workload(S(trace={str(path)!r}), 0).take(); open_workload(S(**{FIXED}), 0).take()\n"
        "print({'numpy', 'polars', 'gzip', 'csv', 'difflib'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
