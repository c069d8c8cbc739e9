"""Serving on the links inside a node."""

import csv
import json
import runpy
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import pytest

import dryserve
from dryserve.catalog.hardware import Node
from dryserve.cli.main import main
from dryserve.errors import InputError
from dryserve.network.build import build_network
from dryserve.network.collectives.analytic import Collectives
from dryserve.network.collectives.exchange import Use
from dryserve.network.keys.fabric import Fabric
from dryserve.network.keys.scale_up import PRESETS, ScaleUp, resolve
from dryserve.network.shared.domains import DomainWire
from dryserve.network.shared.fabric import SharedFabric
from dryserve.network.shared.sites import by_node
from dryserve.network.topologies.clos import Topology
from dryserve.network.topologies.scale_up import scale_up_network
from dryserve.units import NEVER, SECOND

ROOT = Path(__file__).resolve().parents[2]
MEASURED = ROOT.parent / "shared/network/measured"
measured = pytest.mark.skipif(not MEASURED.is_dir(), reason="the measured timings are not part of the repository")
LLAMA = "vllm serve meta-llama/Llama-3.1-8B-Instruct"
MIXTURE = "vllm serve Qwen/Qwen3-30B-A3B --enable-expert-parallel --all2all-backend deepep_"
LATENCIES = ("mean_ttft_ms", "mean_tpot_ms")
MODELS = ["flow", "packet"]


def summary(network, serve=LLAMA + " -tp 8", gpu="h100-sxm", **keys):
    workload = {"requests": 6, "input_tokens": 1000, "output_tokens": 6, "rate": 100}
    return dryserve.simulate({"gpu": gpu, "serve": serve, "network": network, "workload": workload} | keys).summary


def wired(keys):
    """A burst, so that times change no batch, in chunks that fit CUDA graphs, so that launches hide no link."""
    burst = {"requests": 6, "input_tokens": 1000, "output_tokens": 6}
    return summary({"scale_up": keys}, LLAMA + " -tp 8 --max-num-batched-tokens 512", workload=burst)


@cache
def usual():
    return wired({})


def shared(wiring, model):
    keys = Fabric(model=model)
    topology = Topology(keys, 2)
    fabric = SharedFabric(keys, topology, build_network(keys, topology))
    fabric.wire = DomainWire(fabric.wire.network, keys, lambda node: wiring)
    return fabric


def start(fabric, wiring, exchange):
    ranks = list(range(exchange.ranks))
    site = fabric.add_pipeline([[0] * len(ranks)], [[0] * len(ranks)], [ranks], wiring)
    return fabric.start_step(site, 1, [Use(exchange, 1)], round(exchange.seconds * SECOND), 0)


def ends(fabric, count):
    found = {}
    while len(found) < count:
        now, ended = fabric.run_until(NEVER)
        found |= dict.fromkeys(ended, now / SECOND)
    return found


def copies(*flows):
    return by_node(*map(np.array, zip(*flows, strict=True)))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("gpu", "serve"),
    [
        ("h100-sxm", LLAMA + " -tp 8"),
        ("h100-sxm", LLAMA + " -tp 8 --disable-custom-all-reduce"),
        ("h100-sxm", LLAMA + " -tp 16"),
        ("a100-sxm-80gb", LLAMA + " -tp 2 -pp 2"),
        ("mi300x", LLAMA + " -tp 4 -dp 2"),
        ("b200", MIXTURE + "high_throughput -dp 8"),
        ("gb200", MIXTURE + "low_latency -dp 16"),
    ],
)
def test_a_nodes_own_idle_wiring_agrees_with_the_closed_form(gpu, serve, model):
    closed, wired = summary({}, serve, gpu), summary({"scale_up": {}, "model": model}, serve, gpu)
    assert any(link["name"].startswith("node ") for link in wired["network"]["links"])
    for name in LATENCIES:
        assert wired[name] == pytest.approx(closed[name], rel=0.02)


