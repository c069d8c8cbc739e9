"""The directed links of a two-tier Clos, and the routes over them. A star is one leaf with no spine."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil

from dryserve.errors import InputError
from dryserve.network.keys.fabric import Fabric, Link
from dryserve.units import US

MAX_UPLINKS = 1 << 19


def bytes_per_ps(gbps: float) -> float:
    return gbps / 8000


class Topology:
    """Links are numbered in four runs: host to leaf, leaf to host, leaf to spine, and spine to leaf."""

    grouped = False  # whether it is a dragonfly

    def __new__(cls, fabric: Fabric | None = None, *_: object, **__: object) -> "Topology":
        """Whoever asks for a topology gets the kind that the fabric names."""
        if fabric and fabric.chosen_topology == "dragonfly":
            from dryserve.network.topologies.dragonfly import DragonflyTopology

            return super().__new__(DragonflyTopology)
        return super().__new__(cls)

    def __init__(self, fabric: Fabric, hosts: int, leaf_of: Sequence[int] | None = None) -> None:
        """`leaf_of` puts the first hosts on these leaves of a Clos. Any others fill new leaves."""
        self.hosts = fabric.hosts or hosts
        self.line_rate = bytes_per_ps(fabric.link_gbps)
        self.host_delay, self.switch_delay = round(fabric.link_us * US), round(fabric.switch_us * US)
        self.near_delay = 2 * self.host_delay + self.switch_delay
        self.seed = fabric.seed
        self._join(fabric, leaf_of)
        for slow in fabric.slow_links:
            for link in self._named("slow_links", slow):
                self.rates[link] = bytes_per_ps(slow.gbps)
        for failed in fabric.failed_links:
            for link in self._named("failed_links", failed):
                self.rates[link] = 0

    def _join(self, fabric: Fabric, leaf_of: Sequence[int] | None) -> None:
        clos, over = fabric.chosen_topology == "clos", fabric.oversubscription
        per_leaf = (fabric.hosts_per_leaf or 8) if clos else self.hosts
        self._seat(leaf_of if clos else None, per_leaf, fabric.rails or 1)
        self.leaves = max(self.leaf_of) + 1
        self.spines = (fabric.spines or ceil(per_leaf / (over or 1))) if clos else 0
        self.uplinks = self.leaves * self.spines
        if self.uplinks > MAX_UPLINKS:
            raise InputError(f"The fabric has over {MAX_UPLINKS:,} uplinks. Lower spines, or raise hosts_per_leaf.")
        uplink_gbps = fabric.uplink_gbps or fabric.link_gbps * (per_leaf / self.spines / over if over else 1)
        self.uplink_rate = bytes_per_ps(uplink_gbps)
        self.rates: list[float] = [self.line_rate] * (2 * self.hosts) + [self.uplink_rate] * (2 * self.uplinks)
        self.uplink_delay = self.host_delay if fabric.uplink_us is None else round(fabric.uplink_us * US)
        self.far_delay = self.near_delay + 2 * (self.uplink_delay + self.switch_delay)
        self.sprays = fabric.sprays

    def _seat(self, leaf_of: Sequence[int] | None, per_leaf: int, rails: int) -> None:
        placed = [] if leaf_of is None else [int(leaf) for leaf in leaf_of[: self.hosts]]
        unused = max(placed, default=-1) + 1
        others = range(self.hosts - len(placed))
        self.leaf_of: list[int] = placed + [unused + at // (rails * per_leaf) * rails + at % rails for at in others]

    def _named(self, key: str, link: Link) -> list[int]:
        for name, count in (("host", self.hosts), ("leaf", self.leaves), ("spine", self.spines)):
            if (index := getattr(link, name)) is not None and index >= count:
                raise InputError(f"{key}: there is no {name} {index}. The fabric has {count}, numbered from 0.")
        if link.host is not None:
            return [link.host, self.hosts + link.host]
        assert link.leaf is not None
        assert link.spine is not None
        return [self.up(link.leaf, link.spine), self.down(link.leaf, link.spine)]

    def up(self, leaf: int, spine: int) -> int:
        return 2 * self.hosts + leaf * self.spines + spine

    def down(self, leaf: int, spine: int) -> int:
        return self.up(leaf, spine) + self.uplinks

    def delay(self, source: int, target: int) -> int:
        return self.near_delay if self.leaf_of[source] == self.leaf_of[target] else self.far_delay

    def link_name(self, index: int) -> str:
        if index < 2 * self.hosts:
            return f"host {index % self.hosts} {'up' if index < self.hosts else 'down'}"
        down, place = divmod(index - 2 * self.hosts, self.uplinks)
        leaf, spine = divmod(place, self.spines)
        return f"spine {spine} to leaf {leaf}" if down else f"leaf {leaf} to spine {spine}"

    def resources(self, hosts: Iterable[int]) -> set[int]:
        """What traffic among these hosts can use: their links, and if it leaves a leaf, all their leaves' uplinks."""
        used = set(hosts)
        leaves = {~self.leaf_of[host] for host in used}
        return used | leaves if len(leaves) > 1 else used

    def switch_links(self) -> list[tuple[int, int, int]]:
        """The two ends and the delay of each link after the hosts'. Spines are numbered after leaves."""
        pairs = [(leaf, self.leaves + spine) for leaf in range(self.leaves) for spine in range(self.spines)]
        return [(near, far, self.uplink_delay) for near, far in pairs + [(far, near) for near, far in pairs]]

    def inputs(self) -> int:
        """The most that one switch has."""
        return max(max(Counter(self.leaf_of).values()) + self.spines, self.leaves)

    def shape(self) -> dict[str, int]:
        return {"hosts": self.hosts, "leaves": self.leaves, "spines": self.spines}
