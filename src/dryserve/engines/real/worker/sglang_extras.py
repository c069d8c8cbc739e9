"""Adapters without weights, images without pixels and grammars that allow anything, for SGLang's scheduler."""

from concurrent.futures import Future
from functools import partial
from math import inf
from types import SimpleNamespace
from typing import Any

from sglang.srt.constrained import grammar_manager
from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend, BaseGrammarObject
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.managers.schedule_batch import Modality, MultimodalDataItem, MultimodalInputs

from .link import Link
from .protocol import SECOND, Call


def enable_adapters(scheduler: Any, slots: int) -> None:
    """Only now, as SGLang would otherwise look for the model's layers."""
    manager = SimpleNamespace(max_loras_per_batch=slots, num_pinned_loras=0)
    manager.validate_lora_batch = partial(LoRAManager.validate_lora_batch, manager)
    scheduler.tp_worker.model_runner.lora_manager = manager
    scheduler.enable_lora = True


def images(call: Call, prompt: Any) -> Any:
    """The prompt's ids already differ by image, as they do once SGLang has padded them."""
    items = [
        MultimodalDataItem(modality=Modality.IMAGE, hash=key, pad_value=prompt[at], offsets=[(at, at + tokens - 1)])
        for key, at, tokens in call.images
    ]
    return MultimodalInputs(mm_items=items, padded_input_ids=prompt) if items else None


class _Grammar(BaseGrammarObject):
    def accept_token(self, token: int) -> None:
        pass

    def copy(self) -> "_Grammar":
        return _Grammar()


class _Compilation(Future[_Grammar]):
    def __init__(self, link: Link, ready_at: int) -> None:
        super().__init__()
        self._link = link
        self._ready_at = ready_at

    def done(self) -> bool:
        return self._ready_at <= self._link.now

    def result(self, timeout: float | None = None) -> _Grammar:
        return _Grammar()


class Grammars:
    """SGLang's own queue and cache of grammars, on the link's clock and without a time limit."""

    def __init__(self, scheduler: Any, link: Link) -> None:
        self.ready_at: dict[str, int] = {}  # by rid, until the scheduler has read the request
        self._link = link
        self._scheduler = scheduler
        self._manager = manager = scheduler.grammar_manager
        self._process, self._poll = manager.process_req_with_grammar, manager.get_ready_grammar_requests
        manager.process_req_with_grammar, manager.get_ready_grammar_requests = self._take, self._ready_in_order
        manager.abort_requests = self._abort
        manager.grammar_backend = BaseGrammarBackend()
        manager.SGLANG_GRAMMAR_POLL_INTERVAL = round(manager.SGLANG_GRAMMAR_POLL_INTERVAL * SECOND)
        manager.SGLANG_GRAMMAR_MAX_POLL_ITERATIONS = inf
        grammar_manager.time = SimpleNamespace(perf_counter=lambda: link.now, sleep=self._sleep)

    def _take(self, req: Any) -> Any:
        if req.rid in self.ready_at:
            compilation = _Compilation(self._link, self.ready_at.pop(req.rid))
            self._manager.grammar_backend.executor = SimpleNamespace(submit=lambda *_: compilation)
        return self._process(req)

    def _sleep(self, picoseconds: float) -> None:
        self._link.now += round(picoseconds)

    def _ready_in_order(self) -> list[Any]:
        """SGLang lists them in the order of a set."""
        queue, ready = self._manager.grammar_queue, set(self._poll())
        return [req for req in queue if req in ready]

    def _abort(self, abort: Any) -> None:
        """The request leaves at once, where SGLang would first prefill one token in place of its prompt."""
        for req in self._manager.grammar_queue:
            if req.rid == abort.rid:
                self._manager.grammar_queue.remove(req)
                self._scheduler.send_abort_output(abort, req)
                return
