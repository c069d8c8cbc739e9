"""The keys that shape a dragonfly."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_PORTS = 64

Ports = Annotated[int, Meta(ge=1, le=MAX_PORTS)]


class Dragonfly(Struct, frozen=True):
    """Groups of routers, each wired to every other of its group. Global links join each pair of groups.

    What is not given follows from the number of hosts, in the balanced shape: twice as many routers in a group as a
    router has hosts, and as many global links as hosts.
    """

    hosts_per_router: Ports | None = None
    routers_per_group: Ports | None = None
    global_links_per_router: Ports | None = None
    global_gbps: Annotated[float, Meta(ge=0.01, le=100_000)] | None = None  # as a link inside a group, if not given
    global_us: Annotated[float, Meta(ge=0, le=1e6)] | None = None
