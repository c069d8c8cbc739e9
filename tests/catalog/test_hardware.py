import pytest

from dryserve.catalog.hardware import find_gpu, find_node
from dryserve.errors import InputError

NAMES = [
    *("a100-sxm-80gb", "h100-sxm", "h100-pcie", "h200-sxm", "h20", "b100", "b200", "b300", "gb200", "gh200"),
    *("l40s", "l4", "rtx-4090", "rtx-5090", "rtx-pro-6000", "dgx-spark", "mi300x", "mi355x"),
]


@pytest.mark.parametrize("name", NAMES)
def test_every_gpu_has_a_usual_node(name):
    gpu = find_gpu(name)
    assert gpu.name == name
    assert find_node(gpu, {}) == gpu.node


@pytest.mark.parametrize("name", ["H100_SXM", "h100 sxm", "H100", "NVIDIA H100 80GB HBM3"])
def test_names_ignore_case_and_separators(name):
    assert find_gpu(name).name == "h100-sxm"


def test_rtx_cards_use_pcie_and_a_spark_stands_alone():
    assert all(find_gpu(name).node.link.startswith("pcie") for name in NAMES if name.startswith("rtx"))
    spark = find_gpu("dgx-spark")
    assert (spark.node.gpus, spark.node.nic_gbps) == (1, 200)
    assert spark.os_memory_mib > 0


def test_a_gpu_from_its_data_sheet():
    gpu = find_gpu({"name": "a6000", "memory-gb": 48, "bandwidth_gb_s": 768, "BF16_TFLOPS": 154.8, "pcie": "pcie4"})
    assert (gpu.memory_mib, gpu.tflops("bf16"), gpu.tflops("fp8")) == (49152, 154.8, 0)
    assert find_node(gpu, {}).link == "pcie4"


def test_a_gpu_from_another():
    gpu = find_gpu({"base": "h100-sxm", "bandwidth_gb_s": 2000})
    assert (gpu.name, gpu.bandwidth_gb_s, gpu.memory_mib, gpu.node.link) == (
        "h100-sxm (modified)",
        2000,
        81559,
        "nvlink4",
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("h100-sxn", "Did you mean h100-sxm"),
        ({"memory_gb": 48, "bandwith_gb_s": 768, "bf16_tflops": 150}, "Did you mean bandwidth_gb_s"),
        ({"memory_gb": 48}, "needs memory_gb, bandwidth_gb_s and bf16_tflops"),
        ({"base": "l4", "memory_gb": "lots"}, "write a number"),
        ({"base": "l4", "bandwidth_gb_s": 0}, "bandwidth_gb_s"),
        ({"base": "l4", "bf16_tflops": float("nan")}, "bf16_tflops"),
    ],
)
def test_bad_gpus(given, message):
    with pytest.raises(InputError, match=message):
        find_gpu(given)


def test_node_overrides():
    gpu = find_gpu("h100-sxm")
    node = find_node(gpu, {"gpus": 4, "link": "PCIe", "nic-gbps": 100})
    assert (node.gpus, node.link, node.nic_gbps, node.nics) == (4, "pcie5", 100, 8)
    assert find_node(gpu, {"link": "NVLink"}).link == "nvlink4"


@pytest.mark.parametrize(
    ("gpu", "node", "message"),
    [
        ("h100-sxm", {"nic_gbs": 1}, "Did you mean nic_gbps"),
        ("h100-sxm", {"gpus": 0}, "gpus"),
        ("l4", {"link": "nvlink"}, "Choose from nvlink3"),
        ("dgx-spark", {"gpus": 2}, "need a link"),
    ],
)
def test_bad_nodes(gpu, node, message):
    with pytest.raises(InputError, match=message):
        find_node(find_gpu(gpu), node)
