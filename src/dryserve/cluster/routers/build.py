"""From the scenario's `router` to a router."""

from typing import Final

from dryserve.cluster.routers import settings as named
from dryserve.cluster.routers.base import Router
from dryserve.cluster.routers.dice import Dice
from dryserve.cluster.routers.load import AtRandom, LeastLoaded, PowerOfTwo, RoundRobin
from dryserve.workload.draws import stream

SMALLEST_BLOCK: Final = 16  # for routers that hash blocks, as SGLang's pages may be single tokens


def build_router(spec: named.RouterSpec, seed: int, caches: named.Caches, phase: str = "both") -> Router:
    """The pool's `phase` is `prefill`, `decode` or `both`. The larger routers are imported late, for a quick start."""
    settings = named.settings_of(spec)
    dice = Dice(stream(seed, f"router/{phase}"))
    block_size = max(caches.page_size, SMALLEST_BLOCK)
    if isinstance(settings, named.RandomSettings):
        return AtRandom(dice)
    if isinstance(settings, named.LeastLoadedSettings):
        return LeastLoaded(dice)
    if isinstance(settings, named.PowerOfTwoSettings):
        return PowerOfTwo(dice)
    if isinstance(settings, named.StickySettings):
        from dryserve.cluster.routers.sticky import Sticky

        return Sticky(settings.prefix_tokens or block_size, dice)
    if isinstance(settings, named.CacheAwareSettings):
        from dryserve.cluster.routers.cache_aware import CacheAware

        return CacheAware(settings, dice)
    if isinstance(settings, named.DynamoKvSettings):
        from dryserve.cluster.routers.dynamo import DynamoKv

        return DynamoKv(settings, caches, phase, dice)
    if isinstance(settings, named.LlmDSettings):
        from dryserve.cluster.routers.llm_d import LlmD

        return LlmD(settings, block_size, caches.kv_tokens, dice)
    return RoundRobin()
