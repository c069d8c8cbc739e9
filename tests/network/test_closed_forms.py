"""GOAL files on a star, against times that can be worked out by hand: 20 ps a byte, and 2 us end to end."""

import pytest
from goal_files import duration_ps

from dryserve.network.keys.fabric import Fabric

KIB, MIB = 1 << 10, 1 << 20
FLOW, IDEAL = Fabric(), Fabric(transport="ideal")


@pytest.fixture
def duration(tmp_path):
    def run(ranks, fabric=FLOW):
        return pytest.approx(duration_ps(tmp_path, ranks, fabric), abs=100)

    return run


def ring(rank, ranks, size):
    part = size // ranks
    return [[f"send {part}b to {(rank + 1) % ranks}", f"recv {part}b from {(rank - 1) % ranks}"]] * 2 * (ranks - 1)


def exchange(rank, ranks, size):
    ways = f"send {size}b to", f"recv {size}b from"
    return [f"{way} {peer}" for peer in range(ranks) if peer != rank for way in ways]


@pytest.mark.parametrize(
    ("workers", "gbps", "ps"), [(4, 400, 171_773_160), (8, 400, 339_545_320), (4, 100, 675_089_640)]
)
def test_scatter_and_gather(duration, workers, gbps, ps):
    others = range(1, workers + 1)
    root = [[*(f"send {MIB}b to {one}" for one in others), *(f"recv {MIB}b from {one}" for one in others)]]
    worker = [[f"recv {MIB}b from 0"], ["calc 0"], [f"send {MIB}b to 0"]]
    assert duration([root, *[worker] * workers], Fabric(link_gbps=gbps)) == ps


@pytest.mark.parametrize(("tokens", "ns", "ps"), [(1, 390_625, 3_143_295_040), (1024, 1_828_571, 16_993_379_520)])
def test_tokens_through_a_pipeline(duration, tokens, ns, ps):
    size = 16 * KIB * tokens
    stages = [[[f"recv {size}b from {at - 1}"], [f"calc {ns}"], [f"send {size}b to {at + 1}"]] for at in range(8)]
    stages[0] = [*stages[0][1:], ["recv 64b from 7"]]
    stages[7][2] = ["send 64b to 0"]
    assert duration(stages) == ps


@pytest.mark.parametrize(("ranks", "ps"), [(2, 5_310_720), (4, 13_966_080), (8, 30_293_760)])
def test_ring_all_reduce(duration, ranks, ps):
    assert duration([ring(rank, ranks, 64 * KIB) for rank in range(ranks)]) == ps


@pytest.mark.parametrize(
    ("fabric", "ranks", "tokens", "ns", "ps"),
    [
        (FLOW, 2, 8, 50_802, 1_965_550_080),
        (FLOW, 4, 8, 28_332, 1_800_453_120),
        (FLOW, 8, 8, 17_097, 2_485_904_640),
        (IDEAL, 8, 8, 17_097, 2_562_745_600),
        (FLOW, 2, 2048, 368_166, 33_512_148_480),
        (FLOW, 4, 2048, 184_096, 38_871_326_720),
        (FLOW, 8, 2048, 92_061, 42_318_915_840),
        (IDEAL, 8, 2048, 92_061, 42_980_665_600),
    ],
)
def test_a_dense_step_of_32_layers(duration, fabric, ranks, tokens, ns, ps):
    layers = [[[f"calc {ns}"], *ring(rank, ranks, 8 * KIB * tokens) * 2] * 32 for rank in range(ranks)]
    assert duration(layers, fabric) == ps


@pytest.mark.parametrize(
    ("ranks", "size", "ps"),
    [
        (2, 64 * KIB, 3_310_720),
        (4, 64 * KIB, 5_932_161),
        (8, 64 * KIB, 11_175_041),
        (2, 16 * MIB, 337_544_320),
        (4, 16 * MIB, 1_008_632_961),
        (8, 16 * MIB, 2_350_810_241),
    ],
)
def test_all_to_all(duration, ranks, size, ps):
    assert duration([[exchange(rank, ranks, size)] for rank in range(ranks)]) == ps


@pytest.mark.parametrize(
    ("ranks", "ns", "ps"), [(2, 16_852, 563_362_560), (4, 12_358, 486_963_888), (8, 10_111, 448_764_528)]
)
def test_a_decode_step_of_24_expert_layers(duration, ranks, ns, ps):
    size = 8 * 8 * 2048 // ranks
    assert duration([[[f"calc {ns}"], *[exchange(rank, ranks, size)] * 2] * 24 for rank in range(ranks)]) == ps


@pytest.mark.parametrize(
    ("ranks", "gbps", "ps"), [(2, 400, 82_003_040), (2, 200, 123_946_080), (4, 400, 134_974_560), (4, 200, 197_889_120)]
)
def test_two_layers_of_compute_and_all_reduces(duration, ranks, gbps, ps):
    layers = [[["calc 12030"], *ring(rank, ranks, 512 * KIB) * 2] * 2 for rank in range(ranks)]
    assert duration(layers, Fabric(link_gbps=gbps)) == ps
