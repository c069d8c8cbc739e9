"""The directed links of a dragonfly. Its routers take the place of a Clos's leaves, and it has no spines."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil

from dryserve.errors import InputError
from dryserve.network.kernels.records import MAX_HOPS
from dryserve.network.keys.dragonfly import MAX_PORTS, Dragonfly
from dryserve.network.keys.fabric import Fabric, Link
from dryserve.network.topologies.clos import MAX_UPLINKS, Topology, bytes_per_ps
from dryserve.units import US


class DragonflyTopology(Topology):
    """After the hosts' links come `group_size` for each router, to those of its group, and then the global ones.

    A group has `parallel` global links to each other group, from the next group on, which its routers take in turn.
    """

    grouped = True

    def _join(self, fabric: Fabric, leaf_of: Sequence[int] | None) -> None:
        keys = fabric.dragonfly or Dragonfly()
        per_router, self.group_size, self._global_ports = _shape(keys, self.hosts)
        self._seat(leaf_of, per_router, 1)
        self.groups = ceil((max(self.leaf_of) + 1) / self.group_size)
        self.leaves, self.spines = self.groups * self.group_size, 0
        self.parallel = self.group_size * self._global_ports // (self.groups - 1) if self.groups > 1 else 0
        if self.groups > 1 and not self.parallel:
            raise InputError(f"dragonfly: the placement needs {self.groups} groups. Raise global_links_per_router.")
        self._width = (self.groups - 1) * self.parallel
        local = self.leaves * self.group_size
        self.first_global, self.uplinks = 2 * self.hosts + local, local + self.groups * self._width
        if self.uplinks > MAX_UPLINKS:
            raise InputError(f"dragonfly: it has over {MAX_UPLINKS:,} links between routers. Raise hosts_per_router.")
        self.uplink_rate = bytes_per_ps(keys.global_gbps or fabric.link_gbps)
        self.uplink_delay = self.host_delay if keys.global_us is None else round(keys.global_us * US)
        self.rates = [self.line_rate] * self.first_global + [self.uplink_rate] * (self.uplinks - local)
        self.far_delay = self.near_delay + 2 * self.host_delay + self.uplink_delay + 3 * self.switch_delay
        self.sprays = fabric.adapts

    def routers(self, link: int) -> tuple[int, int]:
        """The ends of a link between routers."""
        size = self.group_size
        if link < self.first_global:
            near, place = divmod(link - 2 * self.hosts, size)
            return near, near - near % size + place
        group, port = divmod(link - self.first_global, self._width)
        ahead, copy = divmod(port, self.parallel)
        back = (self.groups - 2 - ahead) * self.parallel + copy
        return group * size + port % size, (group + ahead + 1) % self.groups * size + back % size

    def _minimal(self, first: int, last: int) -> range:
        """The links from one router's group to another's, or the one between two routers of a group."""
        group, other = first // self.group_size, last // self.group_size
        if group == other:
            link = 2 * self.hosts + first * self.group_size + last % self.group_size
            return range(link, link + 1)
        link = self.first_global + group * self._width + (other - group - 1) % self.groups * self.parallel
        return range(link, link + self.parallel)

    def _named(self, key: str, link: Link) -> list[int]:
        if link.routers is None:
            return super()._named(key, link)
        one, other = link.routers
        if max(one, other) >= self.leaves:
            raise InputError(
                f"{key}: there is no router {max(one, other)}. The fabric has {self.leaves}, numbered from 0."
            )
        links = [at for ends in ((one, other), (other, one)) for at in self._minimal(*ends) if self.routers(at) == ends]
        if not links:
            ends = sorted({self.routers(at) for at in self._minimal(one, other)})
            choices = ", ".join(str(list(pair)) for pair in ends[:8])
            raise InputError(f"{key}: no link joins routers {one} and {other}. Their groups are joined by {choices}.")
        return links

    def delay(self, source: int, target: int) -> int:
        """Of the shortest minimal route."""
        first, last = self.leaf_of[source], self.leaf_of[target]
        local = self.host_delay + self.switch_delay
        if first // self.group_size == last // self.group_size:
            return self.near_delay + local * (first != last)
        hops = min((near != first) + (far != last) for near, far in map(self.routers, self._minimal(first, last)))
        return self.near_delay + hops * local + self.uplink_delay + self.switch_delay

    def link_name(self, index: int) -> str:
        if index < 2 * self.hosts:
            return super().link_name(index)
        name = "router {} to router {}".format(*self.routers(index))
        if index < self.first_global:
            return name
        copy = f" {(index - self.first_global) % self.parallel}" if self.parallel > 1 else ""
        return f"{name} (global{copy})"

    def resources(self, hosts: Iterable[int]) -> set[int]:
        """A group's links count as one. Between groups, a detour may cross any of them."""
        used = set(hosts)
        routers = {self.leaf_of[host] for host in used}
        groups = {router // self.group_size for router in routers}
        if len(groups) > 1 and (self.sprays or 0 in self.rates):
            groups = set(range(self.groups))
        return used | {~group for group in groups} if len(routers) > 1 else used

    def switch_links(self) -> list[tuple[int, int, int]]:
        return [
            (*self.routers(link), self.host_delay if link < self.first_global else self.uplink_delay)
            for link in range(2 * self.hosts, len(self.rates))
        ]

    def inputs(self) -> int:
        """Each virtual channel counts. No route ends with a global link as its fifth."""
        hosts = max(Counter(self.leaf_of).values())
        return hosts + MAX_HOPS * (self.group_size - 1) + (MAX_HOPS - 1) * self._global_ports

    def shape(self) -> dict[str, int]:
        return {"hosts": self.hosts, "leaves": 0, "spines": 0, "routers": self.leaves, "groups": self.groups}


def _shape(keys: Dragonfly, hosts: int) -> tuple[int, int, int]:
    """The smallest balanced one that agrees with the keys, and holds the hosts."""
    least = keys.hosts_per_router or keys.global_links_per_router or ceil((keys.routers_per_group or 1) / 2)
    for scale in range(least, MAX_PORTS + 1):
        per_router, size = keys.hosts_per_router or scale, keys.routers_per_group or min(2 * scale, MAX_PORTS)
        ports = keys.global_links_per_router or scale
        if (most := per_router * size * (size * ports + 1)) >= hosts:
            return per_router, size, ports
    raise InputError(
        f"dragonfly: this shape joins {most:,} hosts at most, but there are {hosts:,}. "
        "Raise hosts_per_router, routers_per_group or global_links_per_router."
    )
