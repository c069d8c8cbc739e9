import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from network.fabrics import CLOS, HOSTS, build, play, shapes, transfers

from dryserve.network.base import Network
from dryserve.network.build import build_network
from dryserve.network.flow.model import FlowNetwork
from dryserve.network.keys.fabric import Fabric, Link, SlowLink
from dryserve.network.schedules.flows import read_flows
from dryserve.network.schedules.run import run_schedule
from dryserve.network.schedules.schedule import Operation, Schedule
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER, US


@given(transfers, shapes, st.sampled_from(["pfc", "dcqcn", "explicit-rate"]), st.integers(500_000, 2_000_000))
def test_a_lossless_fabric_never_drops(transfers, shape, transport, buffer):
    network = build(transport=transport, pfc=True, buffer_bytes=buffer * (1 if shape else 2) + 100_000, **shape)
    play(network, transfers)
    counters = network.counters()
    assert counters["drops"] == 0
    assert counters["sent_bytes"] == counters["delivered_bytes"] == sum(size for *_, size in transfers)


@given(transfers, shapes, st.sampled_from(["dcqcn", "explicit-rate"]), st.integers(4160, 200_000), st.integers(1, 200))
def test_a_lossy_fabric_conserves_bytes(transfers, shape, transport, buffer, retransmit):
    network = build(transport=transport, pfc=False, buffer_bytes=buffer, retransmit_us=retransmit, **shape)
    play(network, transfers)
    counters = network.counters()
    assert counters["delivered_bytes"] == sum(size for *_, size in transfers)
    assert counters["sent_bytes"] == sum(counters[f"{fate}_bytes"] for fate in ("delivered", "dropped", "discarded"))
    assert counters["max_buffer_bytes"] <= buffer


@given(transfers, shapes, st.sampled_from([None, "ideal", "pfc", "dcqcn", "explicit-rate"]))
def test_no_host_receives_faster_than_its_link(transfers, shape, transport):
    ends = play(build(transport=transport, **shape), transfers)
    for host in range(HOSTS):
        own = [(start, size, end) for (start, _, to, size), end in zip(transfers, ends, strict=True) if to == host]
        if own:
            starts, sizes, own_ends = zip(*own, strict=True)
            assert max(own_ends) >= min(starts) + 20 * sum(sizes) + 2 * US - 1


@pytest.mark.parametrize("transport", [None, "dcqcn"])
def test_going_event_by_event_changes_nothing(transport):
    transfers = [(source * US, source, 0, 200_000) for source in range(1, HOSTS)]
    stepped = play(build(transport=transport, **CLOS), transfers, Network.run_until)
    assert stepped == play(build(transport=transport, **CLOS), transfers)


def fair_ends(topology, transfers):
    """The flow model with spraying, by the book: every link, and all the rates again at every event."""
    routes = np.zeros((len(transfers), len(topology.rates)))
    for route, (_, source, target, _) in zip(routes, transfers, strict=True):
        route[[source, HOSTS + target]] = 1
        first, last = topology.leaf_of[source], topology.leaf_of[target]
        paths = [[topology.up(first, one), topology.down(last, one)] for one in range(topology.spines) if first != last]
        live = [path for path in paths if all(topology.rates[link] for link in path)]
        for path in live:
            route[path] = 1 / len(live)
    starts, _, _, left = np.array(transfers, float).T
    now, ends = 0, np.zeros(len(transfers))
    while not ends.all():
        sending = (starts <= now) & (ends == 0)
        rising, rates = sending.copy(), np.zeros(len(transfers))
        while rising.any():
            load = rising @ routes
            offers = np.divide(topology.rates - rates @ routes, load, out=np.full(len(load), np.inf), where=load > 0)
            rates[rising] += offers.min()
            rising &= routes[:, offers.argmin()] == 0
        later = min([*(now + left[sending] / rates[sending]), *starts[starts > now]])
        left -= rates * (later - now)
        now = ends[sending & (left < 1e-4)] = later
    return [end + topology.delay(source, target) for end, (_, source, target, _) in zip(ends, transfers, strict=True)]


@given(transfers, shapes.filter(bool), st.sampled_from([(), (SlowLink(leaf=1, spine=2, gbps=50),)]))
def test_flows_get_max_min_fair_rates(transfers, shape, slow):
    keys = {"slow_links": slow} | shape | {"routing": "spray", "spines": 3}
    expected = fair_ends(Topology(Fabric(**keys), HOSTS), transfers)
    assert play(build(**keys), transfers) == pytest.approx(expected, abs=1000)


def all_to_all(hosts, sigma):
    sources, targets = np.nonzero(1 - np.eye(hosts))
    return sources, targets, np.random.default_rng(hosts).lognormal(11, sigma, len(sources))


