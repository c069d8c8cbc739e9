"""From the scenario's `router` to a router."""

from dryserve.cluster.routers.base import RoundRobin, Router
from dryserve.cluster.routers.settings import RouterSpec


def build_router(spec: RouterSpec, seed: int, page_size: int, kv_tokens: int, own: object = None) -> Router:
    """`own` is a router that the user gave to `simulate`."""
    return RoundRobin()
