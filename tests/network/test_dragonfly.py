from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve.errors import InputError
from dryserve.network.build import build_network
from dryserve.network.keys.dragonfly import Dragonfly
from dryserve.network.keys.fabric import Fabric, Link, SlowLink, conflict
from dryserve.network.topologies.clos import Topology
from dryserve.units import MIB, NEVER, US

HOSTS = 72  # nine groups of four routers, each with two hosts and two global links
RATE = 0.05  # bytes in a picosecond
models = pytest.mark.parametrize("model", ["flow", "packet"])
# Every host sends to the next group, to which its own has one link.
SHIFT = [(host, (host + 8) % HOSTS) for host in range(HOSTS)]


def build(hosts=HOSTS, **keys):
    fabric = Fabric(topology="dragonfly", **keys)
    topology = Topology(fabric, hosts)
    return topology, build_network(fabric, topology)


def lasts(pairs, size=MIB, **keys):
    network = build(**keys)[1]
    network.start_many(*zip(*pairs, strict=True), [size] * len(pairs), 0)
    return network.run_until(NEVER)[0]


def finish(network, flows):
    ended = []
    for now, *flow in [*flows, (NEVER,)]:
        while numbers := network.run_until(now)[1]:
            ended += numbers
        if flow:
            network.start(*flow, now)
    assert sorted(ended) == list(range(1, len(flows) + 1))


@pytest.mark.parametrize(("hosts", "routers", "groups"), [(2, 2, 1), (16, 8, 2), (72, 36, 9), (1024, 256, 32)])
def test_the_shape_follows_from_the_hosts_and_every_cable_runs_both_ways(hosts, routers, groups):
    topology = Topology(Fabric(topology="dragonfly"), hosts)
    assert (topology.shape()["routers"], topology.groups) == (routers, groups)
    ends = Counter(map(topology.routers, range(topology.first_global, len(topology.rates))))
    assert ends == Counter((far, near) for near, far in ends.elements())
    assert max(Counter(near for near, _ in ends.elements()).values(), default=0) <= topology.group_size / 2


# Router 0 has the link to the next group, which lands on its last router, 7.
@pytest.mark.parametrize(("pair", "local", "far"), [((0, 1), 2, 0), ((0, 2), 3, 0), ((0, 14), 2, 1), ((2, 8), 4, 1)])
@pytest.mark.parametrize("routing", ["adaptive", "minimal"])
def test_a_lone_flow_takes_the_minimal_route(pair, local, far, routing):
    keys = {"routing": routing, "switch_us": 0.35, "dragonfly": Dragonfly(global_us=5)}
    delay = local * US + far * 5 * US + (local + far - 1) * 350_000
    assert build(**keys)[0].delay(*pair) == delay
    assert lasts([pair], **keys) == pytest.approx(MIB / RATE + delay, abs=1)
    assert lasts([pair], model="packet", **keys) == pytest.approx((256 + local + far - 1) * 4160 / RATE + delay, abs=1)


@models
def test_detours_beat_the_one_link_between_two_groups(model):
    minimal, adaptive = (lasts(SHIFT, 4 * MIB, model=model, routing=routing) for routing in ("minimal", "adaptive"))
    assert minimal == pytest.approx(8 * 4 * MIB / RATE, rel=0.03)
    # Seven eighths cross two of the 72 global links, so that no routing can do better than this.
    assert 15 / 8 * 4 * MIB / RATE < adaptive < minimal / 2.2


@models
def test_even_traffic_loses_little_to_detours(model):
    pairs = [(source, (source + step) % HOSTS) for source in range(HOSTS) for step in range(1, HOSTS)]
    minimal, adaptive = (lasts(pairs, 1 << 16, model=model, routing=routing) for routing in ("minimal", "adaptive"))
    assert adaptive < 1.2 * minimal


@models
def test_only_adaptive_routing_avoids_a_slow_link_and_both_a_failed_one(model):
    slow = {"model": model, "slow_links": (SlowLink(routers=(0, 7), gbps=40),)}
    alone = 8 * MIB / RATE
    assert lasts([(0, 14)], 8 * MIB, routing="minimal", **slow) == pytest.approx(10 * alone, rel=0.03)
    assert lasts([(0, 14)], 8 * MIB, **slow) < 1.15 * alone
    for routing in ("minimal", "adaptive"):
        assert (
            lasts([(0, 14)], 8 * MIB, model=model, routing=routing, failed_links=(Link(routers=(7, 0)),)) < 1.1 * alone
        )


@models
def test_the_global_links_rate_and_number_set_what_passes_between_groups(model):
    pairs = [(host, host + 8) for host in range(8)]
    for links, gbps in ((1, 100), (2, 100), (1, 200)):
        time = lasts(pairs, 4 * MIB, hosts=16, model=model, dragonfly=Dragonfly(2, 4, links, gbps))
        assert time == pytest.approx(8 * 4 * MIB / (4 * links * gbps / 8000), rel=0.1)


