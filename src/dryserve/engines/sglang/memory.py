"""What SGLang's scheduler does with KV memory, for a model with one pool. Hybrid models override it."""

from mypy_extensions import i64

from dryserve.cache.radix import RadixCache
from dryserve.engines.fast import FastEngine
from dryserve.engines.sglang.budget import PrefillBudget
from dryserve.engines.sglang.reserve import Reserve
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import SglangSettings
from dryserve.workload.request import Request


class Memory:
    def __init__(self, engine: FastEngine, settings: SglangSettings, cache: RadixCache) -> None:
        self.cache = cache
        self.reserve = Reserve(engine)
        self.caching: bool = not settings.disable_radix_cache
        self.retries = False  # whether admission is tried in every pass, even after the batch was found full
        self.takes_pairs = True  # whether EAGLE makes pairs of tokens the tree's keys
        self.overshoot: i64 = 0  # by how many accepted drafts the result in hand passes the end of its answer
        self._engine = engine
        self._settings = settings
        self._capacity: i64 = settings.max_total_tokens

    def budget(self) -> PrefillBudget:
        return PrefillBudget(self.cache, self._settings, self.reserve)

    def sequence(self, request: Request, now: int, max_tokens: i64) -> SglangSequence:
        return SglangSequence(request, now, max_tokens, self.cache.root)

    def usage(self) -> float:
        return 1.0 - float(self.cache.free + self.cache.evictable) / float(self._capacity)

    def make_room(self, tokens: i64) -> bool:
        """Evict until that many tokens can be allocated, if they can."""
        return self.cache.make_room(tokens)

    # Admission: `match`, `hold` while the budget is asked, and `pass_over` if it says no.

    def match(self, sequence: SglangSequence) -> None:
        if self.caching:
            sequence.node = self.cache.match(sequence.runs, sequence.known() - 1 - sequence.lag)

    def hold(self, sequence: SglangSequence) -> None:
        self.cache.lock(sequence.node)

    def pass_over(self, sequence: SglangSequence) -> None:
        self.cache.unlock(sequence.node)

    # Allocation, before the requests' `computed` grows.

    def allocate_prefill(self, batch: list[SglangSequence]) -> i64:
        """For each request's chunk. Returns the sum of the chunks."""
        cache = self.cache
        tokens: i64 = 0
        paged: i64 = 0
        for sequence in batch:
            tokens += sequence.chunk
            paged += cache.ceil(sequence.computed + sequence.chunk) - cache.ceil(sequence.computed)
        self.allocate(paged, tokens if cache.page_size == 1 else tokens + len(batch) * cache.page_size)
        return tokens

    def decode_tokens(self) -> i64:
        """What one more token for each running request takes."""
        pages = self._engine.cohort.new_pages(1)
        for sequence in self._engine.solo:
            if self.cache.floor(sequence.computed) == sequence.computed:
                pages += 1
        return pages * self.cache.page_size

    def growth(self, sequence: SglangSequence, length: i64) -> i64:
        """What it takes to give a request room for `length` tokens. Whoever allocates that sets its `allocated`."""
        return max(0, self.cache.ceil(length) - self.cache.ceil(max(sequence.computed, sequence.allocated)))

    def allocate_decode(self, tokens: i64, room: i64, mixed: bool) -> None:
        """Once for each step in which the running requests decode, beside prefills if `mixed`."""
        self.allocate(tokens, room)

    def allocate(self, tokens: i64, room: i64) -> None:
        """SGLang first makes `room`, which is a cautious estimate of the tokens."""
        self.cache.make_room(room)
        self.cache.free -= tokens

    # Spans.

    def horizon(self, steps: i64) -> i64:
        """How many of the cohort's next steps `settle` can take together."""
        cache = self.cache
        return self._engine.cohort.steps_within((cache.free + cache.evictable) // cache.page_size, steps)

    def settle(self, steps: i64) -> None:
        cohort, page = self._engine.cohort, self.cache.page_size
        self.allocate(cohort.new_pages(steps) * page, (cohort.new_pages(steps - 1) + cohort.size) * page)

    # Results.

    def took_token(self, sequence: SglangSequence) -> None:
        if sequence.generated == sequence.length:
            self.checkpoint(sequence, sequence.computed)
        elif sequence.uncached:
            self.checkpoint(sequence, sequence.known() - 1)
        sequence.uncached = False

    def checkpoint(self, sequence: SglangSequence, tokens: i64) -> None:
        """Put a request's first tokens in the tree."""
        if not self.caching:
            return
        cache = self.cache
        sequence.node = cache.insert(sequence.runs, tokens - sequence.lag, sequence.node, sequence.inserted)
        prompt_end = cache.floor(sequence.input_tokens - sequence.lag)
        if 0 < prompt_end < sequence.node.end:
            cache.match(sequence.runs, prompt_end)  # the answer becomes a node of its own
        cache.policy.inserted(sequence.node, sequence.inserted, prompt_end, sequence.request.priority)
        sequence.inserted = sequence.node.end

    def free(self, sequence: SglangSequence) -> None:
        cache = self.cache
        cache.free += cache.ceil(max(sequence.computed, sequence.allocated)) - sequence.node.end
        cache.unlock(sequence.node)
        sequence.node = cache.root
        sequence.computed = sequence.allocated = sequence.inserted = 0
