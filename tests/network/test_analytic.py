import runpy
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dryserve.catalog.hardware import find_gpu, find_node, links
from dryserve.errors import InputError
from dryserve.network.collectives.analytic import Collectives

ROOT = Path(__file__).parents[2]
MEASURED = ROOT.parent / "shared" / "network" / "measured"
GB = 1e9
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "hand_off")


def collectives(gpu, ranks, node=(), **settings):
    return Collectives(find_node(find_gpu(gpu), dict(node)), ranks, **settings)


def test_one_rank_sends_nothing():
    alone = collectives("dgx-spark", 1)
    assert alone.all_reduce(GB).seconds == alone.all_gather(GB).seconds == alone.all_to_all(GB).seconds == 0


def test_a_ring_on_a_switch():
    ring, link = collectives("a100-sxm-80gb", 4), links()["nvlink3"]
    simple = link.ring["Simple"]
    for exchange, steps in ((ring.all_reduce(GB), 6), (ring.all_gather(GB), 3), (ring.reduce_scatter(GB), 3)):
        latency = (simple.base_us + steps * simple.hop_us) * 1e-6
        assert exchange.seconds == pytest.approx(latency + (steps + link.own_part) / 4 / (300 * link.efficiency))
        assert not exchange.crosses_nodes


def test_a_small_buffer_takes_one_hop():
    link = links()["nvlink4"]
    expected = (link.latency_us + 4 * link.rank_us) * 1e-6 + 3e4 / (450e9 * link.one_shot_efficiency)
    assert collectives("h100-sxm", 4).all_reduce(1e4).seconds == pytest.approx(expected)


@pytest.mark.parametrize(
    ("gpu", "ranks", "custom", "size", "name", "protocol"),
    [
        ("h100-sxm", 8, True, 1e4, "one-shot", ""),
        ("h100-sxm", 8, True, 4e6, "two-shot", ""),
        ("h100-sxm", 8, True, GB, "nvls", "Simple"),
        ("h100-sxm", 8, False, 1e4, "ring", "LL"),
        ("h100-sxm", 8, False, 8e6, "ring", "LL128"),
        ("h100-sxm", 2, True, GB, "ring", "Simple"),
        ("a100-sxm-80gb", 8, True, 2**23, "ring", "LL128"),
        ("l40s", 4, True, 1e3, "ring", "LL"),
        ("h100-sxm", 64, True, 1e4, "tree", "LL"),
        ("h100-sxm", 64, True, 4e6, "tree", "LL128"),
        ("h100-sxm", 16, True, GB, "nvls-tree", "Simple"),
        ("a100-sxm-80gb", 64, True, 10 * GB, "ring", "Simple"),
    ],
)
def test_the_algorithm_follows_the_size(gpu, ranks, custom, size, name, protocol):
    assert collectives(gpu, ranks, custom=custom).all_reduce(size).algorithm[:2] == (name, protocol)


def test_the_factors_slow_what_they_name():
    plain, late, slow = (collectives("h100-sxm", 8, **given) for given in ({}, {"ring_latency": 2}, {"link_time": 2}))
    extra = links()["nvlink4"].two_shot_us * 1e-6
    assert late.all_reduce(4e6).seconds == pytest.approx(plain.all_reduce(4e6).seconds + extra)
    assert late.all_reduce(1e4).seconds == plain.all_reduce(1e4).seconds
    assert slow.all_gather(GB).seconds == pytest.approx(plain.all_gather(2 * GB).seconds)


def test_each_hop_between_nodes_crosses_two_cables():
    near, far = (collectives("h100-sxm", 64, link_us=delay).all_reduce(8).seconds for delay in (1, 3))
    assert far - near == pytest.approx(6 * 2 * 2e-6)  # up and down a tree of three levels


def test_more_ranks_open_links_in_a_mesh_and_share_one_over_pcie():
    assert collectives("mi300x", 8).all_reduce(GB).seconds < collectives("mi300x", 2).all_reduce(GB).seconds / 3
    assert collectives("l40s", 8).all_reduce(GB).seconds > collectives("l40s", 2).all_reduce(GB).seconds * 7


def test_ranks_past_a_node_use_its_nics():
    assert collectives("dgx-spark", 2).all_reduce(GB).seconds == pytest.approx(1 / (25 * 0.9), rel=0.002)
    one, eight = (collectives("h100-sxm", 16, {"nics": nics}).all_reduce(GB).seconds for nics in (1, 8))
    assert one > 3 * eight
    with pytest.raises(InputError, match="no NIC"):
        collectives("h100-sxm", 16, {"nics": 0})
    with pytest.raises(InputError, match="no NIC"):
        collectives("h100-sxm", 8, {"nics": 0}).hand_off(GB)


def test_only_some_stages_hand_off_between_nodes():
    stages = collectives("h100-sxm", 4)
    assert [stages.hand_off(GB, stage).crosses_nodes for stage in range(4)] == [False, True, False, True]
    assert stages.hand_off(GB, 1).seconds == pytest.approx(1 / (4 * 50 * 0.9), rel=0.01)
    assert stages.hand_off(GB, 1).ranks == 8


@pytest.mark.parametrize("ranks", [4, 16, 20])
def test_equal_parts_cost_what_a_uniform_all_to_all_does(ranks):
    group = collectives("h100-sxm", ranks)
    expected = pytest.approx(group.all_to_all(GB).seconds)
    assert group.all_to_all_v(lambda source, target: GB / ranks).seconds == expected
    assert group.all_to_all_v([[GB / ranks] * ranks] * ranks).seconds == expected


def test_one_receiver_of_everything_sets_the_pace():
    incast = collectives("dgx-spark", 5).all_to_all_v(lambda source, target: GB * (target == 0))
    assert incast.seconds == pytest.approx(4 / (25 * 0.9), rel=0.001)
    assert incast.kind != collectives("dgx-spark", 5).all_to_all_v(lambda source, target: GB / 5).kind


def test_near_sizes_are_of_one_kind():
    first, near, far = (collectives("h100-sxm", 16).all_reduce(size * 2**30).kind for size in (1, 1.1, 2))
    assert first == near != far


@given(
    st.sampled_from(["a100-sxm-80gb", "h100-sxm", "b200", "gb200", "l40s", "rtx-5090", "mi300x", "dgx-spark"]),
    st.integers(1, 100),
    st.sampled_from(OPERATIONS),
    st.floats(0, 32),
)
def test_more_bytes_never_take_less_time(gpu, ranks, operation, power):
    price = getattr(collectives(gpu, ranks), operation)
    assert price(2**power).seconds <= price(1.3 * 2**power).seconds


def test_pricing_imports_no_numpy():
    code = "import sys, dryserve.network.collectives.analytic; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not MEASURED.is_dir(), reason="the measurements are in ../shared, which is absent")
def test_rows_left_out_of_the_fit_are_within_a_tenth():
    script = runpy.run_path(str(ROOT / "scripts/fit_collectives.py"))
    rows = [row for row in script["read_rows"](MEASURED) if row.left_out]
    errors = abs(script["ratios"](rows) - 1)
    assert len(errors) > 1000
    assert median(errors) < 0.1
    for labels in ([row.op for row in rows], [row.fits for row in rows]):
        for label in set(labels) - {""}:
            assert median(error for error, own in zip(errors, labels, strict=True) if own == label) < 0.1, label
