"""Builds vLLM's EngineCore as `vllm serve` does, and turns its loop."""

from types import MappingProxyType
from typing import Any

from torch import nn
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.registry import ModelRegistry
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from .link import Link, UnsupportedError
from .probes import VllmProbes
from .protocol import Call, Setup, request_name
from .vllm_executor import Answer, SimulatedExecutor
from .vllm_features import Extras, feature_arguments
from .vllm_hybrid import hybrid_arguments
from .vllm_offload import Copier, transfer_config
from .vllm_platform import SimulatedPlatform


class _StandIn(nn.Module):
    """Never built. vLLM reads its signatures, where for its own Llama it would import itself anew in a subprocess."""

    supports_pp = supports_lora = True
    packed_modules_mapping = embedding_modules = MappingProxyType[str, str]({})

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any = None) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...
    def make_empty_intermediate_tensors(self, batch_size: int, dtype: Any, device: Any) -> None: ...


ModelRegistry.register_model("LlamaForCausalLM", _StandIn)
ModelRegistry.register_model("EagleLlamaForCausalLM", _StandIn)


def engine_arguments(setup: Setup) -> dict[str, Any]:
    """Also puts the card in place."""
    SimulatedPlatform.card = setup.device
    SimulatedPlatform.memory_mib = setup.memory_mib
    return (
        setup.flags
        | hybrid_arguments(setup)
        | feature_arguments(setup)
        | {
            "model": setup.model,
            "block_size": setup.page_size,
            "num_gpu_blocks_override": setup.pages,
            "distributed_executor_backend": SimulatedExecutor,
            "enforce_eager": True,
        }
    )


def build(setup: Setup) -> Any:
    arguments = engine_arguments(setup) | {"skip_tokenizer_init": True}
    if setup.tiers:
        arguments["kv_transfer_config"] = transfer_config(setup)
    try:
        config = EngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
        core = EngineCore(config, SimulatedExecutor, log_stats=False)
    except ValueError as error:
        raise refusal(error) from error
    if not config.use_v2_model_runner:
        raise UnsupportedError("vLLM chose its V1 model runner, and dryserve stands in only for V2.")
    return core


def refusal(error: ValueError) -> UnsupportedError:
    return UnsupportedError(f"vLLM refuses these flags: {_reason(error)}")


def _reason(error: ValueError) -> str:
    """Pydantic's own text would quote the whole configuration."""
    if not hasattr(error, "errors"):
        return str(error)
    return "; ".join(" ".join([*map(str, one["loc"]), one["msg"]]) for one in error.errors())


class Loop:
    """What EngineCoreProc's busy loop does, with the link in place of its sockets."""

    def __init__(self, setup: Setup, link: Link) -> None:
        self._core = build(setup)
        self._core.model_executor.link = self._link = link
        link.probes = VllmProbes(self._core)
        self._answers: dict[str, Answer] = self._core.model_executor.answers
        self._extras = Extras(setup, self._core, link)
        self._copier = Copier(setup, self._core.scheduler.connector, link) if setup.tiers else None
        self._core.model_executor.copier = self._copier

    def run(self) -> None:
        core, copier = self._core, self._copier
        # Empty passes drain the queue of batches, and with pipelining wait for a request's turn. More never end.
        patience = 4 * core.batch_queue_size + 4
        empty_passes = 0
        while True:
            # vLLM polls for as long as a copy or a grammar is under way. Once that changes nothing, time jumps ahead.
            wake_at = self._next_change() if empty_passes > patience else 0
            if empty_passes > patience and self._answers and not wake_at:
                raise UnsupportedError("With these flags vLLM hangs: it can never schedule the next waiting request.")
            idle = wake_at > self._link.now or not (core.batch_queue or core.scheduler.has_requests())
            for message in self._link.receive(idle, wake_at if idle else 0):
                empty_passes = 0
                if isinstance(message, Call):
                    self._add(message)
                else:
                    self._cancel(message.id)
            if idle and 0 < wake_at <= self._link.now:
                empty_passes = 0
            outputs, executed = core.step_fn()
            if outputs:
                self._report(outputs[0].outputs)
            core.post_step(executed or bool(outputs))  # in a pipeline, drafts come back in a later pass
            empty_passes = 0 if executed or (copier and copier.busy) else empty_passes + 1

    def _next_change(self) -> int:
        grammar = self._extras.next_grammar(self._link.now) if self._answers else 0
        return min(filter(None, [grammar, self._copier.next_end() if self._copier else 0]), default=0)

    def _add(self, call: Call) -> None:
        stop = [call.answer + call.length - 1] if call.length < call.max_tokens else None
        sampling = SamplingParams(
            max_tokens=call.max_tokens,
            stop_token_ids=stop,
            ignore_eos=call.ignore_eos,
            detokenize=False,
            structured_outputs=self._extras.structure(call),
        )
        request = Request(
            request_name(call.id),
            call.prompt_ids(),
            sampling,
            pooling_params=None,
            arrival_time=call.arrived_at,
            priority=call.priority,
            block_hasher=self._core.request_block_hasher,
            lora_request=self._extras.adapter(call),
            mm_features=self._extras.images(call),
        )
        self._extras.compile(call, request)
        first_token = call.answer - request.num_prompt_tokens
        self._answers[request.request_id] = Answer(call.id, first_token, request, call.accepted)
        self._core.add_request(request)

    def _cancel(self, id: int) -> None:
        name = request_name(id)
        if name in self._answers:
            self._core.abort_requests([name])
            self._end(name, "cancelled")

    def _report(self, outputs: list[Any]) -> None:
        if not outputs:
            return
        answers = [self._answers[output.request_id] for output in outputs]
        self._link.tokens([one.id for one in answers], [one.request.num_output_tokens for one in answers])
        for output in outputs:
            if output.finish_reason is not None:
                self._end(output.request_id, "completed")

    def _end(self, name: str, status: str) -> None:
        answer = self._answers.pop(name)
        self._link.end(answer.id, status, answer.request.num_preemptions, answer.host_tokens)
