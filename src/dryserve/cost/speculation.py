"""The cost of a step under speculative decoding: the model verifies drafts, and a drafter makes the next ones."""

from mypy_extensions import i64

from dryserve.cost.base import Batch, Cost
from dryserve.cost.physical import AttentionRates, Curve
from dryserve.network.collectives.exchange import Use


class Verifying:
    """What drafts add to the model's pass, besides being tokens in its layers."""

    def __init__(self, drafts: i64, logits: Curve, state: i64, full: AttentionRates, windowed: AttentionRates) -> None:
        """The rates are what all of a request's `drafts` add for each key, and `state` is for each draft."""
        self._drafts = drafts
        self._logits = logits
        self._state = state
        self._full = full
        self._windowed = windowed

    def time(self, batch: Batch) -> i64:
        if batch.drafts == 0:
            return 0
        full = self._full
        windowed = self._windowed
        if batch.prefills:
            keys = full.mixed_key * batch.decode_context + windowed.mixed_key * batch.decode_windowed
        else:
            keys = full.decode_key * batch.decode_context + windowed.decode_key * batch.decode_windowed
        requests = batch.decodes + batch.prefills
        logits = max(self._logits.at(requests + batch.drafts) - self._logits.at(requests), 0)
        return keys // (self._drafts * batch.decodes) * batch.drafts + logits + self._state * batch.drafts


class Drafting:
    """The drafter takes in all of a step's tokens, which gives the first draft. Each further one is another pass."""

    def __init__(self, first: Cost, further: Cost, fusing: Curve, passes: i64, topk: i64, after_prefills: bool) -> None:
        self._first = first
        self._further = further
        self._fusing = fusing
        self._passes = passes
        self._topk = topk
        self._after_prefills = after_prefills  # whether a step that verifies nothing has the further passes

    def gpu_time(self, batch: Batch) -> i64:
        time = self._first.gpu_time(self._taken_in(batch))[0] + self._fusing.at(batch.tokens())
        if self._goes_on(batch):
            branches = self._branches(batch)
            time += self._passes * (self._further.gpu_time(branches)[0] + self._fusing.at(branches.decodes))
        return time

    def lockstep_time(self, batches: list[Batch]) -> i64:
        time = self._first.lockstep_time([self._taken_in(batch) for batch in batches]) + self._fusing_time(batches)
        if any(self._goes_on(batch) for batch in batches):
            branches = [self._branches(batch) for batch in batches]
            time += self._passes * (self._further.lockstep_time(branches) + self._fusing_time(branches))
        return time

    def traffic(self, batches: list[Batch]) -> list[Use]:
        uses = self._first.traffic([self._taken_in(batch) for batch in batches])
        if not any(self._goes_on(batch) for batch in batches):
            return uses
        further = self._further.traffic([self._branches(batch) for batch in batches])
        return uses + [use._replace(count=use.count * int(self._passes)) for use in further]

    def _fusing_time(self, batches: list[Batch]) -> i64:
        most: i64 = 0
        for batch in batches:
            most = max(most, batch.tokens())
        return self._fusing.at(most) if most else 0

    def _goes_on(self, batch: Batch) -> bool:
        return self._passes > 0 and (batch.drafts > 0 or (self._after_prefills and batch.tokens() > 0))

    def _taken_in(self, batch: Batch) -> Batch:
        window = self._first.window
        if window == 0 or window == batch.window:
            return batch
        own = _decodes(window, batch.decodes, batch.decodes, batch.decode_context)
        own.drafts = batch.drafts
        own.prefills = batch.prefills
        own.prefill_tokens = batch.prefill_tokens
        own.prefill_context = batch.prefill_context
        own.prefill_pairs = batch.prefill_pairs
        own.prefill_windowed = min(batch.prefill_context, batch.prefill_tokens + batch.prefills * window)
        own.prefill_windowed_pairs = min(batch.prefill_pairs, batch.prefill_tokens * window)
        return own

    def _branches(self, batch: Batch) -> Batch:
        """Those of one request's tree read its keys once."""
        requests = batch.decodes + batch.prefills
        context = batch.decode_context + batch.prefill_context
        return _decodes(self._further.window, requests * self._topk, requests, context)


def _decodes(window: i64, tokens: i64, requests: i64, context: i64) -> Batch:
    batch = Batch(window)
    batch.decodes = tokens
    batch.decode_context = context
    batch.decode_windowed = min(context, requests * window)
    return batch


class SpeculativeCost(Cost):
    """Without `drafting` the host looks drafts up, for `lookup` picoseconds a request."""

    def __init__(
        self, target: Cost, verifying: Verifying, drafting: Drafting | None, lookup: i64, host_draft: i64
    ) -> None:
        super().__init__(target.window, target.host_rates)
        self.target = target
        self._verifying = verifying
        self._drafting = drafting
        self._lookup = lookup
        self._host_draft = host_draft

    def gpu_time(self, batch: Batch) -> tuple[i64, i64, i64]:
        time = self.target.gpu_time(batch)[0] + self._verifying.time(batch)
        drafting = self._drafting
        return (time if drafting is None else time + drafting.gpu_time(batch)), 0, 1

    def lockstep_time(self, batches: list[Batch]) -> i64:
        verifying: i64 = 0
        for batch in batches:
            verifying = max(verifying, self._verifying.time(batch))
        time = self.target.lockstep_time(batches) + verifying
        drafting = self._drafting
        return time if drafting is None else time + drafting.lockstep_time(batches)

    def traffic(self, batches: list[Batch]) -> list[Use]:
        uses = self.target.traffic(batches)
        drafting = self._drafting
        return uses if drafting is None else uses + drafting.traffic(batches)

    def host_time(self, batch: Batch) -> i64:
        added = self._lookup * (batch.decodes + batch.prefills) + self._host_draft * batch.drafts
        return self.target.host_time(batch) + added
