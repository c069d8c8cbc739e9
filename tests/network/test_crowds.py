"""The flow model with so many transfers in flight that it shares one link at a time."""

from random import Random

import numpy as np
import pytest
from network.fabrics import play

from dryserve.network.flow import model
from dryserve.network.flow.model import FlowNetwork
from dryserve.network.keys.fabric import Fabric, Link, SlowLink
from dryserve.network.topologies.clos import Topology
from dryserve.units import US

ALL = 1 << 30
FLOWS = 1500
SHAPES = {
    "star": {},
    "ecmp": {"oversubscription": 4, "slow_links": (SlowLink(host=1, gbps=100),)},
    "spray": {"routing": "spray", "failed_links": (Link(leaf=0, spine=1),)},
    "dragonfly": {"routing": "minimal"},
}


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


def test_with_no_tolerance_one_link_at_a_time_gives_the_same_rates(monkeypatch):
    """Many flows start and end together, so that links fall idle between two sharings."""
    monkeypatch.setattr(model, "_TOLERANCE", 1e-9)
    monkeypatch.setattr(model, "_PATIENCE", 0)
    for dice in map(Random, range(200)):
        hosts = dice.choice([8, 16, 40, 72])
        topology = Topology(Fabric(**dice.choice(list(SHAPES.values()))), hosts)
        flows = sorted(
            (
                dice.choice([0, dice.randrange(100 * US), dice.randrange(5) * 20 * US]),
                dice.randrange(hosts),
                dice.randrange(hosts),
                dice.choice([0, 1000, 50_000, dice.randrange(10**6)]),
            )
            for _ in range(dice.choice([20, 100, 300]))
        )
        monkeypatch.setattr(model, "_LIFETIME", dice.choice([0.02, ALL]))
        monkeypatch.setattr(model, "_RENEWAL", dice.choice([0.25, ALL]))
        crowded = play(FlowNetwork(topology, dice.choice([0, 3, 20])), flows)
        assert crowded == pytest.approx(play(FlowNetwork(topology, ALL), flows), abs=1000)


@pytest.mark.parametrize("name", ["incast", "all-to-all", "alike", "poisson"])
@pytest.mark.parametrize("shape", SHAPES)
def test_all_but_one_flow_in_a_hundred_are_within_a_hundredth(name, shape):
    off = abs(errors(pattern(name, 32), Topology(Fabric(**SHAPES[shape]), 32)))
    assert 0 < np.quantile(off, 0.99) < 0.01


def test_adaptive_routes_keep_the_mean_and_deliver_every_byte():
    flows, topology = pattern("poisson", 72), Topology(Fabric(topology="dragonfly"), 72)
    assert abs(errors(flows, topology).mean()) < 0.02
    network = FlowNetwork(topology)
    play(network, flows)
    _, _, targets, sizes = zip(*flows, strict=True)
    assert network.carried()[72:144] == pytest.approx(np.bincount(targets, sizes))
