"""GOAL files, connection matrices, topology files and step graphs: as people save them, damaged, and too large."""

import json
import random
import re
import resource
import subprocess
import sys

import pytest

from dryserve.cost.graph.file import MOST_MIB, replay
from dryserve.errors import InputError
from dryserve.network.keys.fabric import Fabric
from dryserve.network.schedules.flows import read_flows
from dryserve.network.schedules.run import run_schedule
from dryserve.network.schedules.text import MOST_FILE_MIB
from dryserve.network.topologies.clos import Topology
from dryserve.scenario.fabric import read_fabric

GOAL = """num_ranks 2
rank 0 {
a: calc 100 cpu 1
b: send 4096b to 1 tag 3
b requires a
}
rank 1 {
c: recv 4096b from 0 tag 3
d: calc 5
d irequires c
}
"""
MATRIX = """Nodes 4
Connections 3
Triggers 1
0->3 id 1 start 0 size 50000 send_done_trigger 1
1->3 id 2 start 1000 size 50000 recv_done_trigger 1
2->0 id 3 trigger 1 size 100
trigger id 1 barrier count 2
"""
TREE = """Nodes 4
Tiers 2
Podsize 4
Tier 0
Downlink_speed_Gbps 400
Radix_Down 2
Radix_Up 1
Downlink_Latency_ns 1000
Tier 1
Downlink_speed_Gbps 100
Radix_Down 2
Downlink_Latency_ns 500
"""
GRAPH = """{"version": 1,
"gpu": {"sms": 132, "flops": 989e12, "hbm": 3.35e12, "ports": {"wire": 5e10}, "usable_sms": 100},
"tasks": [
{"name": "gemm", "kind": "compute", "flops": 1e12, "sms": 90, "arithmetic": 1, "time": 2000000000},
{"name": "sum", "kind": "collective", "stream": "net", "port": "wire", "port_bytes": 4e8, "sms": 8, "full_sms": 16},
{"name": "norm", "kind": "memory", "hbm_bytes": 1e8, "latency": 5, "after": [1]}]}
"""
ROUNDS = 400
ODD_WORDS = [
    *("0", "1", "2", "-1", "0.5", "1e-320", "1e17", "1e400", "nan", "9" * 18, "9" * 5000, "65536", "²", "٣", "\0"),
    *("", " ", "\n", ":", "{", "}", "[", "]", ",", "->", "#", "/*", "null", '"', "multishot", "\x1c", "\u2028"),
]


def flows(path):
    return run_schedule(read_flows(path), Fabric(model="analytic"))


def tree(path):
    topology = Topology(read_fabric({"topology_file": path}, {}), 1)
    return topology.shape(), topology.rates, topology.far_delay


def graph(path):
    return replay(path)[1].total


readers = pytest.mark.parametrize(
    ("read", "text"),
    [(flows, GOAL), (flows, MATRIX), (tree, TREE), (graph, GRAPH)],
    ids=["goal", "cm", "tree", "graph"],
)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file.json").write_bytes(text.encode())
        return str(tmp_path / "file.json")

    return save


@readers
def test_a_file_as_people_save_it_gives_the_same(read, text, saved):
    clean = read(saved(text))
    variants = [
        "\ufeff" + text.replace("\n", "\r\n"),
        text.replace("\n", " \n\n  "),
        text.replace(" ", "\t"),
        text[:-1],
    ]
    if read is not graph:
        variants += [text.upper(), "# Our cluster\n" + text, text.replace("\n", "\r")]
    assert [read(saved(variant)) for variant in variants] == [clean] * len(variants)


@readers
def test_a_damaged_file_is_read_or_refused(read, text, saved):
    dice, words, refused = random.Random(0), re.findall(r"[\w.]+|\W", text), 0
    for _ in range(ROUNDS):
        damaged = words.copy()
        for _ in range(dice.choice((1, 1, 2, 4))):
            at = dice.randrange(len(damaged))
            damaged[at : at + dice.randrange(2)] = [dice.choice(dice.choice((ODD_WORDS, words)))]
        try:
            json.dumps(read(saved("".join(damaged))), allow_nan=False)
        except InputError:
            refused += 1
    assert 0 < refused < ROUNDS


def test_a_stray_colon_before_a_dependency_is_named(saved):
    with pytest.raises(InputError, match="json:5: expected"):
        flows(saved(GOAL.replace("b requires", ": b requires")))


def capped():
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize(
    ("words", "text", "size", "message"),
    [
        (["net"], "Nodes 2\n", 4 * MOST_FILE_MIB << 20, "larger than 256 MiB"),
        (["net"], "num_ranks 1000000000000\n", 0, "from 1 to 65,536"),
        (["net"], "num_ranks 2\nrank 0 " + "{" * 1_000_000, 0, "expected `calc T`"),
        (["graph"], "{", 32 * MOST_MIB << 20, "larger than 64 MiB"),
        (["graph"], '{"gpu":' + "[" * 1_000_000, 0, "is not a graph"),
    ],
    ids=["long flows", "many ranks", "nested flows", "long graph", "nested graph"],
)
def test_a_file_past_a_limit_is_refused_within_a_cap_on_time_and_memory(words, text, size, message, saved):
    path = saved(text)
    with open(path, "ab") as file:
        file.truncate(max(size, len(text)))  # a hole, which takes no room
    command = [sys.executable, "-m", "dryserve", *words, path]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=capped, check=False)
    assert done.returncode == 2 and message in done.stderr
