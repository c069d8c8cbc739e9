"""vLLM's own scheduler on the simulated GPU."""

import csv
import gzip
import json

import pytest
from msgspec import json as fast_json
from msgspec import structs
from real.cases import MODEL

from dryserve.deployment.deploy import deploy
from dryserve.deployment.real import real_setup
from dryserve.engines.base import Listener
from dryserve.engines.real.worker import vllm_plugin
from dryserve.engines.real.worker.protocol import Call, Cancel, End, Failure, Go, Launch, Parked, Price
from dryserve.report.verdict import format_verdict
from dryserve.scenario.load import load_scenario
from dryserve.scenario.schema import Tiers
from dryserve.simulation import run
from dryserve.units import NS
from dryserve.verification import verify

STEP_TIME = {"base_us": 6000, "token_us": 25, "context_us": 0.05}


class Steps(Listener):
    def __init__(self):
        super().__init__(True)
        self.steps = []

    def step(self, replica, rank, start, end, rows):
        self.steps.append((start, end, rows))


def scenario(flags="", gpu="h100-sxm", **workload):
    serve = f"vllm serve {MODEL} {flags}"
    return load_scenario({"gpu": gpu, "serve": serve, "step_time": STEP_TIME, "workload": workload})


def converse(launcher, flags, messages):
    """Send these at time 0, bypassing dryserve's own checks. Returns the replica's messages; steps take 1 ps."""
    plain = scenario("--max-model-len 64", requests=1, input_tokens=1, output_tokens=1)
    setup = real_setup(deploy(plain), 0, launcher.folder)
    heard = []
    with launcher.start_replica(structs.replace(setup, flags=flags)) as connection:
        while True:
            message = fast_json.decode(connection.recv_bytes(), type=Launch | Parked | Failure)
            heard.append(message)
            if isinstance(message, Launch):
                connection.send_bytes(fast_json.encode(Price(0, 1, 0, 0)))
            elif isinstance(message, Parked) and len(heard) == 1:
                connection.send_bytes(fast_json.encode(Go(0, 1000, messages)))
            else:
                return heard


def call(id, prompt=20, answer=3):
    return Call(id, 0, [(1000 * id, 1000 * id + prompt)], 1000 * id + prompt, answer, answer, 0, "")


def test_the_plugin_claims_no_platform_unless_dryserve_asks(monkeypatch):
    monkeypatch.delenv(vllm_plugin.SWITCH, raising=False)
    assert vllm_plugin.register() is None
    monkeypatch.setenv(vllm_plugin.SWITCH, "1")
    assert vllm_plugin.register().endswith(".SimulatedPlatform")


@pytest.mark.parametrize("name", ["chunked", "default", "evict", "no-cache", "preempt", "preempt-sync", "sync"])
def test_it_repeats_the_recordings(name, shared, launcher):
    case, heard = shared / "parity" / f"vllm-{name}", Steps()
    loaded = load_scenario(case / "scenario.yaml", {"scheduler": "real"})
    rows = run(loaded, listener=heard, launcher=launcher("vllm")).requests()
    with gzip.open(case / "steps.jsonl.gz") as file:
        recorded = [json.loads(line) for line in file]
    assert heard.steps == [(one["start_ns"] * NS, one["end_ns"] * NS, [*map(tuple, one["batch"])]) for one in recorded]
    with open(case / "expected.csv") as file:
        for row, expected in zip(rows, csv.DictReader(file), strict=True):
            assert row["cached_tokens"] == int(expected["cached_tokens"])
            assert row["preemptions"] == int(expected["preemptions"])
            for latency, moment in (("ttft_ms", "first_token_ns"), ("e2e_ms", "finish_ns")):
                assert row["arrival_s"] * 1e9 + row[latency] * 1e6 == pytest.approx(int(expected[moment]), abs=1000)


def test_a_thousand_mooncake_requests_are_identical_step_by_step(shared, launcher):
    workload = {"trace": str(shared / "traces" / "mooncake_conversation.jsonl"), "limit": 1000}
    loaded = load_scenario({"gpu": "h100-sxm", "serve": f"vllm serve {MODEL}", "workload": workload})
    verdict = verify(loaded, launcher("vllm"))
    assert verdict.difference is None, format_verdict(verdict)
    assert verdict.requests == 1000


