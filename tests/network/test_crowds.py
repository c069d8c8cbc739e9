"""The flow model with so many transfers in flight that it shares one link at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from network.fabrics import HOSTS, play, shapes, transfers

from dryserve.network.flow import model
from dryserve.network.flow.model import FlowNetwork
from dryserve.network.keys.fabric import Fabric, Link
from dryserve.network.topologies.clos import Topology
from dryserve.units import US

ALL = 1 << 30
FLOWS = 1500


def pattern(name, hosts):
    random = np.random.default_rng(0)
    sources, targets = random.integers(hosts, size=(2, FLOWS))
    starts = np.sort(random.integers(200 * US if name == "poisson" else 1, size=FLOWS))
    sizes = random.lognormal(11, {"poisson": 2, "alike": 1e-4}.get(name, 1), FLOWS)
    return list(zip(*(one.tolist() for one in (starts, sources, targets * (name != "incast"), sizes)), strict=True))


def errors(flows, topology):
    crowded, exact = (
        np.array(play(FlowNetwork(topology, most), flows)) - [one[0] for one in flows] for most in (128, ALL)
    )
    return crowded / exact - 1


@given(transfers, shapes, st.integers(0, 3))
def test_with_no_tolerance_one_link_at_a_time_gives_the_same_rates(transfers, shape, most):
    topology = Topology(Fabric(**shape), HOSTS)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_TOLERANCE": 1e-9, "_PATIENCE": 0, "_RENEWAL": ALL, "_LIFETIME": ALL}.items():
            patch.setattr(model, name, value)
        crowded = play(FlowNetwork(topology, most), transfers)
    assert crowded == pytest.approx(play(FlowNetwork(topology, ALL), transfers), abs=1000)


@pytest.mark.parametrize("name", ["incast", "all-to-all", "alike", "poisson"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"oversubscription": 2},
        {"routing": "spray", "failed_links": (Link(leaf=0, spine=1),)},
        {"routing": "minimal"},
    ],
    ids=["star", "ecmp", "spray", "dragonfly"],
)
def test_all_but_one_flow_in_a_hundred_are_within_a_hundredth(name, keys):
    off = abs(errors(pattern(name, 32), Topology(Fabric(**keys), 32)))
    assert 0 < np.quantile(off, 0.99) < 0.01


def test_adaptive_routes_keep_the_mean_and_deliver_every_byte():
    flows, topology = pattern("poisson", 72), Topology(Fabric(topology="dragonfly"), 72)
    assert abs(errors(flows, topology).mean()) < 0.02
    network = FlowNetwork(topology)
    play(network, flows)
    _, _, targets, sizes = zip(*flows, strict=True)
    assert network.carried()[72:144] == pytest.approx(np.bincount(targets, sizes))
