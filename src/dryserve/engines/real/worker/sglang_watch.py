"""The hooks under SGLang's own server: a step takes the link's time and samples filler. The rest only look on."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.utils import GenerationBatchResult, is_health_check_generate_req
from sglang.srt.plugins.hook_registry import HookType

from .paced_link import PacedLink
from .protocol import Setup
from .sglang_driver import check_pool
from .sglang_gpu import untouched_memory
from .sglang_hooks import GPU_REPLACED
from .sglang_replica import reason_of, status_of

_UNCOUNTED = -1  # the id of a request that is no part of the traffic: a health check, or one that is refused


class Watcher:
    def __init__(self, link: PacedLink, setup: Setup) -> None:
        self._link = link
        self._setup = setup
        self._no_logits = LogitsProcessorOutput(next_token_logits=None)
        self._ready_at: deque[int] = deque()
        self._ids: dict[str, int] = {}  # of open requests
        self._last: dict[str, int] = {}  # the context whose next token is EOS

    def build(self, init: Callable[..., None], scheduler: Any, *args: object) -> None:
        with self._link.reporting_failure(), untouched_memory():
            init(scheduler, *args)
            check_pool(scheduler, self._setup)
        scheduler.run_event_loop = self._link.reporting_failure()(scheduler.run_event_loop)

    def arrive(self, scheduler: Any, req: Any, is_retracted: bool = False) -> None:
        if req.return_logprob:
            req.set_finish_with_abort("The simulated model has no logprobs.")
        if req.rid in self._ids or req.to_finish or is_health_check_generate_req(req):
            return
        prompt, sampling = len(req.origin_input_ids), req.sampling_params
        id = self._ids[req.rid] = self._link.arrive(prompt)
        # The scheduler gives a request without a limit all the room that is left, in whole pages.
        room = scheduler.max_req_len - prompt - 1 - 2 * self._setup.page_size
        if not sampling.ignore_eos:
            length = self._link.length(id, sampling.max_new_tokens < room, sampling.min_new_tokens)
            self._last[req.rid] = prompt + length - 1

    def forward(self, batch: Any) -> Any:
        contexts = batch.seq_lens_cpu.tolist()
        new = [1] * len(contexts) if batch.forward_mode.is_decode() else batch.extend_lens
        rows: list[int] = []
        sampled: list[int] = []
        for req, tokens, context in zip(batch.reqs, new, contexts, strict=True):
            id = self._ids.get(req.rid, _UNCOUNTED)
            rows += (id, tokens, context)
            end = req.tokenizer.eos_token_id if context >= self._last.get(req.rid, context + 1) else None
            sampled.append(self._link.token(id, context) if end is None else end)
        self._ready_at.append(self._link.launch(rows))
        return GenerationBatchResult(
            logits_output=self._no_logits, next_token_ids=torch.tensor(sampled), can_run_cuda_graph=False
        )

    def take_result(self, process: Callable[..., None], scheduler: Any, batch: Any, result: Any) -> None:
        self._link.wait(self._ready_at.popleft())
        before = [(req, len(req.output_ids)) for req in batch.reqs]
        process(scheduler, batch, result)
        if grown := [req for req, had in before if len(req.output_ids) > had and req.rid in self._ids]:
            self._link.tokens([self._ids[req.rid] for req in grown], [len(req.output_ids) for req in grown])
        for req, _ in before:
            if req.finished():
                self._end(req.rid, req.finished_reason.to_json(), req.retraction_count)

    def send(self, output: Any, req: Any = None) -> None:
        if isinstance(output, AbortReq):
            self._end(output.rid, reason_of(output), getattr(req, "retraction_count", 0))

    def _end(self, rid: str, reason: dict[str, Any], retractions: int) -> None:
        if rid in self._ids:
            self._last.pop(rid, None)
            self._link.end(self._ids.pop(rid), status_of(reason), retractions)


watcher = cast(Watcher, None)  # set before the server starts

_REPLACED: dict[str, Callable[..., Any]] = GPU_REPLACED | {
    "managers.load_snapshot.shm_path_for": lambda _: os.path.abspath("loads"),  # or it would stay in /dev/shm
    "managers.tp_worker.TpModelWorker.forward_batch_generation": lambda _, batch, **kwargs: watcher.forward(batch),
}
_WRAPPED: dict[str, tuple[Any, Callable[..., Any]]] = {
    "scheduler.Scheduler.__init__": (HookType.AROUND, lambda *args: watcher.build(*args)),
    "scheduler.Scheduler._add_request_to_queue": (HookType.BEFORE, lambda *a, **k: watcher.arrive(*a, **k)),
    "scheduler.Scheduler.process_batch_result": (HookType.AROUND, lambda *args: watcher.take_result(*args)),
    "scheduler_components.output_sender.SenderWrapper.send_output": (
        HookType.BEFORE,
        lambda _, output, recv_obj=None: watcher.send(output, recv_obj),
    ),
}
HOOKS = {f"sglang.srt.{target}": (HookType.REPLACE, hook) for target, hook in _REPLACED.items()} | {
    f"sglang.srt.managers.{target}": hook for target, hook in _WRAPPED.items()
}
