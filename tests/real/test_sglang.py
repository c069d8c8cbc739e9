"""The real SGLang scheduler: its recordings, a public trace, and what its driver adds."""

import csv
import json
from itertools import islice

import pytest
from msgspec import json as messages

from dryserve.engines.real.worker.protocol import Failure, Setup
from dryserve.report.verdict import format_verdict
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run
from dryserve.verification import verify

SERVE = "sglang serve --model-path meta-llama/Llama-3.1-8B-Instruct"
RECORDINGS = "chunked default dfs-weight evict lpm mixed-chunk no-cache no-overlap paged retract"


def scenario(folder, flags, rows, **more):
    """Rows are (arrival in ms, prompt, answer, max_tokens), and steps take 1 ms."""
    trace = folder / "trace.csv"
    trace.write_text("at_ms,in,out,cap\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    workload = {"trace": str(trace), "columns": {"arrival": "at_ms", "input": "in", "output": "out"}}
    workload |= {"max_tokens": "cap", "ignore_eos": more.pop("ignore_eos", False)}
    parts = {"gpu": "h100-sxm", "serve": f"{SERVE} {flags}", "step_time": {"base_us": 1000}, "workload": workload}
    return load_scenario(parts | {"scheduler": "real"} | more)


def assert_identical(scenario, launcher):
    verdict = verify(scenario, launcher("sglang"))
    assert verdict.difference is None, format_verdict(verdict)
    return verdict


@pytest.mark.parametrize("name", RECORDINGS.split())
def test_it_repeats_the_recordings(name, shared, launcher):
    case = shared / "parity" / f"sglang-{name}"
    loaded = load_scenario(case / "scenario.yaml", {"scheduler": "real"})
    requests = run(loaded, launcher=launcher("sglang")).requests()
    recorded = csv.DictReader((case / "expected.csv").read_text().splitlines())
    for ours, theirs in zip(requests, recorded, strict=True):
        assert ours["status"] == "completed"
        assert all(ours[count] == int(theirs[count]) for count in ("cached_tokens", "preemptions"))
        for latency, moment in (("ttft_ms", "first_token_ns"), ("e2e_ms", "finish_ns")):
            assert ours["arrival_s"] * 1e9 + ours[latency] * 1e6 == pytest.approx(int(theirs[moment]), abs=1000)


def test_the_first_mooncake_requests_are_identical_step_by_step(shared, launcher, tmp_path):
    trace = tmp_path / "head.jsonl"
    with open(shared / "traces/mooncake_conversation.jsonl") as lines:
        trace.write_text("".join(islice(lines, 1000)))
    loaded = load_scenario({"gpu": "h100-sxm", "serve": SERVE, "workload": {"trace": str(trace)}})
    assert assert_identical(loaded, launcher).requests == 1000


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_an_answer_ends_before_its_max_tokens(ignore_eos, launcher, tmp_path):
    loaded = scenario(tmp_path, "", [(0, 10, 3, 50)], ignore_eos=ignore_eos)
    (request,) = run(loaded, launcher=launcher("sglang")).requests()
    assert (request["status"], request["output_tokens"], request["e2e_ms"]) == ("completed", 3, 3)


@pytest.mark.parametrize("gpu", ["l4", "l40s", "h100-sxm", "b200"])
def test_sglang_derives_the_same_chunk_size_from_the_card(gpu, launcher, tmp_path):
    assert_identical(scenario(tmp_path, "", [(0, 17_000, 2, 2)], gpu=gpu, kv_tokens=32_000), launcher)


def test_a_request_that_an_empty_pool_cannot_admit_does_not_block_the_queue(launcher, tmp_path):
    # Without a cache, SGLang wants a token to spare beyond the whole answer, which the first request cannot have.
    flags = "--max-total-tokens 100 --disable-radix-cache"
    loaded = scenario(tmp_path, flags, [(0, 50, 48, 48), (0, 10, 2, 2)], ignore_eos=True)
    requests = run(loaded, launcher=launcher("sglang")).requests()
    assert [request["status"] for request in requests] == ["pool-too-small", "completed"]
    assert_identical(loaded, launcher)


def test_flags_that_sglang_refuses_give_its_reason(launcher, tmp_path):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    setup = Setup(str(tmp_path), {"chunked_prefill_size": 50}, "H100", 81_000, 10, 16, 0)
    with launcher("sglang").start_replica(setup) as connection:
        message = messages.decode(connection.recv_bytes(), type=Failure).message
    assert message.startswith("SGLang refuses these flags: chunked_prefill_size must be divisible by page_size")


@pytest.mark.parametrize("policy", ["write_through", "write_through_selective", "write_back"])
def test_hicache_is_identical_with_shared_storage_and_opens_no_backend(policy, tmp_path, launcher):
    """Nothing serves the backend that is named. Each of two replicas gets prompts that only the other has seen."""
    names = "AABBCCDDEEFFGGHHIIJJHHAABB" + "KLKLMNMNOPOPQRQRSTSTLKNM"
    lengths = {"input_length": 1025, "output_length": 4}
    rows = [
        {"timestamp": 40 * at, "hash_ids": [2 * ord(name), 2 * ord(name) + 1, 1000 + at]} | lengths
        for at, name in enumerate(names)
    ]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = "--max-total-tokens 2560 --page-size 4 --enable-hierarchical-cache --hicache-storage-backend mooncake"
    parts = {"gpu": "h100-sxm", "serve": f"{SERVE} {flags} --hicache-write-policy {policy}", "replicas": 2}
    parts |= {"router": "round-robin", "workload": {"trace": str(trace)}}
    assert_identical(load_scenario(parts), launcher)
    fast, real = (
        run(load_scenario(parts | {"scheduler": kind}), launcher=launcher("sglang")).summary
        for kind in ("fast", "real")
    )
    assert fast["storage_hit_rate"] == real["storage_hit_rate"] > 0
    assert fast["host_hit_rate"] == real["host_hit_rate"]
