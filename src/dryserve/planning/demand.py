"""What a workload asks of any deployment, as totals from one pass over its requests."""

from array import array
from functools import lru_cache
from math import inf
from typing import TypeVar

import msgspec
from msgspec import Struct, structs

from dryserve.catalog.model import VisionTower
from dryserve.catalog.vision import resize
from dryserve.planning.journal import stamps_of
from dryserve.planning.load import peak_hour_rate
from dryserve.runtime import hot_section
from dryserve.traffic.timeline import Timeline
from dryserve.workload.open import open_traffic
from dryserve.workload.request import Request, Run
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support

_SAMPLE_REQUESTS = 10_000
_SAMPLE_PROGRAMS = 300
Spec = TypeVar("Spec", bound=WorkloadSpec)


class Demand(Struct):
    """Sums over the requests, if every prefix that was sent before is a hit."""

    requests: int = 0
    answers: int = 0  # a request has one for each of its samples
    most_samples: int = 1
    input_tokens: int = 0
    fresh_tokens: int = 0  # of prompts, never sent before
    pairs: int = 0  # of a prompt's token and a key that it attends to
    fresh_pairs: int = 0
    decodes: int = 0  # an answer's first token comes from its prefill
    context: int = 0  # this and the next two are summed over the decodes
    fresh_context: int = 0  # without what earlier requests sent
    common_context: int = 0  # the opening that texts share, such as a system prompt
    sibling_context: int = 0  # a prompt, for all but the first of the samples that share it
    openings: int = 0  # how many such there are
    shortest_input: float = inf
    longest: int = 0  # prompt and answer
    span_s: float = 0  # until the last arrival
    rate: float | None = None  # of the open loops; None without any, or where all is sent at once
    peak_hour_rate: float | None = None
    concurrency: int = 0  # of the closed loops
    closed: bool = False  # whether `concurrency` is the most requests that are ever unfinished
    knows_prefixes: bool = False
    impatient: bool = False  # whether any client may leave before its answer ends
    has_extras: bool = False
    sampled: bool = False

    def uncached(self) -> "Demand":
        fresh = {"fresh_tokens": self.input_tokens, "fresh_pairs": self.pairs, "fresh_context": self.context}
        return structs.replace(self, common_context=0, sibling_context=0, openings=0, **fresh)

    def add(self, request: Request, openings: set[Run]) -> None:
        prompt, decodes = int(request.input_tokens), int(request.output_tokens) - 1
        reused = min(int(request.note_sent()), prompt - 1)
        context = decodes * prompt + decodes * (decodes + 1) // 2
        samples = int(request.samples)
        siblings = (samples - 1) * decodes * prompt
        self.requests += 1
        self.answers += samples
        self.most_samples = max(self.most_samples, samples)
        self.input_tokens += prompt
        self.fresh_tokens += prompt - reused
        self.pairs += prompt * (prompt + 1) // 2
        self.fresh_pairs += (prompt * (prompt + 1) - reused * (reused + 1)) // 2
        self.decodes += samples * decodes
        self.context += samples * context
        self.sibling_context += siblings
        self.fresh_context += samples * context - siblings - decodes * reused
        self.shortest_input = min(self.shortest_input, prompt)
        self.longest = max(self.longest, prompt + decodes + 1)
        self.impatient = self.impatient or request.patience_ns > 0
        self.has_extras = self.has_extras or request.extras is not None
        if reused and request.text.depth:
            root, branch = request.text.lineage()[:2]
            self.common_context += decodes * min(reused, branch.start)
            openings.add(root)


class Takes(Struct, frozen=True):
    """What a deployment takes besides text."""

    tower: VisionTower | None
    most_images: int
    adapters: tuple[str, ...] | None  # the names in its command; None without LoRA

    def support(self) -> Support:
        tower = self.tower
        tokens = (lambda *size: resize(tower, *size).tokens) if tower else None
        return Support(tokens, self.adapters is not None, self.most_images, self.adapters or ())


def demand(workload: WorkloadSpec, seed: int, sample: bool = False, takes: Takes | None = None) -> Demand:
    """Remembered until a trace changes. With `sample`, a long generated workload is cut short."""
    spec = _shortened(workload) if sample else workload
    traces = [one.trace for one in (spec, *(spec.classes or {}).values()) if one.trace]
    found = _measure(msgspec.msgpack.encode(spec), seed, tuple(map(stamps_of, traces)), takes)
    return structs.replace(found, sampled=spec != workload)


def _shortened(spec: Spec) -> Spec:
    """Classes stay whole, since cutting each would change their mix."""
    if spec.requests:
        return structs.replace(spec, requests=min(spec.requests, _SAMPLE_REQUESTS))
    if agents := spec.agents:
        rate = (agents.rate or inf) if not spec.replaces_times else spec.requests_per_second
        if (agents.programs or rate * (agents.duration_s or 0)) > _SAMPLE_PROGRAMS:
            few = structs.replace(agents, programs=_SAMPLE_PROGRAMS, duration_s=None, daily_swing=0)
            return structs.replace(spec, agents=few)
    return spec


@lru_cache(maxsize=256)
def _measure(spec: bytes, seed: int, stamps: tuple[str, ...], takes: Takes | None) -> Demand:
    total = Demand()
    openings: set[Run] = set()
    arrivals, last_start_ns = array("q"), 0
    with hot_section():
        support = takes.support() if takes else None
        traffic = open_traffic(msgspec.msgpack.decode(spec, type=WorkloadSpec), seed, support)
        timeline = Timeline(traffic)
        while (request := timeline.next()) is not None:
            request.followers = None
            if request.input_tokens and request.output_tokens:
                total.add(request, openings)
            if request.source is not None and not request.source.concurrency:
                arrivals.append(timeline.now_ns)
                if request.program is None or request.program.number < 0:
                    last_start_ns = timeline.now_ns
            if request.program is not None:
                request.program.number = 0
    workloads = traffic.workloads
    total.openings = len(openings)
    total.span_s = last_start_ns / 1e9
    total.rate = len(arrivals) / total.span_s if total.span_s else None
    total.peak_hour_rate = peak_hour_rate(arrivals) if total.span_s > 3600 else None
    total.concurrency = sum(one.concurrency for one in workloads)
    total.closed = all(one.concurrency and not one.has_programs for one in workloads)
    total.knows_prefixes = any(one.knows_prefixes for one in workloads)
    return total
