"""From the scenario's `router` to a router."""

from typing import Final

from dryserve.cluster.routers import settings as named
from dryserve.cluster.routers.base import RoundRobin, Router
from dryserve.cluster.routers.cache_aware import CacheAware
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.dynamo import DynamoKv
from dryserve.cluster.routers.llm_d import LlmD
from dryserve.cluster.routers.load import AtRandom, LeastLoaded, PowerOfTwo
from dryserve.cluster.routers.own import OwnRouter
from dryserve.cluster.routers.sticky import Sticky
from dryserve.workload.draws import stream

SMALLEST_BLOCK: Final = 16  # for routers that hash blocks, as SGLang's pages may be single tokens


def build_router(
    spec: named.RouterSpec, seed: int, page_size: int, kv_tokens: int, own: object = None, pool: str = "both"
) -> Router:
    """`own` is a router that the user gave to `simulate`. `pool` is `prefill`, `decode` or `both`."""
    if own is not None:
        return OwnRouter(own, pool)
    settings = named.settings_of(spec)
    dice = Dice(stream(seed, f"router/{pool}"))
    block_size = max(page_size, SMALLEST_BLOCK)
    if isinstance(settings, named.RandomSettings):
        return AtRandom(dice)
    if isinstance(settings, named.LeastLoadedSettings):
        return LeastLoaded(dice)
    if isinstance(settings, named.PowerOfTwoSettings):
        return PowerOfTwo(dice)
    if isinstance(settings, named.StickySettings):
        return Sticky(settings.prefix_tokens or block_size, dice)
    if isinstance(settings, named.CacheAwareSettings):
        return CacheAware(settings, dice)
    if isinstance(settings, named.DynamoKvSettings):
        return DynamoKv(settings, page_size, pool != "decode", pool != "prefill", dice)
    if isinstance(settings, named.LlmDSettings):
        return LlmD(settings, block_size, kv_tokens, dice)
    return RoundRobin()