@pytest.mark.parametrize(
    ("keys", "slower"),
    [
        ({"links": 9}, True),
        ({"links": 36}, False),
        ({"link_gb_s": 10}, True),
        ({"link_gb_s": 50}, False),
        ({"link_us": 2}, True),
        ({"link_us": 0}, False),
        ({"credits": 32}, True),
        ({"payload_bytes": 32}, True),
        ({"header_bytes": 0}, False),
        ({"switches": 0}, True),
        ({"failed_switches": [1]}, True),
        ({"failed_links": [{"gpu": 1, "switch": 1, "links": 5}]}, True),
    ],
    ids=str,
)
def test_each_setting_moves_ttft_and_tpot(keys, slower):
    changed = wired(keys)
    for name in LATENCIES:
        assert (changed[name] / usual()[name] - 1) * (1 if slower else -1) > 0.003


def test_failed_links_slow_only_the_replica_on_them_and_show_as_busy():
    def run(gpu):
        failed = [{"gpu": gpu, "switch": switch, "links": 3} for switch in range(4)]
        return summary({"scale_up": {"failed_links": failed}}, LLAMA + " -tp 4")

    whole = summary({"scale_up": {}}, LLAMA + " -tp 4")
    assert run(7)["mean_ttft_ms"] == pytest.approx(whole["mean_ttft_ms"])
    assert run(2)["mean_ttft_ms"] > 1.1 * whole["mean_ttft_ms"]
    assert "GPU 2" in run(2)["network"]["links"][0]["name"]


def test_nvl72_keeps_32_gpus_off_the_nics():
    serve = MIXTURE + "low_latency -dp 32"
    nodes, rack = (summary({"scale_up": {"preset": preset}}, serve, "b200") for preset in ("dgx-b200", "nvl72"))
    assert nodes["network"]["links"][0]["name"].startswith("host ")
    assert all(link["name"].startswith("node 0,") for link in rack["network"]["links"])
    assert rack["mean_tpot_ms"] < 0.9 * nodes["mean_tpot_ms"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("preset", "link", "meets"), [("dgx-a100", "nvlink3", True), ("a100-mesh", "nvlink3-mesh", False)]
)
def test_a_copy_out_of_a_replica_meets_its_all_reduce_on_switches_but_not_in_a_mesh(preset, link, meets, model):
    wiring, exchange = PRESETS[preset], Collectives(Node(4, link), 2).all_reduce(1 << 26)
    fabric = shared(wiring, model)
    step = start(fabric, wiring, exchange)
    fabric.start_transfer([], [], [], 0, 0, copies((0, 0, 2, 3e8)))
    slowdown = ends(fabric, 2)[step] / exchange.seconds
    assert slowdown > 1.25 if meets else slowdown == pytest.approx(1)


@pytest.mark.parametrize("model", MODELS)
def test_nodes_and_nics_run_side_by_side(model):
    wiring = PRESETS["a100-mesh"]
    fabric, rate = shared(wiring, model), 4 * 25e9 * 256 / 272
    first = fabric.start_transfer([], [], [], 0, 0, copies((0, 0, 1, 1e7)))
    second = fabric.start_transfer([], [], [], 0, 0, copies((1, 0, 1, 3e7), (2, 0, 1, 2e7)))
    third = fabric.start_transfer([0], [1], [1e7], 0, 0, copies((3, 0, 1, 1e6)))
    assert ends(fabric, 3) == pytest.approx({first: 1e7 / rate, second: 3e7 / rate, third: 1e7 / 50e9}, rel=0.04)


def test_kv_transfers_in_a_node_agree_with_and_without_reuse():
    reused, simulated = (
        summary({"scale_up": {"links": 2}, "reuse": reuse}, LLAMA + " -tp 2", prefill={"replicas": 2})
        for reuse in (True, False)
    )
    assert simulated["network"]["reused_exchanges"] == 0 < reused["network"]["reused_exchanges"]
    for name in LATENCIES:
        assert reused[name] == pytest.approx(simulated[name], rel=0.05)


def test_a_kv_transfer_puts_its_bytes_on_the_pairs_link():
    links = summary({"scale_up": {}}, LLAMA, "mi300x", prefill={"replicas": 1})["network"]["links"]
    assert [link["name"] for link in links] == ["node 0, GPU 0 to GPU 1"]
    assert links[0]["gb"] == pytest.approx(6 * 1000 * 131_072 / 1e9, rel=0.02)


