"""Stands in for vLLM's workers: a step takes the link's time, and samples the tokens that the workload has chosen."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from .link import Link, UnsupportedError
from .vllm_hybrid import hybrid_layers
from .vllm_offload import Copier


class Answer:
    """What a worker needs to know of a request."""

    __slots__ = ("accepted", "first_token", "host_tokens", "id", "known", "loaded_from", "prefill", "request")

    def __init__(self, id: int, first_token: int, request: Any, accepted: Sequence[int] = ()) -> None:
        self.id = id
        self.first_token = first_token  # the id that a context of no tokens would sample; ids go up with the context
        self.request = request
        self.prefill = 0  # the tokens that it had when it was last admitted
        self.known = 0  # and those that it has now, of which the scheduler hears later
        self.accepted = accepted  # drafts, for each length of the answer
        self.loaded_from: int | None = None  # the token at which a load from the CPU tier began
        self.host_tokens = 0

    def token_after(self, context: int) -> int:
        return self.first_token + context

    def verify(self, drafts: int) -> list[int]:
        """The drafts that are accepted, and the token after them."""
        known, generated = self.known, self.known - self.request.num_prompt_tokens
        self.known += 1 + (min(drafts, self.accepted[generated]) if generated < len(self.accepted) else 0)
        return [self.token_after(context) for context in range(known, self.known)]


class _Result:
    """The future of a step. Time passes when the engine waits for it."""

    __slots__ = ("_end", "_executor", "_output")

    def __init__(self, executor: "SimulatedExecutor", end: int, output: Any) -> None:
        self._executor = executor
        self._end = end
        self._output = output

    def result(self) -> Any:
        self._executor.link.wait(self._end)
        self._executor.returned = self._output
        return self._output


class SimulatedExecutor(Executor):
    supports_pp = True
    link: Link  # set before the first step
    copier: Copier | None = None

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        self.answers: dict[str, Answer] = {}
        self.returned: Any = None  # the last output, until its drafts are taken

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        answers = self.answers
        running = scheduler_output.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for admitted in scheduler_output.scheduled_new_reqs:  # for the V2 runner, those that resume too
            answer = answers[admitted.req_id]
            if answer.prefill == 0 and answer.loaded_from is not None:
                answer.host_tokens = admitted.num_computed_tokens - answer.loaded_from
            answer.known = answer.prefill = len(admitted.prefill_token_ids)
            computed[admitted.req_id] = admitted.num_computed_tokens
        rows: list[int] = []
        sampled: list[list[int]] = []
        drafts = scheduler_output.scheduled_spec_decode_tokens
        for name, tokens in scheduler_output.num_scheduled_tokens.items():
            answer = answers[name]
            context = computed[name] + tokens
            rows += (answer.id, tokens, context)
            if context < answer.prefill:
                sampled.append([])
            elif name in drafts and answer.known > answer.prefill:  # those in a request's first step are padding
                sampled.append(answer.verify(len(drafts[name])))
            else:
                sampled.append([answer.token_after(answer.known)])
                answer.known += 1
        names = list(scheduler_output.num_scheduled_tokens)
        places = dict(zip(names, range(len(names)), strict=True))
        output = ModelRunnerOutput(req_ids=names, req_id_to_index=places, sampled_token_ids=sampled)
        self._launched = _Result(self, self._launch(rows, scheduler_output, output), output)
        return self._launched if non_block else self._launched.result()

    def take_draft_token_ids(self) -> Any:
        """Under async scheduling, vLLM asks only to check them against a grammar, which allows all."""
        output, self.returned = self.returned, None
        if output is None or self.scheduler_config.async_scheduling:
            return None
        sampled = zip(map(self.answers.get, output.req_ids), output.sampled_token_ids, strict=True)
        requests = [answer.request for answer, tokens in sampled if answer and tokens]
        names = [request.request_id for request in requests if request.num_computed_tokens]  # not preempted
        return DraftTokenIds(names, [[0] * self.vllm_config.num_speculative_tokens for _ in names])

    def _launch(self, rows: list[int], step: Any, output: Any) -> int:
        link, copier, plan, answers = self.link, self.copier, step.kv_connector_metadata, self.answers
        verifying = [answers[name].id for name in step.scheduled_spec_decode_tokens]
        encoding = [(answers[name].id, at) for name, places in step.scheduled_encoder_inputs.items() for at in places]
        if copier is None:
            return link.launch(rows, verifying, encoding) if rows else 0
        for job in plan.load_jobs.values():
            answer = self.answers[job.req_id]
            if answer.request.num_tokens == 1:
                raise UnsupportedError("vLLM would load a prompt of one token for ever. Use a --block-size above 1.")
            answer.loaded_from = job.dst_spec.block_indices[0] * self.cache_config.block_size
        link.now = copier.flush(plan, link.now)
        end = link.launch(rows, verifying, encoding) if rows else 0
        output.kv_connector_output = copier.after_launch(plan, link.now, end)
        return end

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return self._launched if non_block else self._launched.result()

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Answers start-up's questions as one worker that holds every layer."""
        match method:
            case "get_kv_cache_spec":
                return [hybrid_layers(self.vllm_config, self._layers())]
            case "determine_available_memory":
                page_bytes = sum(layer.page_size_bytes for layer in self._layers().values())
                return [page_bytes * self.cache_config.num_gpu_blocks_override]
            case "get_supported_kv_cache_layouts":
                return [["LBNHC", "LBHNC"]]
            case "get_supported_tasks":
                return [("generate",)]
            case "compile_or_warm_up_model":
                return []
        return [None]

    def check_health(self) -> None:
        """There is no worker to fail."""

    def _layers(self) -> dict[str, Any]:
        model = self.model_config
        layer = FullAttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(self.parallel_config),
            head_size=model.get_head_size(),
            dtype=model.dtype,
            # The CPU tier asks whether an EAGLE drafter's layer is among them.
            is_draft=bool(self.vllm_config.kv_transfer_config and self.vllm_config.num_prefill_lookahead_tokens),
        )
        return {f"model.layers.{index}.attn": layer for index in range(model.get_total_num_hidden_layers())}