hosts = st.integers(0, HOSTS - 1)
flows = st.lists(
    st.tuples(st.integers(0, 20 * US), hosts, st.integers(0, 9) | hosts, st.integers(1, 500_000)),
    min_size=1,
    max_size=60,
).map(sorted)
shapes = st.fixed_dictionaries(
    {
        "routing": st.sampled_from(["adaptive", "minimal"]),
        "dragonfly": st.sampled_from([None, Dragonfly(global_gbps=50, global_us=3), Dragonfly(4, 6, 1)]),
        "failed_links": st.sampled_from([(), (Link(routers=(0, 1)),)]),
    }
)
transports = st.sampled_from(
    [
        {"transport": "ideal"},
        *({"transport": name, "pfc": True, "pause_bytes": 5000} for name in ("pfc", "dcqcn", "explicit-rate")),
    ]
)


@settings(max_examples=40)
@given(flows, shapes, st.just({"model": "flow"}) | transports)
def test_every_router_passes_on_all_that_it_takes_in(flows, shape, keys):
    topology, network = build(**shape, **keys)
    finish(network, flows)
    carried, balance = network.carried(), Counter()
    for link, size in enumerate(carried):
        assert topology.rates[link] or not size
        router = topology.leaf_of[link % HOSTS]
        near, far = (None, router) if link < HOSTS else (router, None) if link < 2 * HOSTS else topology.routers(link)
        balance[near] -= size
        balance[far] += size
    assert max(map(abs, balance.values())) < 1e-3
    total = sum(size for *_, size in flows)
    if counters := network.counters():
        assert (counters["drops"], counters["sent_bytes"], counters["delivered_bytes"]) == (0, total, total)
    else:
        assert sum(carried[:HOSTS]) == pytest.approx(total)


@pytest.mark.parametrize("routing", ["adaptive", "minimal"])
def test_pauses_all_round_the_groups_never_lock_or_overflow(routing):
    # The least buffer: 2 hosts, and the channels of 3 local and 2 global links, each with its headroom.
    keys = {"routing": routing, "pause_bytes": 4160, "buffer_bytes": 25 * (100_000 + 5 * 4160) + 25}
    network = build(**keys)[1]
    finish(network, [(0, host, (host + step) % HOSTS, 200_000) for host in range(HOSTS) for step in (8, 19, 34, 61)])
    assert network.counters()["pauses"] > network.counters()["drops"] == 0


@pytest.mark.parametrize("routing", ["adaptive", "minimal"])
@pytest.mark.parametrize("transport", ["dcqcn", "explicit-rate"])
def test_what_a_lossy_fabric_drops_is_sent_again(transport, routing):
    network = build(routing=routing, transport=transport, pfc=False, buffer_bytes=30_000, retransmit_us=100)[1]
    finish(network, [(0, *pair, 200_000) for pair in SHIFT])
    assert network.counters()["drops"] > 0
    assert network.counters()["delivered_bytes"] == HOSTS * 200_000


@settings(max_examples=25)
@given(st.lists(st.tuples(hosts, hosts), min_size=2, max_size=2), shapes)
def test_pairs_with_no_resource_in_common_share_no_link(pairs, shape):
    used = []
    for pair in pairs:
        topology, network = build(slow_links=(SlowLink(routers=(2, 3), gbps=10),), **shape)
        finish(network, [(0, *pair, MIB)])
        used.append({link for link, size in enumerate(network.carried()) if size})
    assert used[0].isdisjoint(used[1]) or topology.resources(pairs[0]) & topology.resources(pairs[1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dragonfly": Dragonfly(1, 2, 1)}, "joins 6 hosts at most"),
        ({"failed_links": (Link(routers=(0, 36)),)}, "no router 36"),
        ({"failed_links": (Link(routers=(0, 4)),)}, r"joined by \[0, 7\]"),
        ({"failed_links": tuple(Link(routers=(0, other)) for other in (1, 2, 3))}, "from host 0 to host 2"),
    ],
)
def test_what_cannot_be_built_or_reached_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        lasts([(4, 6), (0, 2)], **keys)


def test_links_are_named_in_the_words_of_the_topology():
    assert conflict(Fabric(topology="dragonfly", failed_links=(Link(routers=(0, 1)),))) is None
    for link in (Link(leaf=0, spine=0), Link(routers=(1, 1))):
        assert "two routers" in conflict(Fabric(topology="dragonfly", failed_links=(link,)))[1]
    assert "a leaf and a spine" in conflict(Fabric(failed_links=(Link(routers=(0, 1)),)))[1]
    topology = build()[0]
    assert topology.link_name(topology.first_global) == "router 0 to router 7 (global)"
    assert topology.link_name(2 * HOSTS + 1) == "router 0 to router 1"
