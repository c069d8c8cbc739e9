"""GOAL files on a star, against times that can be worked out by hand: 20 ps a byte, and 2 us end to end."""

import pytest

from dryserve.network.fabric import Fabric
from dryserve.network.formats.flows import read_flows
from dryserve.network.open_loop import run_schedule

KIB, MIB = 1 << 10, 1 << 20
FLOW, IDEAL = Fabric(), Fabric(transport="ideal")


@pytest.fixture
def duration(tmp_path):
    def run(ranks, fabric=FLOW):
        """Each rank is a list of stages, and each stage a list of operations that wait for the stage before."""
        lines = [f"num_ranks {len(ranks)}"]
        for rank, stages in enumerate(ranks):
            lines.append(f"rank {rank} {{")
            for at, stage in enumerate(stages):
                for one, operation in enumerate(stage):
                    lines.append(f"s{at}_{one}: {operation}")
                    lines += [f"s{at}_{one} requires s{at - 1}_{n}" for n in range(len(stages[at - 1]) if at else 0)]
            lines.append("}")
        (tmp_path / "run.goal").write_text("\n".join(lines))
        return pytest.approx(run_schedule(read_flows(str(tmp_path / "run.goal")), fabric)["duration_us"] * 1e6, abs=10)

    return run


def ring(rank, ranks, size):
    part = size // ranks
    return [[f"send {part}b to {(rank + 1) % ranks}", f"recv {part}b from {(rank - 1) % ranks}"]] * 2 * (ranks - 1)


@pytest.mark.parametrize(
    ("workers", "gbps", "ps"), [(4, 400, 171_773_160), (8, 400, 339_545_320), (4, 100, 675_089_640)]
)
def test_scatter_and_gather(duration, workers, gbps, ps):
    others = range(1, workers + 1)
    root = [[*(f"send {MIB}b to {one}" for one in others), *(f"recv {MIB}b from {one}" for one in others)]]
    worker = [[f"recv {MIB}b from 0"], ["calc 0"], [f"send {MIB}b to 0"]]
    assert duration([root, *[worker] * workers], Fabric(link_gbps=gbps)) == ps


def test_a_token_through_a_pipeline(duration):
    stages = [[[f"recv 16384b from {at - 1}"], ["calc 390625"], [f"send 16384b to {at + 1}"]] for at in range(8)]
    stages[0] = [*stages[0][1:], ["recv 64b from 7"]]
    stages[7][2] = ["send 64b to 0"]
    assert duration(stages) == 3_143_295_040


@pytest.mark.parametrize(("ranks", "ps"), [(2, 5_310_720), (4, 13_966_080), (8, 30_293_760)])
def test_ring_all_reduce(duration, ranks, ps):
    assert duration([ring(rank, ranks, 64 * KIB) for rank in range(ranks)]) == ps


@pytest.mark.parametrize(("fabric", "ps"), [(FLOW, 2_485_904_640), (IDEAL, 2_562_745_600)])
def test_a_decode_step_of_32_layers_on_8_ranks(duration, fabric, ps):
    assert duration([[["calc 17097"], *ring(rank, 8, 64 * KIB) * 2] * 32 for rank in range(8)], fabric) == ps


def test_packets_add_headers_and_one_store_and_forward_to_a_large_ring(duration):
    ranks = [ring(rank, 8, 16 * MIB) for rank in range(8)]
    assert duration(ranks, IDEAL) == duration(ranks).expected + (42_980_665_600 - 42_318_915_840) // 64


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
    def exchange(rank):
        return [f"{way} {peer}" for peer in range(ranks) if peer != rank for way in ways]

    ways = f"send {size}b to", f"recv {size}b from"
    assert duration([[exchange(rank)] for rank in range(ranks)]) == ps


@pytest.mark.parametrize(
    ("ranks", "gbps", "ps"), [(2, 400, 82_003_040), (2, 200, 123_946_080), (4, 400, 134_974_560), (4, 200, 197_889_120)]
)
def test_two_layers_of_compute_and_all_reduces(duration, ranks, gbps, ps):
    layers = [[["calc 12030"], *ring(rank, ranks, 512 * KIB) * 2] * 2 for rank in range(ranks)]
    assert duration(layers, Fabric(link_gbps=gbps)) == ps
