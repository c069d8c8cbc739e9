"""One pool of replicas in a steady state, serving copies of the mean request. Times are seconds."""

from math import ceil, exp

from dryserve.cost.base import Batch
from dryserve.deployment.deploy import Deployment
from dryserve.engines.vllm.settings import Hybrid, VllmSettings
from dryserve.planning.demand import Demand
from dryserve.units import SECOND, UNLIMITED

_MOST_CHUNKS = 16  # that are priced; a longer prompt's others are like their neighbours


def _whole_tokens(blocks: int, hybrid: Hybrid) -> int:
    """The most tokens that the groups which keep every key could hold."""
    for_a_token = sum(1 / group.block_size for group in hybrid.groups if group.kind == "full")
    return ceil(blocks / for_a_token) if for_a_token else UNLIMITED


class Pool:
    """Counts and rates are one scheduler's, and `schedulers` share the load evenly."""

    def __init__(
        self, deployment: Deployment, replicas: int, demand: Demand, prefills: bool = True, decodes: bool = True
    ) -> None:
        self._settings = settings = deployment.settings
        speculation = settings.features.speculation
        chances = speculation.acceptance if speculation else ()
        self._drafts = speculation.verified - 1 if speculation else 0
        self.most_yield = 1 + sum(chance > 0 for chance in chances)  # tokens that one step gives a request
        if isinstance(settings, VllmSettings):
            self.slots = min(settings.max_num_seqs, settings.max_num_active_seqs)
            tokens = settings.num_gpu_blocks * settings.block_size
            self.longest = min(settings.max_model_len, UNLIMITED if settings.hybrid else tokens - settings.block_size)
            self.kv_tokens = _whole_tokens(settings.num_gpu_blocks, settings.hybrid) if settings.hybrid else tokens
            self.budget = min(settings.max_num_batched_tokens, settings.max_num_scheduled_tokens)
            self.most_tokens = self.budget
            self._mixes = True
        else:
            self.slots = settings.max_running_requests
            self.kv_tokens = settings.max_total_tokens
            self.longest = min(settings.context_length, self.kv_tokens - 2 * settings.page_size) - 2
            self.budget = settings.chunked_prefill_size or max(settings.max_prefill_tokens, demand.longest)
            self.most_tokens = self.budget + self.slots * (1 + self._drafts)
            self._mixes = settings.enable_mixed_chunk
        self._is_vllm = isinstance(settings, VllmSettings)
        self.cost = deployment.cost
        self.stages = deployment.replica.layout.pp
        self.ranks = deployment.replica.layout.schedulers
        self.schedulers = replicas * self.ranks
        self.prefills, self.decodes = prefills, decodes and demand.decodes > 0
        self.demand = demand = demand if settings.caches_prefixes else demand.uncached()
        self.prompt = round(demand.input_tokens / demand.requests)
        self.fresh = round(demand.fresh_tokens / demand.requests)
        self.steps = demand.decodes / demand.requests if self.decodes else 0
        self.context = demand.context // demand.decodes if self.decodes else self.prompt
        answer, mean_yield = demand.decodes / demand.answers, 1 + sum(chances)
        self._yield = max(1, answer * mean_yield / (answer + mean_yield - 1)) if answer else 1  # the last overshoots
        self.at_once = self._at_once()

    def _at_once(self) -> int:
        common = self.demand.common_context / self.demand.decodes if self.decodes else 0
        own = self.context - (self.demand.sibling_context / self.demand.decodes if self.decodes else 0)
        beside_openings = (self.kv_tokens - self.demand.openings * common) / max(own - common, 1)
        return max(1, min(self.slots, int(max(self.kv_tokens / own, beside_openings)), self._other_limit(own)))

    def _other_limit(self, own: float) -> int:
        """That of the budget, which drafts take too, and of a hybrid model's windows and states."""
        settings = self._settings
        if not isinstance(settings, VllmSettings):
            return settings.hybrid.typical_requests if settings.hybrid else UNLIMITED
        most = self.stages * self.budget // (1 + self._drafts)
        if (hybrid := settings.hybrid) is None:
            return most
        return min(most, settings.num_gpu_blocks // hybrid.blocks(ceil(own), 1, 1))

    def ttft(self) -> float:
        """Of a request that has the pool to itself. Its chunks follow one another through the stages."""
        busy, latency = self.cost.intake_time(self.prompt, 0)
        chunks = ceil(self.fresh / self.budget)
        batch = Batch(self.cost.window)
        batch.add(min(self.fresh, self.budget), self.prompt)
        waits = busy + latency + (self.cost.host_time(batch) if self._settings.overlaps else 0)
        return waits / SECOND + self._prefill(1, 0) * (1 + (self.stages - 1) / chunks) / self.stages

    def handover(self) -> float:
        """What a decode pool adds to the TTFT: it too takes the request in, and vLLM computes the last token again."""
        return sum(self.cost.intake_time(self.prompt, 0)) / SECOND + (self._decode(1) if self._is_vllm else 0)

    def tpot(self, running: float) -> float:
        """Each decode step, and the share of it in which others' prefills run."""
        prefills = (running - 1) / self.steps
        # No step overtakes a prefill in a pipeline, but where prefills are frequent they share the stages.
        exposed = (1 + (self.stages - 1) * exp(-prefills / self.stages)) / self.stages
        return self._decode(running) / self._yield + prefills * exposed * self._stall(running, 1)

    def peak(self) -> float:
        """Requests a second with full batches, which keep every stage busy."""
        together = max(1, min(self.at_once, self.budget // self.fresh))
        decoding = self.steps / self._yield * self._decode(self.at_once) / self.at_once if self.decodes else 0
        busy = decoding + self._stall(self.at_once, together) / self.stages
        prefill = self._prefill(together, 0) / self.stages if self.prefills else 0
        intake = self.cost.intake_time(self.prompt, 0)[0] / SECOND * self.ranks
        return 1 / max(busy, prefill, intake, 1 / SECOND)

    def running_at(self, rate: float) -> float:
        """The batch in which a request finds itself: by Little's law, those there on average and itself."""
        low, high = 0.0, float(self.at_once)
        while high - low > 0.02 * max(low, 1):
            middle = (low + high) / 2
            low, high = (middle, high) if middle < rate * self.steps * self.tpot(middle + 1) else (low, middle)
        return min(high + 1, self.at_once)

    def _decode(self, running: float) -> float:
        return self._step(self._batch(round(running / self.stages) or 1))

    def _stall(self, running: float, together: int) -> float:
        """What one request's prefill adds to the steps."""
        if not self.prefills:
            return 0
        riders = (round(running / self.stages) or 1) if self._mixes and self.decodes else 0
        return self._prefill(together, riders)

    def _prefill(self, together: int, riders: int) -> float:
        """For each of so many prompts in one batch, beyond the time of the decodes that ride along."""
        chunks = ceil(self.fresh / self.budget)
        size, priced = ceil(self.fresh / chunks), min(chunks, _MOST_CHUNKS)
        alone = self._step(self._batch(riders)) if riders else 0
        # Attention grows with the square of the length, so the mean prompt has less than the mean of it.
        pairs = self.demand.fresh_pairs / self.demand.requests / (self.fresh * (self.prompt - (self.fresh - 1) / 2))
        total = 0.0
        for chunk in range(priced):
            batch = self._batch(riders)
            batch.drafts = batch.drafts if self._is_vllm else 0
            for _ in range(together):
                batch.add(size, max(size, self.prompt - self.fresh + self.fresh * (chunk + 1) // priced))
            batch.prefill_pairs = round(int(batch.prefill_pairs) * pairs)
            total += max(self._step(batch) - alone, 0)
        return total * chunks / priced / together

    def _batch(self, decodes: int) -> Batch:
        batch = Batch(self.cost.window)
        batch.decodes = decodes
        batch.drafts = decodes * self._drafts
        batch.decode_context = decodes * self.context
        batch.decode_windowed = decodes * min(self.context, self.cost.window)
        return batch

    def _step(self, batch: Batch) -> float:
        gpu, host = self.cost.gpu_time(batch)[0], self.cost.host_time(batch)
        return (max(gpu, host * self.stages) if self._settings.overlaps else gpu + host) / SECOND
