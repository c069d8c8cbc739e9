"""The times of a replica's adapters, images and grammars. With `step_time`, only those that the scenario gives."""

from functools import cache, lru_cache
from math import inf

from dryserve.catalog.hardware import Node
from dryserve.catalog.model import VisionTower
from dryserve.catalog.vision import resize
from dryserve.cost import encoder, grammar, lora
from dryserve.cost.base import Cost
from dryserve.cost.constants import default_constants
from dryserve.cost.extras_keys import EncoderKeys, LoraKeys, StructuredOutput
from dryserve.cost.kernels import Kernels
from dryserve.cost.physical import Curve
from dryserve.cost.roofline import curve
from dryserve.cost.scales import Scales
from dryserve.deployment.extras_memory import adapter_targets, embedding_cache_bytes
from dryserve.deployment.replica import Replica, setting
from dryserve.deployment.tiers import STORAGE_GB_S, pcie_gb_s
from dryserve.engines.features.adapters import AdapterTally, AdapterTimes
from dryserve.engines.features.grammars import GrammarTally, GrammarTimes
from dryserve.engines.features.holding import SizedCache
from dryserve.engines.features.images import EncoderTimes, ImageCost, ImageTally
from dryserve.engines.features.settings import Lora
from dryserve.engines.features.tally import Tally
from dryserve.network.collectives.analytic import Collectives
from dryserve.scenario.schema import Scenario
from dryserve.units import GIB, MS, NS, SECOND, US

_PIXEL_BYTES = 6  # three channels of 16 bits
_MOST_WORKERS = 1024
_MOST_CACHE_GB = 1e6


