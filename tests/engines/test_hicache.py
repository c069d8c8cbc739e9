"""HiCache in the fast scheduler. A step takes 1 ms, and the pool holds one prompt of 100 tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from rig import Rig as PlainRig
from rig import call, calls, sglang, sglang_settings, step_times

from dryserve.cache.storage import Storage
from dryserve.deployment.deploy import deploy
from dryserve.engines.sglang.settings import HiCacheSettings
from dryserve.errors import InputError
from dryserve.metrics.rows import request_rows
from dryserve.scenario.load import load_scenario
from dryserve.simulation import run
from dryserve.units import MS, US
from dryserve.workload.request import Request, Run

SERVE = "sglang serve --model-path meta-llama/Llama-3.1-8B-Instruct"
HOST = "--enable-hierarchical-cache"
STORAGE = f"{HOST} --hicache-storage-backend mooncake"
CONFIG = "--hicache-storage-backend-extra-config"


def tier_rows(results):
    hits = [{"host_tokens": results.table[at + 11], "storage_tokens": results.table[at + 12]} for at in results.order()]
    return [row | more for row, more in zip(request_rows(results), hits, strict=True)]


class Rig(PlainRig):
    def __init__(self, *args):
        super().__init__(*args)
        self.rows = tier_rows(self.results)


def tiered(tiers, **settings):
    hicache = HiCacheSettings(**{"host_tokens": 400, "prefetch_threshold": 10} | tiers)
    return sglang(**{"max_total_tokens": 120, "disable_overlap_schedule": True, "hicache": hicache} | settings)


def prompts(names, every_ms=100):
    """A letter stands for 100 tokens, which a request follows with one of its own."""
    texts = {name: Run() for name in names}
    return [call(at * every_ms, 101, 1, (texts[name], 100)) for at, name in enumerate(names)], texts


def assert_nothing_is_held(engine, settings):
    cache = engine.host
    assert cache.free + cache.evictable == engine.capacity
    nodes, on_host = [cache.root], 0
    for node in nodes:
        nodes += [*(node.children or {}).values(), *(node.demoted or {}).values()]
        assert (node.locks, node.holds, node.loading) == (node is cache.root, 0, False)
        on_host += node.backed * (node.end - node.start)
    prefetcher = engine._prefetcher
    unseen = prefetcher._unused + sum(read.hit - read.arrived for read in prefetcher._reads) if prefetcher else 0
    assert cache.host_free >= 0
    assert cache.host_free + on_host + unseen == settings.hicache.host_tokens


def test_a_b_a_on_a_pool_that_fits_one_prompt_hits_the_host():
    settings = tiered({})
    rig = Rig(settings, prompts("ABA")[0])
    assert rig.column("cached_tokens") == rig.column("host_tokens") == [0, 0, 100]
    assert rig.batches()[-1] == [(2, 1, 101)]
    assert_nothing_is_held(rig.engine, settings)


@pytest.mark.parametrize(("us_a_token", "layers", "ttft_ms"), [(40, 1, 5), (40, 4, 4.25), (4, 4, 1.1)])
def test_a_load_overlaps_the_step_layer_by_layer(us_a_token, layers, ttft_ms):
    rig = Rig(tiered({"host_time": float(us_a_token * US), "layers": layers}), prompts("ABA")[0])
    assert rig.column("ttft_ms") == [1, 1, ttft_ms]


@pytest.mark.parametrize(("names", "hit"), [("ABA", 0), ("AABA", 100)])
def test_selective_writing_waits_for_a_second_request(names, hit):
    rig = Rig(tiered({}, hicache_write_policy="write_through_selective"), prompts(names)[0])
    assert rig.column("host_tokens")[-1] == hit


def test_write_back_holds_the_scheduler_up():
    rig = Rig(tiered({"host_time": 10.0 * US}, hicache_write_policy="write_back"), prompts("AB")[0])
    assert rig.column("ttft_ms") == [1, 1 + 1.01]


def test_a_write_through_keeps_its_memory_until_it_ends():
    rig = Rig(tiered({"host_time": 100.0 * US}), prompts("AB", every_ms=2)[0])
    assert rig.steps[1][0] == MS + 101 * 100 * US


def test_routers_see_each_tier():
    requests, texts = prompts("ABC")
    engine = Rig(tiered({"host_tokens": 210, "storage_tokens": 0}), requests).engine
    seen = []
    for name in "CBA":
        probe = Request(9, 0, Run(texts[name], 100), 105, 1, 1)
        probe.sent_at = 1000 * MS
        seen.append(engine.cached(probe))
    assert seen == [(100, 0, 0), (0, 100, 0), (0, 0, 100)]


def stored(tiers, last, **settings):
    """Six prompts push A and B out to storage, and then the last ones come together. A prompt is read in 10 ms."""
    requests, texts = prompts("ABCDEF")
    requests += [call(1000, 101, 1, (texts[name], 100)) for name in last]
    return Rig(tiered({"storage_tokens": 0, "storage_time": 100.0 * US} | tiers, **settings), requests)


def test_two_prefetches_that_share_a_link_take_the_sum_of_their_times():
    rig = stored({}, "AB")
    assert rig.column("storage_tokens")[-2:] == [100, 100]
    assert rig.column("host_tokens")[-2:] == [0, 0]
    assert rig.column("ttft_ms")[-2:] == [10 + 1, 20 + 1]


@pytest.mark.parametrize(
    ("policy", "hit", "ttft_ms"), [("wait_complete", 100, 2 + 12 + 1), ("timeout", 0, 5 + 1), ("best_effort", 0, 1)]
)
def test_prefetch_policies(policy, hit, ttft_ms):
    tiers = {"storage_latency": 2 * MS, "prefetch_timeout_base": 0.005, "prefetch_timeout_per_ki_token": 0.0}
    last = stored(tiers, "A", hicache_storage_prefetch_policy=policy).rows[-1]
    assert (last["storage_tokens"], last["ttft_ms"]) == (hit, pytest.approx(ttft_ms))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12), st.integers(0, 12), st.booleans()), max_size=25))
def test_storage_is_a_set_of_pages(operations):
    trunk = Run()
    texts = [trunk, Run(trunk, 10), Run(Run(trunk, 21), 22)]
    unlimited, roomy, small, pages = Storage(0, 4), Storage(4000, 4), Storage(24, 4), set()
    for text, one, other, writes in operations:
        first, end = sorted((one, other))
        names = [(texts[text].at(4 * page + 3), page) for page in range(first, end)]
        if writes:
            pages.update(names)
            for storage in (unlimited, roomy, small):
                storage.write(texts[text], 4 * first, 4 * end, 0, 0)
        found = [storage.find(texts[text], 4 * first, 4 * end, 0, True) for storage in (unlimited, roomy, small)]
        assert found[0] == found[1] == 4 * [*(name in pages for name in names), False].index(False) >= found[2]
        assert (unlimited.used, small.used) == (4 * len(pages), min(4 * len(pages), 24))


@st.composite
def tiered_settings(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    tiers = HiCacheSettings(
        host_tokens=pick(48, 112, 800),
        host_time=pick(0.0, 3e6, 3e8),
        layers=4,
        storage_tokens=pick(None, 0, 160),
        storage_time=pick(0.0, 1e7, 1e9),
        storage_latency=pick(0, 3 * MS),
        prefetch_threshold=pick(1, 8),
        prefetch_timeout_base=0.004,
    )
    return structs.replace(
        draw(sglang_settings()),
        disable_radix_cache=False,
        max_total_tokens=pick(80, 128, 208),
        hicache=tiers,
        hicache_write_policy=pick("write_through", "write_through_selective", "write_back"),
        hicache_storage_prefetch_policy=pick("timeout", "wait_complete", "best_effort"),
    )


@given(tiered_settings(), calls(), step_times)
def test_spans_equal_single_steps_and_nothing_stays_locked(settings, requests, step_time):
    spanned, stepped = (Rig(settings, requests, step_time, spans) for spans in (True, False))
    assert spanned.steps == stepped.steps
    assert spanned.rows == stepped.rows
    assert sorted(index for index, _ in spanned.ends) == list(range(len(requests)))
    assert all(row["host_tokens"] + row["storage_tokens"] <= row["cached_tokens"] for row in spanned.rows)
    assert_nothing_is_held(spanned.engine, settings)


def simulate(tmp_path, flags, names="ABCDEFGHABHG", every_ms=1000, **keys):
    """Prompts of 2,048 tokens, of which the pool holds one."""
    trace = tmp_path / "trace.jsonl"
    lengths = {"input_length": 2049, "output_length": 20}
    rows = [
        {"timestamp": at * every_ms, "hash_ids": [*range(4 * ord(name), 4 * ord(name) + 4), 1000 + at]} | lengths
        for at, name in enumerate(names)
    ]
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    scenario = {
        "serve": f"{SERVE} --max-total-tokens 3000 {flags}",
        "gpu": "h100-sxm",
        "workload": {"trace": str(trace)},
    }
    return tier_rows(run(load_scenario(scenario | keys)).results)


@pytest.mark.parametrize(("shared", "hit"), [(True, 2048), (False, 0)])
def test_a_second_replica_hits_what_the_first_stored(tmp_path, shared, hit):
    rows = simulate(tmp_path, STORAGE, "AA", replicas=2, router="round-robin", tiers={"storage_shared": shared})
    assert [(row["replica"], row["storage_tokens"]) for row in rows] == [(0, 0), (1, hit)]


@pytest.mark.parametrize("layout", ["--pp-size 2", "--dp-size 2", "--tp-size 2 --dp-size 2 --enable-dp-attention"])
def test_tiers_work_under_parallelism(tmp_path, layout):
    rows = simulate(tmp_path, f"{STORAGE} {layout}", "ABCDEFGHFEBA")
    assert rows[-1]["storage_tokens"] == 2048


def test_a_prefill_pool_has_tiers(tmp_path):
    prefill = {"serve": f"{SERVE} --max-total-tokens 3000 {HOST}"}
    assert simulate(tmp_path, "", "ABA", prefill=prefill, tiers={"host_gb_s": 10})[-1]["host_tokens"] == 2048


@pytest.mark.parametrize(
    ("flags", "tiers"),
    [
        ("--hicache-ratio 10", {}),
        ("--hicache-size 3", {}),
        ("--hicache-write-policy write_back", {}),
        ("--hicache-write-policy write_through_selective", {}),
        ("--hicache-storage-prefetch-policy best_effort", {}),
        (CONFIG + """ '{"prefetch_threshold": 4096}'""", {}),
        (CONFIG + """ '{"prefetch_timeout_base": 0, "prefetch_timeout_per_ki_token": 0}'""", {}),
        ("", {"host_gb_s": 5}),
        ("", {"storage_gb": 0.5}),
        ("", {"storage_gb_s": 2}),
        ("", {"storage_latency_ms": 9}),
    ],
)
def test_each_flag_and_key_changes_the_result(tmp_path, flags, tiers):
    assert simulate(tmp_path, f"{STORAGE} {flags}", tiers=tiers) != simulate(tmp_path, STORAGE)


@pytest.mark.parametrize("setting", ["poll_interval", "max_attempts"])
def test_a_request_that_waits_looks_again_for_what_was_stored_meanwhile(setting):
    def last_hit(**settings):
        """Another replica stores the prompt of the third request 5 ms after that has arrived."""
        text = Run()
        rig = Rig(tiered({"storage_tokens": 0}, max_running_requests=1, **settings), [])
        rig.engine._links.storage.write(text, 0, 100, 0, 5 * MS)
        for index, (*fields, _) in enumerate([call(0, 5, 40), call(0, 5, 1), call(0, 101, 1, (text, 100))]):
            rig.engine.submit(Request(index, *fields), 0)
        rig.engine.advance(1000 * MS)
        return tier_rows(rig.results)[-1]["storage_tokens"]

    assert (last_hit(), last_hit(**{f"hicache_storage_prefetch_retry_{setting}": 0})) == (100, 0)


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        (f"{HOST} --hicache-size 300", {}, "more than the 256.0 GB of the node's memory.*node.host_memory_gb"),
        (f"{HOST} --hicache-size 60", {"gpu": "dgx-spark"}, "CPU and GPU share.*--mem-fraction-static"),
        (f"{HOST} --disable-radix-cache", {}, "does not start"),
        ("", {"tiers": {"host_gb_s": 5}}, "tiers.host_gb_s has no effect without --enable-hierarchical-cache"),
        (HOST, {"tiers": {"storage_gb": 5}}, "tiers.storage_gb has no effect without --hicache-storage-backend"),
        (f"{STORAGE} {CONFIG} [1]", {}, "JSON object"),
    ],
)
def test_refusals(tmp_path, flags, keys, message):
    with pytest.raises(InputError, match=message):
        simulate(tmp_path, flags, **keys)


def test_the_default_size_is_twice_the_pool_or_what_memory_allows():
    def host_tokens(**keys):
        scenario = {"serve": f"{SERVE} {HOST}", "gpu": "h100-sxm", "kv_tokens": 400_000, "workload": "chat"}
        return deploy(load_scenario(scenario | keys)).settings.hicache.host_tokens

    assert host_tokens() == 800_001
    assert host_tokens(node={"gpus": 1, "host_memory_gb": 64}) == int((64e9 - 10 * 2**30) * 0.8 / 2**17) + 1
