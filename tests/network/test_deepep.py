import runpy
from pathlib import Path
from statistics import mean, median

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryserve.catalog.hardware import Node
from dryserve.errors import InputError
from dryserve.network.build import build_network
from dryserve.network.keys.fabric import Fabric
from dryserve.network.moe.deepep import DeepEp, default_constants
from dryserve.network.moe.experts import Router, place
from dryserve.network.topologies.clos import Topology
from dryserve.units import SECOND

NODE = Node(gpus=8, link="nvlink4", nics=8, nic_gbps=400)


def placed(ranks, skew=0.67, redundant=0, balanced=False):
    return place(Router(256, 8, skew, 8, 4), ranks, 8, redundant, balanced)


def exchanges(tokens, low_latency=True, node=NODE, **keys):
    return DeepEp(node, placed(len(tokens), **keys), low_latency, 7168).exchanges(tuple(tokens))


def on_a_star(exchange, draw):
    (phase,) = exchange.phases(draw)
    network = build_network(Fabric(), Topology(Fabric(), exchange.ranks))
    for flow in zip(phase.sources, phase.targets, phase.sizes, strict=True):
        network.start(*flow, 0)
    left, now = len(phase.sizes), 0
    while left:
        now = network.next_event()
        left -= len(network.advance(now))
    return phase.wait + max(phase.floor, now / SECOND)


@pytest.mark.parametrize("low_latency", [True, False])
@pytest.mark.parametrize("keys", [{"skew": 0}, {}, {"redundant": 64, "balanced": True}])
@pytest.mark.parametrize(
    "tokens",
    [[4] * 32, [128] * 32, [1] + [0] * 63, [2048] + [0] * 63, [256] * 3 + [3] * 29, [1024] * 16, ([256] + [0] * 7) * 4],
    ids=["few", "many", "one", "one prefill", "mixed", "two nodes", "one rail"],
)
def test_the_closed_form_is_the_time_of_the_flows_on_an_idle_star(tokens, keys, low_latency):
    for exchange in exchanges(tokens, low_latency, **keys):
        assert mean(on_a_star(exchange, draw) for draw in range(4)) == pytest.approx(exchange.seconds, rel=0.1)


def test_a_thousand_ranks_that_are_mostly_idle():
    dispatch, _ = exchanges(([1] + [0] * 15) * 64, redundant=768, balanced=True)
    assert 480 <= len(dispatch.phases(0)[0].sizes) <= 64 * 8
    assert on_a_star(dispatch, 0) == pytest.approx(dispatch.seconds, rel=0.1)


@given(st.lists(st.sampled_from([0, 0, 1, 7, 300]), min_size=9, max_size=40), st.booleans(), st.integers(0, 2**40))
@settings(max_examples=40)
def test_a_combine_retraces_its_dispatch_in_16_bits(tokens, low_latency, draw):
    (there,), (back,) = (exchange.phases(draw) for exchange in exchanges(tokens, low_latency))
    assert (there.sources, there.targets) == (back.targets, back.sources)
    assert [size / 7408 for size in there.sizes] == [size / 14352 for size in back.sizes]
    pairs = list(zip(there.sources, there.targets, strict=True))
    assert len(set(pairs)) == len(pairs)
    assert all(tokens[source] and source // 8 != target // 8 and target < len(tokens) for source, target in pairs)


def test_low_latency_sends_a_message_for_each_expert():
    (phase,) = exchanges([128] * 64, skew=0)[0].phases(0)
    assert sum(phase.sizes) / 7408 == pytest.approx(64 * 128 * 8 * 7 / 8, rel=0.01)


def test_normal_mode_keeps_to_its_rail_and_to_four_nodes():
    (phase,) = exchanges([4096] * 64, low_latency=False, skew=0)[0].phases(0)
    assert all(source % 8 == target % 8 for source, target in zip(phase.sources, phase.targets, strict=True))
    assert 3.5 < sum(phase.sizes) / 7408 / (64 * 4096 * 7 / 8) <= 4


def test_a_draw_repeats_and_another_differs():
    dispatch, _ = exchanges([8] * 32)
    assert dispatch.varies
    assert dispatch.phases(1) == dispatch.phases(1) != dispatch.phases(2)


def test_one_node_puts_nothing_on_the_fabric_and_several_need_nics():
    dispatch, _ = exchanges([8] * 8)
    assert not dispatch.crosses_nodes
    assert [(phase.wait, phase.sizes) for phase in dispatch.phases(0)] == [(dispatch.seconds, ())]
    with pytest.raises(InputError, match="no NIC"):
        exchanges([8] * 16, node=Node(gpus=8, link="nvlink4", nics=0))


@given(st.sampled_from([8, 16, 64, 256]), st.floats(0, 100), st.booleans(), st.booleans())
@settings(max_examples=30)
def test_every_token_reaches_all_its_experts(ranks, skew, spare, balanced):
    rates = placed(ranks, skew, ranks * spare, balanced).rows.rates
    assert rates.sum() == pytest.approx(8)
    assert np.all(rates >= 0)


def test_eplb_evens_the_ranks_and_redundant_experts_split_the_hottest():
    def hottest(**keys):
        return placed(128, **keys).rows.rates.max() * 128 / 8

    assert hottest(skew=0) == pytest.approx(1)
    assert hottest(skew=2) > hottest() > hottest(balanced=True) > 1.2 > hottest(balanced=True, redundant=128)


def test_times_left_out_of_the_fit_are_within_15_percent(shared):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fit_deepep.py"))
    measured = list(script["rows"](shared / "network" / "measured"))
    assert script["fit"](measured) == default_constants()
    errors = script["errors"](measured, default_constants())
    assert len(errors) == 3
    assert all(median(found) < 0.15 for found in errors.values())
