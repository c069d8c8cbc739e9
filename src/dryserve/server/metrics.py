"""`/metrics`, under each engine's names and with its buckets. Times are simulated."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, cast

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from dryserve.engines.vllm.settings import VllmSettings
from dryserve.live import Live
from dryserve.metrics.results import CANCELLED, COMPLETED
from dryserve.server.choices import Choice
from dryserve.server.speculation import Verified
from dryserve.units import SECOND

# fmt: off
_VLLM_TTFT = (.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560)
_VLLM_GAP = (.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_VLLM_LATENCY = (.3, .5, .8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_SGLANG_TTFT = (.1, .2, .4, .6, .8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
_SGLANG_GAP = (.002, .004, .006, .008, .01, .015, .02, .025, .03, .035, .04, .06, .08, .1, .2, .4, .6, .8, 1, 2, 4, 6,
               8)
_SGLANG_LATENCY = (*_SGLANG_TTFT, 600, 1200, 1800, 2400)
_SGLANG_QUEUE = (0, .001, .005, .01, .05, .1, .2, .5, 1, 2, 3, 4, 5, 10, 15, *range(20, 100, 10),
                 *range(100, 1000, 100), *range(1000, 2001, 200), 2500, 3000)
_SGLANG_SIZES = (100, 300, 500, 700, 1000, 1500, *range(2000, 10_000, 1000), *range(10_000, 30_001, 2500), 35_000,
                 40_000, 60_000, 80_000, 100_000, 200_000, 300_000, 400_000, 600_000, 800_000, 1_000_000, 1_100_000)
# fmt: on


class Histogram:
    """prometheus_client's takes a lock and scans its buckets for each value, which is too slow for each token."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class _Served:
    """The figures that SGLang keeps apart for requests that stream and those that do not."""

    def __init__(self, first: Sequence[float], gap: Sequence[float], latency: Sequence[float]) -> None:
        self.ttft, self.tpot, self.e2e = Histogram(first), Histogram(gap), Histogram(latency)
        self.prompt_tokens = self.generated = 0