@pytest.mark.parametrize(
    ("gpu", "keys", "words"),
    [
        ("l40s", {}, "not NVLink or xGMI"),
        ("h100-sxm", {"failed_switches": [0, 1, 2, 3]}, "leaves no link"),
        ("h100-sxm", {"failed_switches": [4]}, "no switch 4"),
        ("h100-sxm", {"failed_links": [{"gpu": 0, "peer": 1}]}, "a gpu and a switch"),
        ("mi300x", {"failed_links": [{"gpu": 0, "peer": 1}]}, "no link is left from GPU 0 to GPU 1"),
    ],
)
def test_wiring_that_cannot_be_is_refused(gpu, keys, words):
    with pytest.raises(InputError, match=words):
        summary({"scale_up": keys}, gpu=gpu)


@pytest.mark.parametrize(("preset", "us"), [("dgx-a100", 2e7 / 12 / 25e3), ("a100-mesh", 1e7 / 4 / 25e3)])
def test_net_plays_an_incast_on_a_domain(preset, us, tmp_path, capsys):
    flows, keys = tmp_path / "flows", tmp_path / "fabric.yaml"
    flows.write_text("Nodes 4\nConnections 2\n0->3 id 1 start 0 size 10000000\n1->3 id 2 start 0 size 10000000\n")
    keys.write_text(f"scale_up: {{preset: {preset}, header_bytes: 0, link_us: 0}}")
    assert main(["net", str(flows), "--fabric", str(keys), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["duration_us"] == pytest.approx(us, rel=1e-3)
    assert main(["net", str(flows), "--fabric", str(keys)]) == 0
    assert f"{preset} domain" in capsys.readouterr().out


def test_links_are_spread_over_the_switches():
    assert resolve(ScaleUp(links=18), "dgx-h100").switch_links == (4, 5, 5, 4)
    assert resolve(ScaleUp(links=9), "dgx-h100").switch_links == (3, 2, 2, 2)


def test_the_example_gets_faster_with_every_link(capsys):
    words = ["sweep", str(ROOT / "examples/devices/scale-up.yaml"), "--set", "workload.requests=10", "--json"]
    assert main(words) == 0
    points = json.loads(capsys.readouterr().out)["candidates"]
    points.sort(key=lambda point: point["settings"]["network.scale_up.links"])
    for name in LATENCIES:
        times = [point["summary"][name] for point in points]
        assert times == sorted(set(times), reverse=True)


@measured
@pytest.mark.parametrize(("preset", "link"), [("a100-mesh", "nvlink3-mesh"), ("gh200-mesh", "nvlink4-mesh")])
def test_mesh_collectives_left_out_of_the_fit_are_within_a_tenth(preset, link):
    rows = runpy.run_path(str(ROOT / "scripts/fit_collectives.py"))["read_mesh_rows"](MEASURED)
    errors = []
    for row in rows:
        if row.left_out and row.fits == link:
            fabric = shared(PRESETS[preset], "flow")
            exchange = getattr(Collectives(row.node, row.ranks, custom=False), row.op)(row.size)
            step = start(fabric, PRESETS[preset], exchange)
            errors.append(abs(ends(fabric, 1)[step] / row.seconds - 1))
            assert fabric.wire.sent
    assert median(errors) < 0.1


@measured
@pytest.mark.parametrize("model", MODELS)
def test_copies_between_gpus_are_within_two_percent(model):
    with open(MEASURED / "simllm_p2p_and_host_copy.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["src"]]
    errors = []
    for row in rows:
        pairs = [(int(row["src"]), int(target)) for target in row["dst"].split("+")]
        pairs += [pairs[0][::-1]] * row["pattern"].startswith("two_way")
        network = scale_up_network(PRESETS["a100-mesh" if "A100" in row["gpu"] else "gh200-mesh"], 4, model)[1]
        network.start_many(*zip(*pairs, strict=True), [float(row["bytes_per_copy"])] * len(pairs), 0)
        errors.append(abs(network.run_until(NEVER)[0] / SECOND * 1e3 / float(row["time_ms"]) - 1))
    assert max(errors) < 0.02
