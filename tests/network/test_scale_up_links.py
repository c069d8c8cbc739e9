import pytest
from msgspec.structs import replace

from dryserve.errors import InputError
from dryserve.network.build import build_network
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.scale_up import Failure, Wiring
from dryserve.network.topologies import scale_up
from dryserve.network.topologies.clos import Topology
from dryserve.network.topologies.scale_up import scale_up_network
from dryserve.units import MIB, NEVER, US

SWITCHED = Wiring(gpus=8, switch_links=(4, 5, 5, 4), link_gb_s=25, link_us=0.25)
MESH = Wiring(gpus=4, pair_links=4, link_gb_s=25, link_us=0.25)
LINK = 0.025 * 256 / 272  # bytes of payload in a picosecond
SIZE = 8 * MIB
models = pytest.mark.parametrize("model", ["flow", "packet"])


def took(network, pairs, size=SIZE):
    network.start_many(*zip(*pairs, strict=True), [size] * len(pairs), 0)
    return network.run_until(NEVER)[0]


def lasts(wiring, model, pairs, size=SIZE):
    return took(scale_up_network(wiring, wiring.gpus, model)[1], pairs, size)


@models
def test_switches_give_one_flow_all_links_and_a_mesh_only_its_pairs(model):
    one, fan = [(0, 1)], [(0, 1), (0, 2), (0, 3)]
    assert lasts(SWITCHED, model, one) == pytest.approx(SIZE / 18 / LINK + US / 2, rel=1e-3)
    assert lasts(SWITCHED, model, fan) == pytest.approx(3 * SIZE / 18 / LINK + US / 2, rel=1e-3)
    assert lasts(MESH, model, one) == lasts(MESH, model, fan) == pytest.approx(SIZE / 4 / LINK + US / 4, rel=1e-3)


@models
def test_too_few_credits_limit_a_link(model):
    round_trip = US / 2 + 272 / 0.025
    expected = SIZE / (4 * 8 * 256) * round_trip
    assert lasts(replace(MESH, credits=8), model, [(0, 1)]) == pytest.approx(expected, rel=2e-3)


@models
def test_a_pair_uses_only_the_links_that_both_have_to_a_switch(model):
    wiring = replace(SWITCHED, failed_links=(Failure(0, switch=0, links=4), Failure(1, switch=1, links=2)))
    for pair, links in (((0, 1), 12), ((2, 0), 14), ((1, 2), 16), ((2, 3), 18)):
        assert lasts(wiring, model, [pair]) == pytest.approx(SIZE / links / LINK + US / 2, rel=3e-3)


def test_a_pair_with_no_link_is_refused():
    with pytest.raises(InputError, match="from GPU 1 to GPU 0"):
        lasts(replace(MESH, failed_links=(Failure(0, peer=1, links=4),)), "flow", [(2, 3), (1, 0)])


def test_an_incast_waits_for_credits_and_loses_nothing():
    topology, network = scale_up_network(replace(SWITCHED, credits=64), 8, "packet")
    assert took(network, [(gpu, 0) for gpu in range(1, 8)]) == pytest.approx(7 * SIZE / 18 / LINK, rel=0.01)
    assert network.counters()["pauses"] > network.counters()["drops"] == 0
    carried = dict(zip(map(topology.link_name, range(16)), network.carried(), strict=True))
    assert carried["switches to GPU 0"] == 7 * SIZE


@pytest.mark.parametrize("size", [64 << 10, MIB])
@pytest.mark.parametrize("pairs", [[(0, 1)], [(1, 0), (2, 0), (3, 0)], [(0, 1), (0, 2), (1, 2), (3, 2), (2, 0)]])
def test_trains_take_as_long_as_single_packets_on_single_links(pairs, size, monkeypatch):
    # Each GPU is a leaf, which sprays its packets over 18 links.
    links = {"hosts_per_leaf": 1, "spines": 18, "uplink_gbps": 200, "uplink_us": 0.25, "routing": "spray"}
    fabric = Fabric(link_gbps=100_000, link_us=0, mtu_bytes=256, header_bytes=16, transport="ideal", **links)
    single = took(build_network(fabric, Topology(fabric, 8)), pairs, size)
    # A last train that is not full is a little quick, by no more than a packet's time on each hop.
    assert lasts(SWITCHED, "packet", pairs, size) == pytest.approx(single, rel=0.01, abs=2 * 256 / LINK)
    in_trains = lasts(MESH, "packet", pairs, size)
    monkeypatch.setattr(scale_up, "_MESH_TRAIN_BYTES", 0)
    assert in_trains == pytest.approx(lasts(MESH, "packet", pairs, size), rel=0.01)