class Metrics:
    def __init__(self, live: Live, model: str) -> None:
        self._live = live
        self._settings = live.deployment.settings
        vllm = isinstance(self._settings, VllmSettings)
        self._prefix = "vllm:" if vllm else "sglang:"
        self._labels = {"model_name": model} | ({"engine": "0"} if vllm else {"engine_type": "unified"})
        first, gap, latency = (
            (_VLLM_TTFT, _VLLM_GAP, _VLLM_LATENCY) if vllm else (_SGLANG_TTFT, _SGLANG_GAP, _SGLANG_LATENCY)
        )
        sizes = [size for power in range(9) for lead in (1, 2, 5) if (size := lead * 10**power) <= live.context_length]
        whole = _Served(first, gap, latency)
        self._served = (whole, whole if vllm else _Served(first, gap, latency))  # by whether a request streams
        self._gaps = Histogram(gap)
        self._inference, self._prefill, self._decode = (Histogram(latency) for _ in range(3))
        self._queue = Histogram(latency if vllm else _SGLANG_QUEUE)
        self._prompts, self._answers, self._computed = (Histogram(sizes if vllm else _SGLANG_SIZES) for _ in range(3))
        speculation = self._settings.features.speculation
        self.verified = Verified(speculation) if speculation else None
        self._prompt_tokens = self._preemptions = 0
        self._cached = Counter({"device": 0})
        self._ended = Counter({"stop": 0, "length": 0, "abort": 0})

    def count_tokens(self, choice: Choice) -> None:
        """For those that have come since it was last counted."""
        call, served, last_at = choice.call, self._served[choice.streams], choice.token_at
        outcome, new = call.outcome, call.sent - choice.counted
        if choice.ask.max_tokens != 0:
            served.generated += new
        if not choice.counted:
            served.ttft.add((outcome.first_token_at - outcome.arrived_at) / SECOND)
            served.prompt_tokens += call.request.input_tokens
            self._prompt_tokens += call.request.input_tokens
            self._cached.update(choice.cached_by_tier())
            new, last_at = new - 1, outcome.first_token_at
        if new:
            self._gaps.add((outcome.token_at - last_at) / (SECOND * new), new)

    def count_end(self, choice: Choice) -> None:
        call, served = choice.call, self._served[choice.streams]
        outcome = call.outcome
        self._preemptions += outcome.preemptions
        if self.verified:
            self.verified.add(call)
        if call.status == CANCELLED:
            self._ended["abort"] += 1
        if call.status != COMPLETED:
            return
        self._ended[choice.finish_reason()] += 1
        decode = (call.ended_at - outcome.first_token_at) / SECOND
        served.e2e.add((call.ended_at - outcome.arrived_at) / SECOND)
        self._queue.add((outcome.admitted_at - outcome.queued_at) / SECOND)
        self._inference.add((call.ended_at - outcome.admitted_at) / SECOND)
        self._prefill.add((outcome.first_token_at - outcome.admitted_at) / SECOND)
        self._decode.add(decode)
        served.tpot.add(decode / max(1, call.sent - 1))
        self._prompts.add(int(call.request.input_tokens))
        self._computed.add(int(call.request.input_tokens - outcome.cached_tokens))
        self._answers.add(choice.tokens())

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield self._histogram("inter_token_latency_seconds", self._gaps)
        if isinstance(self._settings, VllmSettings):
            yield from self._of_requests(self._served[0], {})
            yield from self._vllm(self._settings)
        else:
            for whole, streamed in zip(self._of_sglang_requests(False), self._of_sglang_requests(True), strict=True):
                whole.samples += streamed.samples
                yield whole
            yield from self._sglang(self._settings.page_size)

    def _of_requests(self, served: _Served, more: dict[str, str]) -> Iterator[Metric]:
        yield self._counter("prompt_tokens", served.prompt_tokens, more)
        yield self._counter("generation_tokens", served.generated, more)
        yield self._histogram("time_to_first_token_seconds", served.ttft, more)
        yield self._histogram("request_time_per_output_token_seconds", served.tpot, more)
        yield self._histogram("e2e_request_latency_seconds", served.e2e, more)

    def _of_sglang_requests(self, streams: bool) -> Iterator[Metric]:
        served, more = self._served[streams], {"is_streaming": str(streams).lower()}
        yield from self._of_requests(served, more)
        yield self._counter("num_requests", sum(served.e2e.counts), more)

    def _vllm(self, settings: VllmSettings) -> Iterator[Metric]:
        running, waiting, usage = self._live.load()
        yield self._gauge("num_requests_running", running)
        yield self._gauge("num_requests_waiting", waiting)
        yield self._gauge("kv_cache_usage_perc", usage)
        config = {key: str(getattr(settings, key)) for key in ("block_size", "num_gpu_blocks", "enable_prefix_caching")}
        yield self._gauge("cache_config_info", 1, config)
        yield self._counter("prefix_cache_queries", self._prompt_tokens if settings.enable_prefix_caching else 0)
        yield self._counter("prefix_cache_hits", self._cached["device"])
        if settings.host_blocks:
            yield self._counter("external_prefix_cache_queries", self._prompt_tokens - self._cached["device"])
            yield self._counter("external_prefix_cache_hits", self._cached.total() - self._cached["device"])
        yield self._counter("prompt_tokens_cached", self._cached.total())
        yield self._counter("num_preemptions", self._preemptions)
        yield self._counters("request_success", "finished_reason", self._ended)
        yield self._histogram("request_queue_time_seconds", self._queue)
        yield self._histogram("request_inference_time_seconds", self._inference)
        yield self._histogram("request_prefill_time_seconds", self._prefill)
        yield self._histogram("request_decode_time_seconds", self._decode)
        yield self._histogram("request_prompt_tokens", self._prompts)
        yield self._histogram("request_prefill_kv_computed_tokens", self._computed)
        yield self._histogram("request_generation_tokens", self._answers)
        if settings.features.lora:
            yield self._adapters(settings.features.lora.slots)
        if verified := self.verified:
            yield self._counter("spec_decode_num_drafts", verified.steps())
            yield self._counter("spec_decode_num_draft_tokens", verified.proposed())
            yield self._counter("spec_decode_num_accepted_tokens", verified.accepted())
            reached = Counter({str(place): verified.steps(place + 1) for place in range(verified.settings.depth)})
            yield self._counters("spec_decode_num_accepted_tokens_per_pos", "position", reached)

    def _adapters(self, slots: int) -> Metric:
        """Gateways take the series with the latest time for the current one."""
        running: dict[str, None] = {}
        waiting: dict[str, None] = {}
        for call in self._live.unfinished():
            if (extras := call.request.extras) and extras.adapter:
                (running if call.sent else waiting)[extras.adapter] = None
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        family = GaugeMetricFamily("vllm:lora_requests_info", "Simulated.", labels=labels)
        family.add_metric([str(slots), ",".join(running), ",".join(waiting)], time.time())
        return family

    def _sglang(self, page_size: int) -> Iterator[Metric]:
        running, waiting, usage = self._live.load()
        pool = self._live.deployment.kv_tokens
        yield self._gauge("num_running_reqs", running)
        yield self._gauge("num_queue_reqs", waiting)
        yield self._gauge("token_usage", usage)
        yield self._gauge("num_used_tokens", round(usage * pool))
        yield self._gauge("max_total_num_tokens", pool)
        yield self._gauge("page_size", page_size)
        yield self._gauge("context_len", self._live.context_length)
        yield self._gauge("cache_hit_rate", self._cached.total() / max(1, self._prompt_tokens))
        yield self._counters("cached_tokens", "cache_source", self._cached)
        yield self._counter("num_aborted_requests", self._ended["abort"])
        yield self._counter("num_retracted_requests", self._preemptions)
        yield self._histogram("queue_time_seconds", self._queue)
        yield self._histogram("prompt_tokens_histogram", self._prompts)
        yield self._histogram("uncached_prompt_tokens_histogram", self._computed)
        yield self._histogram("generation_tokens_histogram", self._answers)
        if verified := self.verified:
            yield self._gauge("spec_accept_length", verified.accept_length())
            yield self._gauge("spec_accept_rate", verified.accepted() / max(verified.proposed(), 1))
            yield self._counter("spec_verify_calls", verified.steps())

    def _gauge(self, name: str, value: float, more: dict[str, str] | None = None) -> Metric:
        return self._single(GaugeMetricFamily, name, more, value)

    def _counter(self, name: str, value: int, more: dict[str, str] | None = None) -> Metric:
        return self._single(CounterMetricFamily, name, more, value)

    def _counters(self, name: str, label: str, values: Counter[str]) -> Metric:
        family = CounterMetricFamily(self._prefix + name, "Simulated.", labels=[*self._labels, label])
        for kind, value in values.items():
            family.add_metric([*self._labels.values(), kind], value)
        return family

    def _histogram(self, name: str, histogram: Histogram, more: dict[str, str] | None = None) -> Metric:
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        return self._single(HistogramMetricFamily, name, more, buckets, histogram.total)

    def _single(self, kind: Callable[..., Any], name: str, more: dict[str, str] | None, *values: object) -> Metric:
        """A family of one series."""
        labels = self._labels | (more or {})
        family = kind(self._prefix + name, "Simulated.", labels=list(labels))
        family.add_metric(list(labels.values()), *values)
        return cast(Metric, family)