@pytest.mark.parametrize(
    ("gpu", "flags", "budget", "seqs"),
    [
        ("l40s", "", 2048, 256),
        ("l40s", "--performance-mode throughput", 4096, 512),
        ("a100-sxm-80gb", "", 2048, 256),
        ("h100-sxm", "", 8192, 1024),
        ("b200", "", 16384, 1024),
    ],
)
def test_vllm_resolves_the_same_defaults_from_the_card(gpu, flags, budget, seqs, launcher):
    burst = scenario(f"--max-model-len 64 {flags}", gpu, requests=seqs + 1, input_tokens=20, output_tokens=5)
    fast, real = Steps(), Steps()
    run(burst, listener=fast)
    run(structs.replace(burst, scheduler="real"), listener=real, launcher=launcher("vllm"))
    assert real.steps == fast.steps
    assert max(len(rows) for _, _, rows in real.steps) == seqs
    assert sum(new for _, new, _ in real.steps[0][2]) == budget


@pytest.mark.parametrize("flags", ["", "--no-async-scheduling", "--stream-interval 3"])
@pytest.mark.parametrize("model", [MODEL, "openai/gpt-oss-20b"])
def test_decodes_that_share_one_price_come_out_the_same(model, flags, launcher):
    # The second model has a window of 128 tokens, which these requests pass.
    lengths = {"min": 20, "max": 160}
    workload = {"requests": 20, "rate": 20, "input_tokens": lengths, "output_tokens": lengths, "timeout_s": 0.8}
    serve = f"vllm serve {model} --max-model-len 512 --num-gpu-blocks-override 4000 {flags}"
    loaded = load_scenario({"gpu": "h100-sxm", "serve": serve, "workload": workload})
    fast, real = run(loaded), run(structs.replace(loaded, scheduler="real"), launcher=launcher("vllm"))
    assert real.requests() == fast.requests()
    assert real.results.gaps.statistics(1e9) == pytest.approx(fast.results.gaps.statistics(1e9))


def test_a_cancel_ends_a_request_at_once_and_an_unknown_one_is_ignored(launcher):
    heard = converse(launcher("vllm"), {}, [call(1), call(2), Cancel(7), Cancel(1)])
    ends = [(event.id, event.status) for message in heard for event in message.events if isinstance(event, End)]
    assert ends == [(1, "cancelled"), (2, "completed")]
    assert [message.rows for message in heard[1:-1]] == [[2, 20, 20], [2, 1, 21], [2, 1, 22]]


def test_with_pipelining_requests_take_turns_to_decode(launcher):
    heard = converse(launcher("vllm"), {"pipeline_parallel_size": 2, "max_num_batched_tokens": 20}, [call(1), call(2)])
    assert [message.rows[::3] for message in heard[1:-1]] == [[1], [2]] * 3


def test_flags_that_vllm_refuses_are_reported_in_its_words(launcher):
    [failure] = converse(launcher("vllm"), {"max_num_seqs": 9, "max_num_batched_tokens": 8}, [])
    assert failure.message.startswith("vLLM refuses these flags")
    assert "max_num_batched_tokens (8)" in failure.message


def test_a_scheduler_that_would_hang_is_reported(launcher):
    heard = converse(launcher("vllm"), {"enable_chunked_prefill": False, "max_num_scheduled_tokens": 8}, [call(1)])
    assert "hangs" in heard[-1].message


class CacheReader:
    def __init__(self):
        self.seen = []

    def route(self, request, replicas):
        self.seen.append(replicas[0].cached_by_tier(request))
        return replicas[0]


@pytest.mark.parametrize("flags", ["", "--no-async-scheduling --no-enable-prefix-caching", "-pp 2"])
def test_the_cpu_tier_gives_the_same_hits_and_times(flags, launcher, tmp_path):
    trace = tmp_path / "trace.jsonl"
    rows = [
        {"timestamp": 150 * at, "input_length": 1000, "output_length": 1 + at % 3, "hash_ids": [first, first + 1]}
        for at, first in enumerate([0, 2, 0, 4, 2, 2, 6, 0, 4, 6])
    ]
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags += " --max-model-len 1024 --num-gpu-blocks-override 80 --kv-offloading-size 0.4"
    fast = structs.replace(scenario(flags, trace=str(trace)), tiers=Tiers(host_gb_s=1))
    our_router, their_router = CacheReader(), CacheReader()
    ours = run(fast, router=our_router)
    theirs = run(structs.replace(fast, scheduler="real"), launcher=launcher("vllm"), router=their_router)
    assert our_router.seen == their_router.seen
    assert any(host for _, host, _ in our_router.seen)
    assert ours.requests() == theirs.requests()
    assert ours.summary["host_hit_rate"] == theirs.summary["host_hit_rate"] > 0.1