@pytest.mark.parametrize("sigma", [0.2, 1, 2])
@pytest.mark.parametrize("keys", [{"routing": "ecmp"}, {"routing": "spray"}, {"oversubscription": 4}])
def test_batching_moves_a_large_transfer_and_a_small_one_beside_it_by_under_a_hundredth(keys, sigma):
    def ends(**exact):
        network = FlowNetwork(Topology(Fabric(**keys), 72), **exact)
        network.start_many(*all_to_all(56, sigma), 0)
        network.start_many(range(56, 71), [71] * 15, np.arange(1, 16) * 10_000, 0)
        return [network.run_until(NEVER)[0] for _ in range(2)]

    batched, exact = ends(), ends(exact_flows=1 << 30)
    assert batched != exact
    assert batched == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("link_us", [0, 1])
@pytest.mark.parametrize(("sigma", "span"), [(1e-4, 1), (1, 20 * US)], ids=["ends", "starts"])
def test_gathering_starts_and_ends_keeps_flows_within_a_hundredth(sigma, span, link_us):
    random = np.random.default_rng(0)
    pairs, sizes = random.integers(32, size=(800, 2)).tolist(), random.lognormal(13, sigma, 800).tolist()
    starts = np.sort(random.integers(span, size=800))
    flows = [(start, *pair, size) for start, pair, size in zip(starts.tolist(), pairs, sizes, strict=True)]
    topology = Topology(Fabric(topology="clos", link_us=link_us), 32)
    gathered, exact = (play(FlowNetwork(topology, most), flows) - starts for most in (128, 1 << 30))
    assert np.quantile(abs(gathered / exact - 1), 0.99) < 0.01


@given(transfers, shapes, st.sampled_from([None, "pfc", "dcqcn", "explicit-rate"]))
def test_a_group_ends_with_the_last_of_its_flows(transfers, shape, transport):
    flows = [flow for _, *flow in transfers]
    network = build(transport=transport, **shape)
    number = network.start_many(*np.array(flows, np.int32).T, US)
    apart = build(transport=transport, **shape)
    waiting = {apart.start(*flow, US) for flow in flows}
    while waiting:
        last, ended = apart.run_until(NEVER)
        waiting -= set(ended)
    assert network.run_until(NEVER) == (last, [number])


@given(transfers, shapes, st.sampled_from([{}, {"header_bytes": 0}]))
def test_links_carry_what_is_sent_and_switches_keep_none(transfers, shape, keys):
    network, topology = build(**keys, **shape), Topology(Fabric(**shape), HOSTS)
    play(network, transfers)
    gained = Counter()
    for link, size in enumerate(network.carried()):
        name = topology.link_name(link)
        host, _, way = name.rpartition(" ")
        leaf = f"leaf {topology.leaf_of[link % HOSTS]}"
        first, last = {"up": (host, leaf), "down": (leaf, host)}.get(way) or name.split(" to ")
        gained.subtract({first: size})
        gained.update({last: size})
        assert topology.rates[link] or not size
    for _, source, target, size in transfers:
        gained.update({f"host {source}": size})
        gained.subtract({f"host {target}": size})
    assert max(map(abs, gained.values())) < 0.01


@pytest.mark.parametrize("keys", [{}, {"header_bytes": 0, "mtu_bytes": 1000}])
def test_a_flow_under_way_has_carried_its_part(keys):
    network = build(**keys)
    network.start(0, 1, 1e9, 0)
    network.run_until(10 * US)
    assert network.carried()[0] == pytest.approx(500_000)


@pytest.mark.parametrize("keys", [{}, {"transport": "dcqcn"}, {"pfc": False, "buffer_bytes": 9000, "retransmit_us": 5}])
def test_memory_follows_what_is_in_flight(keys):
    network, now = build(**keys), 0

    def peak(transfers):
        nonlocal now
        for _ in range(transfers):
            network.start_many(range(1, HOSTS), [0] * 7, [9000] * 7, now)
            now, _ = network.run_until(NEVER)
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        assert peak(10) + 20_000 > peak(3000)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("transport", [None, "pfc"])
def test_an_empty_group_ends_at_once_and_a_host_must_exist(transport):
    network = build(transport=transport)
    number = network.start_many([], [], [], US)
    assert network.run_until(NEVER) == (US, [number])
    with pytest.raises(ValueError, match="no such host"):
        network.start(0, HOSTS, 1, US)


def test_ecmp_spreads_pairs_evenly_over_the_spines_that_are_left():
    fabric = Fabric(hosts_per_leaf=64, spines=4, failed_links=(Link(leaf=0, spine=1),))
    topology = Topology(fabric, 128)
    network = build_network(fabric, topology)
    network.start_many(*np.divmod(np.arange(4096), 64) + np.array([[0], [64]]), np.ones(4096), 0)
    network.run_until(NEVER)
    pairs = [network.carried()[topology.up(0, spine)] for spine in range(4)]
    assert pairs == pytest.approx([4096 / 3, 0, 4096 / 3, 4096 / 3], rel=0.08)


