"""What is remembered of a transfer never changes a result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from network.fabrics import HOSTS, build, hosts, shapes

from dryserve.network import repeats
from dryserve.network.keys.devices import Nic
from dryserve.network.keys.scale_up import PRESETS
from dryserve.network.repeats import Repeats
from dryserve.network.shared.domains import _domain
from dryserve.network.topologies.scale_up import scale_up_network
from dryserve.units import MIB, NEVER, US

flows = st.lists(st.tuples(hosts, st.just(0) | hosts, st.integers(1, 300_000)), min_size=1, max_size=6)
gaps = st.sampled_from([0, 1, 3 * US, 20 * US, 1000 * US, 1000 * US])


@st.composite
def repeating(draw):
    kinds = draw(st.lists(flows, min_size=1, max_size=3))
    return draw(st.lists(st.tuples(gaps, st.sampled_from(kinds)), min_size=4, max_size=16))


def ends(network, transfers):
    now, found = 0, {}
    for gap, flows in [*transfers, (NEVER, None)]:
        now = min(now + gap, NEVER)
        while gap and (reached := network.run_until(now))[1]:
            found |= dict.fromkeys(reached[1], reached[0])
        if flows:
            network.start_many(*zip(*flows, strict=True), now)
    return [found[number + 1] for number in range(len(transfers))]


@given(repeating(), shapes, st.sampled_from([{"transport": "ideal"}, {"transport": "pfc", "pause_bytes": 10_000}]))
def test_repeats_end_and_count_as_if_they_were_simulated(transfers, shape, keys):
    plain, remembering = build(**keys, **shape), Repeats(build(**keys, **shape))
    assert ends(remembering, transfers) == ends(plain, transfers)
    assert remembering.counters() == plain.counters()


def test_a_transfer_alone_is_simulated_once_until_the_memory_is_full(monkeypatch):
    def packets():
        network = build(transport="pfc")
        ends(Repeats(network), [(100 * US, [(0, target, 4096)]) for target in (1, 2, 3, 1, 2, 3)])
        return network.counters()["packets"]

    assert packets() == 3
    monkeypatch.setattr(repeats, "_MOST_BYTES", 1000)
    assert packets() == 6


def test_a_transfer_that_is_joined_after_its_true_end_ends_then():
    network = Repeats(build(transport="pfc"), lambda flows: 100 * US)
    assert ends(network, [(0, [(0, 1, 1)]), (50 * US, [(2, 3, 1)])])[0] == 50 * US


@given(repeating(), st.sampled_from([Nic(), Nic(submit="proxy", message_bytes=1000), Nic(context_cache=1)]))
def test_nics_take_the_same_time_when_they_remember_nothing(transfers, nic):
    remembered = ends(build(nic=nic), transfers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats.Memo, "keep", lambda *_: None)
        assert ends(build(nic=nic), transfers) == remembered


@pytest.mark.parametrize("preset", ["dgx-a100", "dgx-h100", "mi300x"])
@pytest.mark.parametrize("sigma", [0, 0.5])
def test_a_large_burst_alone_in_a_node_takes_the_time_of_its_packets(preset, sigma):
    sources, targets = np.nonzero(1 - np.eye(HOSTS))
    sizes = np.random.default_rng(0).lognormal(0, sigma, len(sources)) * MIB / 4
    burst, wiring = [(0, list(zip(sources, targets, sizes, strict=True)))], PRESETS[preset]
    fluid = _domain(wiring, "packet")
    assert ends(fluid, burst) == pytest.approx(ends(scale_up_network(wiring, HOSTS, "packet")[1], burst), rel=0.02)
    assert not fluid.counters()["packets"]
