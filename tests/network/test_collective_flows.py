from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dryserve.catalog.hardware import Node
from dryserve.network.build import build_network
from dryserve.network.collectives.analytic import Collectives
from dryserve.network.collectives.rails import Rails
from dryserve.network.keys.fabric import Fabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER, SECOND

GB = 1e9
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "hand_off")
nodes = st.builds(
    Node,
    gpus=st.sampled_from([1, 4, 8]),
    link=st.sampled_from(["nvlink3", "nvlink4", "pcie5", "infinity-fabric3"]),
    nics=st.sampled_from([1, 3, 8]),
    nic_gbps=st.sampled_from([25, 400]),
)


def play(exchange, node, link_us=1, first=0, floors=True):
    """The seconds that the phases take on an idle star."""
    fabric, nic = Fabric(model="flow", link_gbps=node.nic_gbps, link_us=link_us), Rails(node, 1).nic
    topology = Topology(fabric, nic(first + exchange.ranks) + 1)
    total = 0
    for phase in exchange.phases(0):
        network, end = build_network(fabric, topology), 0
        for source, target, size in zip(phase.sources, phase.targets, phase.sizes, strict=True):
            assert (first + source) // node.gpus != (first + target) // node.gpus
            assert max(source, target) < exchange.ranks
            network.start(nic(first + source), nic(first + target), size, 0)
        while (reached := network.run_until(NEVER))[1]:
            end = reached[0]
        assert phase.wait >= 0
        total += phase.repeat * (phase.wait + max(end / SECOND, phase.floor if floors else 0))
    return total


@given(nodes, st.integers(2, 24), st.sampled_from(OPERATIONS), st.integers(3, 32), st.sampled_from([0, 1, 10]))
def test_the_phases_take_the_closed_form_on_an_idle_star(node, ranks, operation, power, link_us):
    exchange = getattr(Collectives(node, ranks, link_us=link_us), operation)(2**power)
    assert play(exchange, node, link_us) == pytest.approx(exchange.seconds, rel=0.02)
    assert exchange.crosses_nodes == any(phase.sources for phase in exchange.phases(0))


@given(nodes, st.integers(1, 12), st.integers(0, 7))
def test_so_does_a_later_stage_hand_off(node, ranks, stage):
    exchange = Collectives(node, ranks).hand_off(GB, stage)
    assert play(exchange, node, first=stage * ranks) == pytest.approx(exchange.seconds, rel=0.02)


@given(nodes, st.integers(2, 20), st.integers(0, 99))
def test_so_does_an_uneven_all_to_all(node, ranks, seed):
    draw = Random(seed)
    sizes = [[draw.choice([0, 1e6, 1e7]) for _ in range(ranks)] for _ in range(ranks)]
    exchange = Collectives(node, ranks).all_to_all_v(sizes)
    assert play(exchange, node) == pytest.approx(exchange.seconds, rel=0.1)
    leaving = [size for a, row in enumerate(sizes) for b, size in enumerate(row) if a // node.gpus != b // node.gpus]
    flags = 2 if exchange.algorithm.protocol == "LL" else 1
    assert sum(sum(phase.sizes) for phase in exchange.phases(0)) == pytest.approx(flags * sum(leaving))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("ranks", [16, 24, 64])
def test_large_flows_alone_account_for_all_but_the_headers(operation, ranks):
    node = Node(8, "nvlink5", 4, 100)
    exchange = getattr(Collectives(node, ranks), operation)(100 * GB)
    assert play(exchange, node, floors=False) == pytest.approx(0.9 * exchange.seconds, rel=0.01)


def test_a_ring_keeps_to_its_rails_and_waits_for_each_hop():
    _, hops = Collectives(Node(4, "nvlink4", 2, 400), 12).all_gather(12 * GB).phases(0)
    assert list(zip(hops.sources, hops.targets, strict=True)) == [(0, 4), (2, 6), (4, 8), (6, 10), (8, 0), (10, 2)]
    assert hops.repeat == 2
    assert hops.sizes == pytest.approx([11 * GB / 2 / 2] * 6)


@pytest.mark.parametrize("count", range(2, 20))
def test_two_trees_reach_every_node_and_none_has_more_than_two_children(count):
    edges = Rails(Node(1, "none", 1, 400), count).trees(1, up=True)
    for tree, root in ((edges[: count - 1], 0), (edges[count - 1 :], 1 if count % 2 else count - 1)):
        reached = {root}
        for _ in range(count):
            reached |= {child for child, parent, _ in tree if parent in reached}
        assert reached == set(range(count))
    assert max(Counter(parent for _, parent, _ in edges).values()) == min(2, count - 1)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("size", [1e3, 1e7, 1e11])
def test_a_thousand_ranks_need_few_rounds_and_flows(operation, size):
    phases = getattr(Collectives(Node(8, "nvlink5", 8, 400), 1024), operation)(size).phases(0)
    assert sum(phase.repeat for phase in phases) <= 32
    assert max(len(phase.sizes) for phase in phases) <= 8 * 1024
