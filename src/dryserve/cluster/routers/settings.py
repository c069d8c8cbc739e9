"""The scenario's `router`. Settings have the names and defaults of the routers that they stand for."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Weight = Annotated[float, Meta(ge=0, le=1e6)]
Period = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=1, le=10**12)]
BlockSize = Annotated[int, Meta(ge=1, le=10**6)]


class Named(Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    pass


class RoundRobinSettings(Named, frozen=True, tag="round-robin"):
    pass


class RandomSettings(Named, frozen=True, tag="random"):
    pass


class LeastLoadedSettings(Named, frozen=True, tag="least-loaded"):
    pass


class PowerOfTwoSettings(Named, frozen=True, tag="power-of-two"):
    pass


class StickySettings(Named, frozen=True, tag="sticky"):
    prefix_tokens: Count | None = None  # a block


class CacheAwareSettings(Named, frozen=True, tag="cache-aware"):
    cache_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.3
    balance_abs_threshold: Annotated[int, Meta(ge=0, le=10**12)] = 64
    balance_rel_threshold: Annotated[float, Meta(ge=1, le=1e6)] = 1.5
    eviction_interval_secs: Annotated[float, Meta(ge=1e-3, le=1e9)] = 60.0
    max_tree_size: Count = 2**26  # characters for each replica


class DynamoKvSettings(Named, frozen=True, tag="dynamo-kv"):
    overlap_score_credit: Weight = 1.0
    host_cache_hit_weight: Weight = 0.75
    disk_cache_hit_weight: Weight = 0.25
    prefill_load_scale: Weight = 1.0
    decode_active_request_weight: Weight = 0.0
    temperature: Weight = 0.0
    kv_events: bool = True
    ttl_secs: Period | None = None  # 120

    def __post_init__(self) -> None:
        if self.kv_events and self.ttl_secs is not None:
            raise ValueError("ttl_secs goes with kv_events: false")


class LlmDSettings(Named, frozen=True, tag="llm-d"):
    prefix_weight: Weight = 3.0
    queue_weight: Weight = 2.0
    kv_weight: Weight = 2.0
    refresh_metrics_ms: Annotated[float, Meta(ge=1e-3, le=1e9)] = 50.0
    block_size_tokens: BlockSize | None = None  # the engine's
    max_prefix_blocks_to_match: Count = 256
    lru_capacity_per_server: Count | None = None  # the blocks of the KV pool


RouterSpec = (
    Literal["round-robin", "random", "least-loaded", "power-of-two", "sticky", "cache-aware", "dynamo-kv", "llm-d"]
    | RoundRobinSettings
    | RandomSettings
    | LeastLoadedSettings
    | PowerOfTwoSettings
    | StickySettings
    | CacheAwareSettings
    | DynamoKvSettings
    | LlmDSettings
)


class Caches(Struct, frozen=True):
    """What a router knows of each replica's."""

    page_size: int
    kv_tokens: int
    host_tier: bool = False
    storage_tier: bool = False  # which all replicas share


def settings_of(spec: RouterSpec) -> Named:
    """A bare name stands for that router's defaults."""
    if isinstance(spec, str):
        return next(kind for kind in Named.__subclasses__() if kind.__struct_config__.tag == spec)()
    return spec