def test_hosts_can_be_put_on_leaves():
    topology = Topology(Fabric(hosts=6, **CLOS), 3, leaf_of=[1, 0, 1])
    assert topology.leaf_of == [1, 0, 1, 2, 2, 3]
    assert (topology.delay(0, 2), topology.delay(0, 1)) == (2 * US, 4 * US)
    links = 3, 6 + 3, topology.up(0, 1), topology.down(3, 0)
    assert [*map(topology.link_name, links)] == ["host 3 up", "host 3 down", "leaf 0 to spine 1", "spine 0 to leaf 3"]


def test_analytic_flows_do_not_meet():
    assert play(build(model="analytic"), [(0, 1, 0, 50_000), (0, 2, 0, 100_000)]) == [3 * US, 4 * US]


def test_a_queue_pair_keeps_its_rate_between_transfers():
    incast = [(0, source, 0, 4_000_000) for source in range(1, HOSTS)]
    after = max(play(build(transport="dcqcn"), incast)) + US
    probe = (after, 1, 0, 1_000_000)
    fresh = play(build(transport="dcqcn"), [probe])[0] - after
    assert play(build(transport="dcqcn"), [*incast, probe])[-1] - after > 2 * fresh


def test_explicit_rates_fill_nine_tenths_of_the_receiver_with_no_queue_to_speak_of():
    network = build(transport="explicit-rate")
    ends = play(network, [(0, source, 0, 4096 * 1000) for source in range(1, HOSTS)])
    assert ends == pytest.approx([7 * 1000 * 83_200 / 0.9 + 2 * US] * 7, rel=0.01)
    assert network.counters()["max_queue_bytes"] <= 7 * 4160


def test_spraying_sends_again_only_what_was_lost():
    def counters(routing):
        network = build(pfc=False, buffer_bytes=100_000, routing=routing, **CLOS)
        play(network, [(0, source, 0, 1_000_000) for source in range(1, HOSTS)])
        return network.counters()

    sprayed = counters("spray")
    assert sprayed["drops"] > 0 == sprayed["discarded_bytes"]
    assert counters("ecmp")["discarded_bytes"] > 0


SHAPE_KEYS = {
    "hosts_per_leaf": 4,
    "spines": 1,
    "oversubscription": 4,
    "rails": 2,
    "link_gbps": 100,
    "link_us": 2,
    "uplink_gbps": 100,
    "uplink_us": 2,
    "switch_us": 1,
    "routing": "spray",
    "seed": 1,
    "slow_links": (SlowLink(leaf=0, spine=0, gbps=10),),
    "failed_links": (Link(leaf=0, spine=0),),
}
DCQCN_KEYS = {
    "preset": "infiniband",
    "transport": "pfc",
    "mtu_bytes": 1024,
    "header_bytes": 0,
    "buffer_bytes": 1_000_000,
    "pause_bytes": 50_000,
    "dcqcn_preset": "vendor",
    "ecn_min_bytes": 10_000,
    "ecn_max_bytes": 500_000,
    "ecn_probability": 1,
}


@pytest.mark.parametrize(
    ("base", "key", "value"),
    [
        *(({}, *one) for one in SHAPE_KEYS.items()),
        *(({"transport": "dcqcn"}, *one) for one in (SHAPE_KEYS | DCQCN_KEYS).items()),
        ({}, "model", "packet"),
        ({"transport": "dcqcn", "buffer_bytes": 600_000}, "pfc", False),
        ({"pfc": False, "buffer_bytes": 100_000}, "retransmit_us", 100),
    ],
)
def test_each_key_changes_the_result(base, key, value):
    pairs = [(source, target) for source in range(HOSTS) for target in (0, (source + 2) % 8, (source + 5) % 8)]
    sends = [Operation("send", 1, *pair, 500_000 * (1 + at % 5)) for at, pair in enumerate(pairs)]

    def times(keys):
        summary = run_schedule(Schedule("flows", HOSTS, sends), Fabric(**CLOS | keys))
        return [value for name, value in summary.items() if name.endswith("fct_us")]

    assert times(base | {key: value}) != times(base)


def test_an_incast_with_pfc_ends_when_htsim_says(shared):
    schedule = read_flows(str(shared / "network/patterns/incast.cm"))
    summary = run_schedule(schedule, Fabric(topology="clos", transport="pfc", pause_bytes=15 * 4160))
    assert summary["max_fct_us"] == pytest.approx(692, rel=0.05)
    assert summary["pauses"] > 0 == summary["drops"]
