"""A NIC's queues and context cache, alone, on a fabric and under serving."""

import csv
from pathlib import Path
from statistics import median

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryserve
from dryserve.errors import InputError
from dryserve.network.build import build_network
from dryserve.network.devices.contexts import ContextCache
from dryserve.network.devices.queues import Queues, follow, last_completion
from dryserve.network.keys.fabric import Fabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER

EXAMPLE = Path(__file__).parents[2] / "examples/devices/nic.yaml"
INSTANT = {"doorbell_ns": 0, "fetch_ns": 0, "latency_ns": 0, "completion_ns": 0}


def network(hosts=2, **keys):
    fabric = msgspec.convert(keys, Fabric)
    return build_network(fabric, Topology(fabric, hosts))


def all_to_all(hosts=8, size=65_536, **keys):
    wire = network(hosts, **keys)
    pairs = [(source, target) for source in range(hosts) for target in range(hosts) if source != target]
    wire.start_many(*zip(*pairs, strict=True), [size] * len(pairs), 0)
    return wire.run_until(NEVER)[0]


@pytest.mark.parametrize(("batch", "end"), [(1, 32_010), (4, 8040), (16, 2160)])
@pytest.mark.parametrize("interval", [1, 4, 16])
def test_batches_save_doorbells_and_signalling_less_saves_completions(batch, end, interval):
    passage = follow(Queues(doorbell=1000, fetch=10, batch=batch, signal_every=interval, slots=64, credits=32), 32)
    assert (passage.reclaimed[-1], passage.doorbells, passage.completions) == (end, 32 // batch, 32 // interval)


@pytest.mark.parametrize(("credits", "end"), [(1, 16_110), (4, 4140)])
def test_requests_wait_for_credits(credits, end):
    assert last_completion(Queues(doorbell=100, fetch=10, flight=1000, batch=16, slots=32, credits=credits), 16) == end


@pytest.mark.parametrize(("size", "wire_time"), [(4096, 81_920), (1 << 20, 20_971_520)])
@pytest.mark.parametrize("gbps", [200, 400])
@pytest.mark.parametrize("doorbell", [0, 1000])
def test_each_of_three_sends_takes_the_doorbell_and_its_bytes(size, wire_time, gbps, doorbell):
    wire = network(link_gbps=gbps, link_us=0, nic=INSTANT | {"doorbell_ns": doorbell / 1000})
    now, each = 0, doorbell + wire_time * 400 // gbps
    for step in (1, 2, 3):
        number = wire.start(0, 1, size, now)
        now, ended = wire.run_until(NEVER)
        assert (now, ended) == (step * each, [number])


def test_two_queued_sends_end_one_after_the_other():
    assert follow(Queues(doorbell=1000, sending=81_920, batch=2), 2).retired == [82_920, 164_840]


@st.composite
def queues(draw):
    times = draw(st.tuples(*[st.integers(0, 50)] * 4, st.integers(0, 2000)))
    slots = draw(st.integers(1, 40))
    return Queues(*times, draw(st.integers(1, slots)), draw(st.integers(1, slots)), slots, draw(st.integers(1, 40)))


@given(queues(), st.integers(1, 100))
def test_requests_retire_in_order_and_never_overdraw_credits_or_slots(rules, count):
    posted, sent, retired, reclaimed, _, completions = follow(rules, count)
    assert completions == -(-count // rules.signal_every)
    for times in (posted, sent, retired, reclaimed):
        assert len(times) == count
        assert times == sorted(times)
    for at in range(count):
        assert posted[at] <= sent[at] <= retired[at] <= reclaimed[at]
        assert sum(end > sent[at] for end in retired[:at]) < rules.credits
        assert sum(end > posted[at] for end in reclaimed[:at]) < rules.slots


@settings(max_examples=40)
@given(queues())
def test_a_long_run_is_extrapolated_closely(rules):
    assert last_completion(rules, 7001) == pytest.approx(follow(rules, 7001).reclaimed[-1], rel=0.01)


@given(st.integers(1, 6), st.lists(st.tuples(st.sets(st.integers(0, 8), min_size=1), st.integers(1, 4)), max_size=6))
def test_the_context_cache_misses_as_a_list_would(size, transfers):
    cache, held = ContextCache(size), []
    for pairs, rounds in transfers:
        missed = 0
        for pair in sorted(pairs) * rounds:
            missed += pair not in held and len(held) == size
            held = [*(one for one in held if one != pair), pair][-size:]
        assert cache.misses(sorted(pairs), len(pairs) * rounds) == missed


@pytest.mark.parametrize(
    ("base", "worse"),
    [
        ({}, {"submit": "proxy"}),
        ({"submit": "host"}, {"submit": "proxy"}),
        ({"submit": "proxy"}, {"proxy_ns": 20_000}),
        ({"submit": "proxy", "doorbell_batch": 16}, {"doorbell_batch": 1}),
        ({}, {"message_bytes": 256}),
        ({}, {"send_queue": 1}),
        ({}, {"completion_queue": 4}),
        ({}, {"credits": 4}),
        ({"completion_ns": 500, "signal_every": 8}, {"signal_every": 1}),
        ({"context_cache": 7}, {"context_cache": 6}),
        ({"context_cache": 7}, {"queue_pairs": 2}),
        ({"credits": 4}, {"preset": "connectx-5"}),
        *[({}, {key: 5000}) for key in INSTANT],
    ],
    ids=str,
)
def test_every_setting_moves_an_all_to_all(base, worse):
    base = {"message_bytes": 4096} | base
    assert all_to_all(nic=base | worse) > 1.02 * all_to_all(nic=base)


def test_a_miss_costs_a_read_over_pcie():
    nic = INSTANT | {"context_cache": 1, "message_bytes": 1024}
    near, far = (all_to_all(3, 8192, nic=nic, pcie={"read_ns": time}) for time in (1000, 2000))
    assert far - near == pytest.approx(15 * 1_000_000, abs=2)  # all but the first of 16 requests


@pytest.mark.parametrize("model", ["flow", "packet"])
def test_an_instant_nic_changes_nothing(model):
    assert all_to_all(model=model, nic=INSTANT) == pytest.approx(all_to_all(model=model), abs=1)


def test_transfers_share_a_nics_doorbell_thread():
    wire = network(3, nic={"submit": "proxy", "message_bytes": 1024})
    for target in (1, 2):
        wire.start(0, target, 1 << 20, 0)
    first, second = (wire.run_until(NEVER)[0] for _ in range(2))
    assert second - first == 1024 * 500_000


def test_goodput_of_a_connectx_5(shared):
    errors = []
    with (shared / "network/measured/cx5_roce_msgsize.csv").open() as file:
        for row in csv.DictReader(file):
            size, depth = int(row["size_bytes"]), int(row["arm"].rpartition("depth")[2])
            nic = {"preset": "connectx-5", "submit": "host", "message_bytes": size, "send_queue": depth}
            wire = network(link_gbps=100, link_us=0.25, nic=nic)
            wire.start(0, 1, 1000 * size, 0)
            gbps = 1000 * size * 8000 / wire.run_until(NEVER)[0]
            if size not in (2, 4096):  # which were fitted
                errors.append(abs(gbps / float(row["goodput_gbps"]) - 1))
    assert median(errors) < 0.1


def serve(network):
    command = "vllm serve Qwen/Qwen3-8B -tp 4"
    workload = {"requests": 8, "input_tokens": 256, "output_tokens": 6}
    scenario = {"gpu": "h100-sxm", "node": {"gpus": 1, "nics": 1}, "serve": command, "workload": workload}
    return dryserve.simulate(scenario | {"network": network}).summary["mean_tpot_ms"]


def test_serving_pays_for_a_typical_nic_once_and_for_a_worse_one_more():
    plain = serve({"model": "flow"})
    assert [serve({"nic": {"submit": who}}) for who in ("gpu", "proxy")] == pytest.approx([plain] * 2, rel=1e-3)
    worse = {"nic": {"latency_ns": 20_000}}
    assert serve(worse) > 1.2 * plain
    assert serve(worse) == pytest.approx(serve(worse | {"reuse": False}), rel=0.05)


def test_the_example_shows_what_a_proxy_costs():
    settings = ({"network.nic.submit": who, "workload.requests": 128} for who in ("gpu", "proxy"))
    direct, proxied = (dryserve.simulate(str(EXAMPLE), one).summary["mean_tpot_ms"] for one in settings)
    assert proxied > 1.2 * direct


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nic": {"proxy_ns": 5}}, "proxy_ns has no effect with submit: gpu"),
        ({"nic": {"send_queue": 4, "signal_every": 8}}, "signal_every is more than"),
        ({"nic": {}, "model": "analytic"}, "nic has no effect with model: analytic"),
        ({"nic": {"credit": 4}}, "credits"),
        ({"pcie": {"lanes": 12}}, "power of two"),
        ({"pcie": {"data_credits": 4}}, "do not cover one write"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        serve(keys)


@pytest.mark.parametrize("model", ["flow", "packet"])
def test_a_nic_adds_its_own_time_on_a_dragonfly(model):
    def lasts(**keys):
        return all_to_all(24, model=model, topology="dragonfly", **keys)

    assert lasts(nic=INSTANT) == pytest.approx(lasts(), rel=0.02)
    assert lasts(nic=INSTANT | {"doorbell_ns": 10_000}) == pytest.approx(lasts() + 10_000_000, rel=0.02)