class ExtrasPrices:
    """The schedulers of a pool share it; each has tallies of its own."""

    def __init__(self, scenario: Scenario, replica: Replica, node: Node, scales: Scales) -> None:
        constants, features, tower = default_constants(), replica.features, replica.model.vision
        self._replica = replica
        self._scales = scales
        self._pcie_gb_s = pcie_gb_s(replica.gpu, scenario.network)
        self._is_vllm = replica.command.engine == "vllm"
        self._timed = scenario.step_time is None
        self._kernels = Kernels(replica.gpu, replica.model, constants, scales, early=False)
        launch_us = constants.engines[replica.command.engine].launch_us * self._kernels.reach.launch * scales.launch
        self._launch = launch_us * 1e-6
        self._lora_keys = scenario.lora or LoraKeys()
        self._grammar_keys = scenario.structured_output or StructuredOutput()
        self._adapters = self._adapter_times(features.lora) if features.lora else None
        self._images = None
        if features.encoder and tower:
            self._images = self._encoder_times(tower, scenario.encoder or EncoderKeys(), node)
        self._grammars = self._grammar_times()

    def tallies(self, forward: Cost | None) -> list[Tally]:
        """The grammars' comes last, as the others lengthen the pass that hides its masks."""
        features = self._replica.features
        tallies: list[Tally] = []
        if features.lora and self._adapters:
            preloaded = self._lora_keys.start == "host"
            tallies.append(AdapterTally(features.lora, self._adapters, preloaded, base_takes_slot=not self._is_vllm))
        if self._images:
            tallies.append(self._image_tally(self._images))
        verified = features.speculation.verified if features.speculation else 1
        parallel = self._is_vllm and not features.speculation
        return [*tallies, GrammarTally(self._grammars, self._grammar_keys.threads, verified, parallel, forward)]

    def _adapter_times(self, slots: Lora) -> AdapterTimes:
        replica, keys, kernels = self._replica, self._lora_keys, self._kernels
        rank = keys.rank or slots.max_rank
        own = adapter_targets(replica)
        size, file = (
            lora.adapter_bytes(targeted if keys.experts else lora.without_experts(targeted), rank, kernels.value_bytes)
            for targeted in (own, adapter_targets(replica, whole=True))
        )
        from_disk = file / 1e9 / (keys.disk_gb_s or (STORAGE_GB_S if self._timed else inf))
        if keys.host_gb_s:
            from_host = size / 1e9 / keys.host_gb_s
        else:
            from_host = self._timed * max(size / 1e9 / self._pcie_gb_s, lora.adapter_tensors(own) * self._launch)

        @cache
        def by_tokens(adapters: int) -> Curve:
            if keys.token_us is None and self._timed:
                return curve(lambda tokens: lora.kernel_seconds(kernels, own, rank, adapters, tokens))
            each = round((keys.token_us or 0) * US)
            return Curve(lambda tokens: each * tokens)

        return AdapterTimes(_capped(from_disk), _capped(from_host), by_tokens)

    def _encoder_times(self, tower: VisionTower, keys: EncoderKeys, node: Node) -> EncoderTimes:
        model, flags, ranks = self._replica.model, self._replica.command.flags, self._replica.layout.attention_tp
        whole_on_each = flags.get("mm_encoder_tp_mode") == "data" or flags.get("mm_enable_dp_encoder")
        tp = 1 if whole_on_each else ranks
        collectives = Collectives(node, tp, link_time=self._kernels.reach.link_time)
        host = self._timed * self._scales.intake * NS
        modelled = self._timed and keys.encode_ms is None

        def all_reduce(size: float) -> float:
            return collectives.all_reduce(size).seconds * self._scales.collectives

        @lru_cache(maxsize=4096)
        def image(width: int, height: int) -> ImageCost:
            resized = resize(tower, width, height)
            pixels = encoder.pixels(tower, resized)
            decode, process = width * height * encoder.DECODE_NS * host, pixels * encoder.PROCESS_NS * host
            if keys.preprocess_ms is not None:
                decode, process = 0, keys.preprocess_ms * MS
            encode = round((keys.encode_ms or 0) * MS)
            if modelled:
                encode = _capped(encoder.encoder_seconds(self._kernels, model, tower, resized, tp, all_reduce))
            embedded = round(resized.tokens * encoder.embedding_bytes(model, tower))
            return ImageCost(round(decode), round(process), encode, pixels * _PIXEL_BYTES, embedded)

        launching = modelled * tower.layers * encoder.LAYER_KERNELS * self._launch
        return EncoderTimes(image, _capped(launching), ranks // tp)

    def _image_tally(self, times: EncoderTimes) -> ImageTally:
        command = self._replica.command
        if self._is_vllm:
            workers = setting(command, "api_server_count", 1)
            gigabytes = min(_MOST_CACHE_GB, max(0, setting(command, "mm_processor_cache_gb", 4)))
            processed, embeddings = round(gigabytes * GIB), None
        else:
            workers = setting(command, "tokenizer_worker_num", 1) * (command.flags.get("mm_processor_worker_num") or 1)
            processed, embeddings = 0, SizedCache(embedding_cache_bytes(self._replica))
        return ImageTally(times, min(max(1, workers), _MOST_WORKERS), SizedCache(processed), embeddings)

    def _grammar_times(self) -> GrammarTimes:
        replica, keys, kernels = self._replica, self._grammar_keys, self._kernels
        flags, vocab = replica.command.flags, replica.model.vocab
        config = flags.get("structured_outputs_config")
        backend = config.get("backend") if isinstance(config, dict) else flags.get("grammar_backend")
        compile_ms, mask_us = (
            time * self._timed * self._scales.host for time in grammar.host_times(str(backend), vocab)
        )
        return GrammarTimes(
            round((compile_ms if keys.compile_ms is None else keys.compile_ms) * MS),
            round((mask_us if keys.mask_us is None else keys.mask_us) * US),
            _capped(self._timed * grammar.MASK_KERNELS * kernels.floor),
            _capped(self._timed * grammar.mask_seconds(kernels, vocab, self._pcie_gb_s * 1e9)),
        )


def _capped(seconds: float) -> int:
    """In picoseconds, of which a step must hold many in 64 bits."""
    return round(min(seconds, 1000) * SECOND)
