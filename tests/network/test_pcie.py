"""A PCIe link, and the NICs and copies that share it."""

import csv
from pathlib import Path
from statistics import median

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryserve
from dryserve.cache.bus import Way
from dryserve.catalog.hardware import find_gpu
from dryserve.deployment.bus_sharing import BusSharing
from dryserve.network.build import build_network
from dryserve.network.devices.box import build_box
from dryserve.network.devices.pcie import PcieLink
from dryserve.network.keys.devices import Pcie
from dryserve.network.keys.fabric import Fabric
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER

EXAMPLE = Path(__file__).parents[2] / "examples/devices/pcie.yaml"
PLAIN, OFFLOAD = "vllm serve Qwen/Qwen3-8B --max-model-len 8192", " --kv-offloading-size 16"
VLLM = PLAIN + OFFLOAD + " -tp 2"
SGLANG = "sglang serve --model-path Qwen/Qwen3-8B --tp 2 --enable-hierarchical-cache --hicache-ratio 8"


def bare(**keys):
    return PcieLink(Pcie(link_overhead=0, **keys))


@pytest.mark.parametrize(("limit", "size", "time"), [(128, 688, 77_188), (256, 600, 71_094), (512, 556, 68_047)])
def test_larger_packets_carry_less_overhead(limit, size, time):
    link = bare(max_payload_bytes=limit, max_read_bytes=limit)
    assert (link.read_bytes(512), link.write_time(4096)) == (size, time)


def test_reads_wait_for_a_free_tag():
    assert bare(max_payload_bytes=512, read_ns=0).read_time(512) == 8824
    times = [bare(max_payload_bytes=512, outstanding_reads=tags).read_time(16 * 512) for tags in (1, 4)]
    assert times == [16_141_184, 4_060_623]


@settings(max_examples=25)
@given(
    st.builds(
        Pcie,
        generation=st.integers(1, 6),
        lanes=st.sampled_from([1, 4, 16]),
        max_read_bytes=st.sampled_from([256, 512]),
        outstanding_reads=st.sampled_from([1, 4, 32]),
        header_credits=st.sampled_from([1, 4, 32]),
        data_credits=st.sampled_from([16, 128, 4096]),
    )
)
def test_long_runs_settle_to_the_rates_and_credits_bound_them(keys):
    link, size = PcieLink(keys), 1 << 15
    for time, rate in ((link.write_time, link.write_rate), (link.read_time, link.read_rate)):
        assert size / (time(2 * size) - time(size)) == pytest.approx(rate, rel=1e-3)
    in_flight = link.write_rate * keys.credit_return_ns * 1000
    assert in_flight <= min(keys.header_credits * keys.max_payload_bytes, keys.data_credits * 16)


def sending(model="flow", **pcie):
    fabric = msgspec.convert({"model": model, "link_gbps": 800, "pcie": pcie}, Fabric)
    network = build_network(fabric, Topology(fabric, 2))
    network.start(0, 1, 1 << 22, 0)
    return network.run_until(NEVER)[0]


@pytest.mark.parametrize(
    "worse",
    {
        "generation": 4,
        "lanes": 8,
        "max_payload_bytes": 128,
        "max_read_bytes": 128,
        "request_overhead_bytes": 64,
        "completion_overhead_bytes": 64,
        "link_overhead": 0.2,
        "outstanding_reads": 32,
        "read_ns": 5000,
        "header_credits": 16,
        "data_credits": 256,
        "credit_return_ns": 2000,
    }.items(),
    ids=str,
)
def test_every_setting_moves_a_transfer(worse):
    assert sending(**dict([worse])) > 1.05 * sending()


def test_the_packet_model_is_held_to_the_link_too():
    assert sending("packet", generation=3) == pytest.approx(sending(generation=3), rel=0.05)


def test_host_copies(shared):
    errors = []
    with (shared / "network/measured/simllm_p2p_and_host_copy.csv").open() as file:
        for row in csv.DictReader(file):
            if row["pattern"].startswith("host_"):
                gpu = find_gpu("gh200" if "GH200" in row["gpu"] else "a100-sxm-80gb")
                port = build_box("gpu", Fabric(pcie=Pcie()), gpu).ports["host"]
                errors.append(port[row["pattern"] == "host_h2d"] / 1e9 / float(row["GBps"]) - 1)
    assert median(map(abs, errors)) < 0.1


def test_a_copy_and_a_nic_take_the_link_from_each_other():
    way = Way()
    assert way.carry(0, 1000, 250, 300, True) == 0
    assert way.copy(1000, 300) == 1400  # with three quarters of the link
    assert way.carry(1000, 800, 250, 300, True) == 100  # half of its bytes go at half the link's rate
    assert way.copy(9000, 300) == 9300
    assert way.carry(10_000, 200, 180, 200, False) == 0
    assert way.copy(10_000, 300) == 10_400  # at half the rate until the transfer ends


def scenario(serve, pcie, **keys):
    prefixes = {"groups": 4, "tokens": 3900}
    workload = {"requests": 24, "input_tokens": 4000, "output_tokens": 6, "rate": 8, "shared_prefix": prefixes}
    hardware = {"gpu": "h100-sxm", "node": {"gpus": 1, "nics": 1}, "kv_tokens": 9000}
    return hardware | {"serve": serve, "workload": workload, "network": {"pcie": pcie}} | keys


def ttft(*arguments, **keys):
    return dryserve.simulate(scenario(*arguments, **keys)).summary["mean_ttft_ms"]


@pytest.mark.parametrize("serve", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_a_narrower_link_slows_a_tiers_loads(serve):
    serve = serve.replace("tp 2", "tp 1")
    assert ttft(serve, {"lanes": 2}) > 1.1 * ttft(serve, {})


def test_a_narrower_link_slows_an_adapters_load():
    workload = {"requests": 4, "input_tokens": 64, "output_tokens": 2, "adapters": {"count": 4}}
    keys = {"workload": workload, "lora": {"start": "host"}}
    serve = "vllm serve Qwen/Qwen3-8B --enable-lora --max-lora-rank 64 --max-model-len 8192"
    assert ttft(serve, {"lanes": 1}, **keys) > 1.1 * ttft(serve, {}, **keys)


@pytest.mark.parametrize("serve", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_copies_and_steps_slow_each_other(serve, monkeypatch):
    both, carry = ttft(serve, {"lanes": 2}), BusSharing._carry
    monkeypatch.setattr(BusSharing, "_carry", lambda *arguments: 0 * carry(*arguments))
    only_copies_slowed = ttft(serve, {"lanes": 2})
    monkeypatch.setattr(BusSharing, "_carry", lambda *_: 0)
    assert both > only_copies_slowed > ttft(serve, {"lanes": 2})


def test_copies_slow_kv_transfers(monkeypatch):
    prefill = {"serve": PLAIN + OFFLOAD}
    shared = ttft(PLAIN, {"lanes": 2}, prefill=prefill)
    monkeypatch.setattr(BusSharing, "_carry", lambda *_: 0)
    assert shared > 1.05 * ttft(PLAIN, {"lanes": 2}, prefill=prefill)


def test_the_example_shows_what_an_older_generation_costs():
    settings = ({"network.pcie.generation": one, "workload.requests": 30} for one in (3, 5))
    old, new = (dryserve.simulate(str(EXAMPLE), one).summary["mean_ttft_ms"] for one in settings)
    assert old > 1.5 * new
