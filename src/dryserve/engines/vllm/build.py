"""Builds the schedulers of one pool."""

from dryserve.cost.base import Cost
from dryserve.engines.vllm.decoder import VllmDecoder
from dryserve.engines.vllm.pipelined import PipelinedVllm
from dryserve.engines.vllm.scheduler import VllmEngine
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.errors import InputError
from dryserve.metrics.results import Results


class VllmBuilder:
    def __init__(self, settings: VllmSettings) -> None:
        self._settings = settings

    def engine(
        self, replica: int, results: Results, cost: Cost, seed: int, spans: bool, decodes: bool = False
    ) -> VllmEngine:
        """It `decodes` only, beside a prefill pool."""
        settings = self._settings
        if settings.host_blocks and decodes:
            raise InputError(
                "dryserve does not simulate vLLM's CPU offload on a decode pool. "
                "Give the prefill pool its own command in prefill.serve, and keep the offloading there."
            )
        if settings.host_blocks:
            from dryserve.engines.vllm.offloading import OffloadingVllm

            return OffloadingVllm(replica, results, cost, settings, spans)
        if settings.pipeline_parallel_size > 1:
            return PipelinedVllm(replica, results, cost, settings)
        return (VllmDecoder if decodes else VllmEngine)(replica, results, cost, settings, spans)
