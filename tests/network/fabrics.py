"""Small fabrics, and transfers to play on them."""

from hypothesis import strategies as st

from dryserve.network.build import build_network
from dryserve.network.keys.fabric import Fabric, Link, SlowLink
from dryserve.network.topologies.clos import Topology
from dryserve.units import NEVER, US

HOSTS = 8
CLOS = {"hosts_per_leaf": 2, "spines": 2}
hosts = st.integers(0, HOSTS - 1)
starts = st.integers(0, 5 * US) | st.integers(0, 300 * US)  # the late ones take over the rows of the early ones
transfers = st.lists(
    st.tuples(starts, hosts, st.just(0) | hosts, st.integers(1, 1_000_000)), min_size=1, max_size=16
).map(sorted)
shapes = st.sampled_from(
    [
        {},
        CLOS,
        CLOS | {"routing": "spray"},
        CLOS | {"routing": "spray", "failed_links": (Link(leaf=0, spine=1),), "switch_us": 0.5},
        CLOS | {"rails": 2, "oversubscription": 4, "slow_links": (SlowLink(host=0, gbps=25),)},
    ]
)


def build(**keys):
    fabric = Fabric(**keys)
    return build_network(fabric, Topology(fabric, HOSTS))


def play(network, transfers, run_until=None):
    """When each transfer ends, with the network run until nothing is left in it."""
    ends = {}
    for now, *transfer in [*transfers, (NEVER,)]:
        while (reached := (run_until or type(network).run_until)(network, now))[1]:
            assert not ends.keys() & reached[1]
            ends |= dict.fromkeys(reached[1], reached[0])
        if transfer:
            network.start(*transfer, now)
    return [ends[number + 1] for number in range(len(transfers))]
