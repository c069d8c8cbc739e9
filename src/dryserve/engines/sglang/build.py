"""Builds the schedulers of one pool, and the links and storage under their cache tiers."""

from dryserve.cache.links import Links
from dryserve.cache.storage import Storage
from dryserve.cost.base import Cost
from dryserve.engines.sglang.decoder import SglangDecoder
from dryserve.engines.sglang.hybrid import in_one_pool
from dryserve.engines.sglang.scheduler import SglangEngine
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.metrics.results import Results


class SglangBuilder:
    def __init__(self, settings: SglangSettings) -> None:
        self._settings = settings
        self._storage: Storage | None = None

    def links(self) -> Links | None:
        """For one more scheduler."""
        tiers, page = self._settings.hicache, self._settings.page_size
        if tiers is None:
            return None
        if tiers.storage_tokens is not None and (self._storage is None or not tiers.storage_shared):
            self._storage = Storage(tiers.storage_tokens, page)
        return Links(tiers.host_time, tiers.storage_time, tiers.storage_latency, tiers.layers, page, self._storage)

    def engine(
        self, replica: int, results: Results, cost: Cost, seed: int, spans: bool, decodes: bool = False
    ) -> SglangEngine:
        """It `decodes` only, beside a prefill pool."""
        if decodes:
            return SglangDecoder(replica, results, cost, in_one_pool(self._settings), seed, spans)
        settings, links = self._settings, self.links()
        if links is None:
            return SglangEngine(replica, results, cost, settings, seed, spans)
        from dryserve.engines.sglang.hicache import TieredSglang

        return TieredSglang(replica, results, cost, settings, seed, spans, links)
