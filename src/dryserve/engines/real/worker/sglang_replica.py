"""What a running SGLang scheduler reads, runs and sends, turned into the link's messages."""

from array import array
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import torch
from numpy import arange, int64
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.sampling.sampling_params import SamplingParams

from .link import Link
from .protocol import Call, Cancel, Setup, request_name
from .sglang_extras import Grammars, enable_adapters, images
from .sglang_hybrid import stuck_request
from .sglang_tiers import Tiers

_ABORTS = {HTTPStatus.SERVICE_UNAVAILABLE: "queue-full", HTTPStatus.INTERNAL_SERVER_ERROR: "pool-too-small"}


def status_of(reason: dict[str, Any]) -> str:
    return _ABORTS.get(reason.get("status_code", 0), "cancelled") if reason["type"] == "abort" else "completed"


def reason_of(abort: Any) -> dict[str, Any]:
    return {"type": "abort"} | dict(abort.finished_reason or {})


class Replica:
    def __init__(self, scheduler: Any, link: Link, setup: Setup) -> None:
        self.tiers = Tiers(scheduler, link, setup) if setup.tiers else None
        self._skips_reads = setup.flags.get("scheduler_recv_interval", 1) > 1
        self._unread: list[Call | Cancel] = []
        self._woke_at = -1
        self._tier_hits: dict[str, tuple[int, int]] = {}
        self._scheduler = scheduler
        self._link = link
        self._no_logits = LogitsProcessorOutput(next_token_logits=None)
        self._rested = False
        self._ready_at: deque[int] = deque()
        # For each open request: its id, and what to add to its context to get its next token.
        self._open: dict[str, tuple[int, int]] = {}
        self._calls: dict[str, Call] = {}
        self._grammars = Grammars(scheduler, link)
        self._verified: int = (setup.features.get("speculation") or {}).get("verified", 0)
        if lora := setup.features.get("lora"):
            enable_adapters(scheduler, lora["slots"])

    def read(self) -> list[Any]:
        messages, self._unread = self._unread, []
        idle = self._rested and not messages
        if idle or self._woke_at != self._link.now:
            messages += self._link.receive(idle)
        self._woke_at = -1
        if not messages:
            return messages
        self._rested = False
        return [self._request(m) if isinstance(m, Call) else AbortReq(rid=request_name(m.id)) for m in messages]

    def rest(self) -> None:
        """After a wholly idle pass. Time may jump once more of them would change nothing."""
        self._rested = not self._scheduler._prefill_decode_interval_remaining

    def wait_for_transfer(self) -> None:
        """After a pass with nothing to launch or wait for. SGLang would poll until a transfer ends."""
        scheduler = self._scheduler
        if self.tiers is None or self._rested or scheduler.grammar_manager.has_waiting_grammars():
            return
        if self._link.asks_to_decode and not scheduler.running_batch.is_empty():
            return
        if self._skips_reads:  # this pass may not have asked what has arrived
            self._unread += self._link.receive(False)
        if not self._unread and (due := self.tiers.next_pass()) > self._link.now:
            self._unread = self._link.receive(True, due)
            self._woke_at = self._link.now

    def decode(self, update: Callable[..., Any], scheduler: Any, batch: Any) -> Any:
        """Stands in for what ranks tell each other: under speculation, none decodes while another prefills."""
        return update(scheduler, batch) if self._link.may_decode() else None

    def forward(self, batch: Any) -> Any:
        if self._verified and batch.forward_mode.is_decode():
            return self._verify(batch)
        contexts = (batch.seq_lens if self._verified else batch.seq_lens_cpu).tolist()
        new = [1] * len(contexts) if batch.forward_mode.is_decode() else batch.extend_lens
        rows: list[int] = []
        next_tokens = array("q")
        for req, tokens, context in zip(batch.reqs, new, contexts, strict=True):
            id, offset = self._open[req.rid]
            rows += (id, tokens, context)
            next_tokens.append(context + offset)
            if self.tiers is not None:
                self._tier_hits.setdefault(req.rid, (req.cached_tokens_host, req.cached_tokens_storage))
        self._ready_at.append(self._link.launch(rows))
        return GenerationBatchResult(
            logits_output=self._no_logits,
            next_token_ids=torch.frombuffer(next_tokens, dtype=torch.int64),
            can_run_cuda_graph=False,
        )

    def _verify(self, batch: Any) -> Any:
        rows: list[int] = []
        next_tokens: list[int] = []
        accepted: list[int] = []
        for req, context in zip(batch.reqs, batch.seq_lens.tolist(), strict=True):
            rows += (int(req.rid), self._verified, context + self._verified)
            generated, call = context + 1 - len(req.origin_input_ids), self._calls.get(req.rid)
            # A step that follows the end of an answer is wasted, and its result is never read.
            first, drafts = (call.answer + generated, call.accepted[generated : generated + 1]) if call else (0, [])
            next_tokens += range(first, first + self._verified)
            accepted.append(min(1 + sum(drafts), self._verified))
        self._ready_at.append(self._link.launch(rows, rows[::3]))
        return GenerationBatchResult(
            logits_output=self._no_logits,
            next_token_ids=torch.tensor(next_tokens),
            accept_lens=torch.tensor(accepted),
            speculative_num_draft_tokens=self._verified,
            can_run_cuda_graph=False,
        )

    def wait_for_result(self) -> None:
        self._link.wait(self._ready_at.popleft())

    def send(self, output: Any, req: Any) -> None:
        if isinstance(output, AbortReq):
            self._end(output.rid, reason_of(output), req.retraction_count)
            return
        rids, totals = output.rids, output.completion_tokens
        if not all(map(self._open.__contains__, rids)):
            # An aborted request's result can still be in flight. Its client has gone.
            totals = [total for rid, total in zip(rids, totals, strict=True) if rid in self._open]
            rids = [rid for rid in rids if rid in self._open]
        if self._verified:  # an abort does not cut accepted drafts off at the end of the answer
            totals = [min(total, self._calls[rid].length) for rid, total in zip(rids, totals, strict=True)]
        self._link.tokens(list(map(int, rids)), totals)
        if any(output.finished_reasons):
            for rid, reason, count in zip(output.rids, output.finished_reasons, output.retraction_counts, strict=True):
                if reason:
                    self._end(rid, reason, count)

    def abort_if_stuck(self) -> None:
        """After a pass that admitted nothing. With the pool empty too, SGLang would try the same for ever."""
        scheduler = self._scheduler
        if self.tiers is not None and self.tiers.refetched:
            return
        if (stuck := stuck_request(scheduler)) is not None:
            reason = {"type": "abort", "status_code": HTTPStatus.INTERNAL_SERVER_ERROR, "message": "Pool too small."}
            scheduler.abort_request(AbortReq(rid=stuck.rid, finished_reason=reason))

    def _request(self, call: Call) -> Any:
        prompt = array("q", b"".join([arange(*tokens, dtype=int64).tobytes() for tokens in call.prompt]))
        sampling = SamplingParams(max_new_tokens=call.max_tokens, ignore_eos=call.ignore_eos, temperature=0)
        sampling.normalize(None)
        if call.length < call.max_tokens:
            sampling.stop_token_ids = {call.answer + call.length - 1}
        rid = request_name(call.id)
        self._open[rid] = call.id, call.answer - len(prompt)
        self._calls[rid] = call
        if call.schema:
            sampling.json_schema = call.schema
            self._grammars.ready_at[rid] = call.grammar_at
        return TokenizedGenerateReqInput(
            rid=rid,
            input_text=None,
            input_ids=prompt,
            input_embeds=None,
            mm_inputs=images(call, prompt),
            token_type_ids=None,
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            token_ids_logprob=None,
            stream=True,
            lora_id=call.adapter or None,
            priority=call.priority,
            routing_key=call.routing_key or None,
        )

    def _end(self, rid: str, reason: dict[str, Any], retractions: int) -> None:
        if self._open.pop(rid, None) is not None:
            del self._calls[rid]
            self._link.end(int(rid), status_of(reason), retractions, *self._tier_hits.pop(rid, (0, 0)))
