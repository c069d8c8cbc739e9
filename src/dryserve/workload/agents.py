"""Generated programs: people who take turns with an agent that calls tools and forks sub-agents."""

from collections.abc import Callable
from math import inf, sin, tau
from typing import Final

from msgspec.structs import replace
from mypy_extensions import i64

from dryserve.errors import InputError
from dryserve.workload.asked import Picture
from dryserve.workload.draws import Arrivals, Clients, Lengths, stream
from dryserve.workload.extras import Outfitter
from dryserve.workload.limits import BATCH, MAX_CALLS, MAX_REQUESTS
from dryserve.workload.request import Image, Program, Request, Run, Workload
from dryserve.workload.spec import SharedPrefix, Spread, Wait, WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.texts import PrefixGroups, branch

_RADIANS_A_SECOND: Final = tau / 86_400.0
_MS_NS: Final = 1_000_000


class Rhythm:
    """A rate that is its mean times 1 + swing * cos(the time since the peak). Time 0 is midnight."""

    def __init__(self, swing: float, peak_hour: float) -> None:
        self.reach = swing / _RADIANS_A_SECOND
        self.phase = peak_hour * tau / 24.0

    def steady_s(self, seconds: float) -> float:
        """How long the mean rate takes to send what this one sends by that time."""
        return seconds + self.reach * (sin(seconds * _RADIANS_A_SECOND - self.phase) + sin(self.phase))

    def bend(self, steady_ns: i64) -> i64:
        """The inverse of `steady_s`."""
        if self.reach == 0.0 or steady_ns == 0:
            return steady_ns
        steady = float(steady_ns) / 1e9
        low = max(0.0, steady - 2.0 * self.reach)
        step = 2.0 * self.reach
        while step > 1e-6:
            if self.steady_s(low + step) <= steady:
                low += step
            step *= 0.5
        return i64(low * 1e9)


def _milliseconds(wait: float | Wait) -> int | Spread:
    if not isinstance(wait, Wait):
        return round(wait * 1000)
    if wait.median is not None:
        return Spread(median=wait.median * 1000, sigma=wait.sigma)
    return Spread(min=round((wait.min or 0.0) * 1000), max=round((wait.max or 0.0) * 1000))


class _Thread:
    """One agent's context. It grows along a single run, so that each prompt holds every earlier answer."""

    def __init__(self, text: Run, system: i64, after: list[Request]) -> None:
        self.text = text
        self.system = system
        self.tokens = system
        self.after = after  # what its next call waits for
        self.images: list[Image] = []


class Generator(Workload):
    def __init__(self, spec: WorkloadSpec, seed: int, group: int, support: Support) -> None:
        super().__init__(spec.concurrency or 0, spec.ignore_eos is True, True)
        agents = spec.agents
        assert agents is not None
        assert not isinstance(spec.max_tokens, str)
        self.has_programs = True
        rate = float(spec.requests_per_second if spec.replaces_times else agents.rate or inf)
        self.rhythm = Rhythm(float(agents.daily_swing), float(agents.peak_hour))
        count = float(agents.programs or rate * self.rhythm.steady_s(float(agents.duration_s or 0.0)))
        if count > float(MAX_REQUESTS):
            raise InputError(f"workload.agents: over {MAX_REQUESTS:,} programs. Lower the rate or duration_s.")
        self.count: i64 = max(1, round(count))
        self.taken: i64 = 0
        self.arrivals = Arrivals(replace(spec, rate=rate), self.count, seed)
        self.arrival_ns: i64 = 0
        self.clients = Clients(spec, seed, group)
        self.name = f"program-{group}-"
        self.cap: i64 = spec.max_tokens or 0

        self.system: i64 = agents.system_tokens
        self.prompts = PrefixGroups(SharedPrefix(groups=agents.system_prompts, tokens=max(1, self.system)), seed)
        self.sub_system: i64 = agents.subagent_system_tokens
        self.sub_prompts: dict[str, Run] = {}
        self.context: i64 = agents.context_tokens
        # With each of message, answer and summary within this, a call always fits after a compaction.
        self.piece: i64 = (self.context - max(self.system, self.sub_system)) // 4
        self.summary: i64 = min(agents.summary_tokens, self.piece)
        self.turns = Lengths(agents.turns, stream(seed, "turns"))
        self.think_ms = Lengths(_milliseconds(agents.think_s), stream(seed, "think"))
        self.messages = Lengths(agents.message_tokens, stream(seed, "messages"))
        self.answers = Lengths(agents.answer_tokens, stream(seed, "answers"))
        self.tool_calls = Lengths(agents.tool_calls, stream(seed, "tool calls"))
        self.tool_ms = Lengths(_milliseconds(agents.tool_s), stream(seed, "tool times"))
        self.results = Lengths(agents.tool_result_tokens, stream(seed, "tool results"))
        self.fork_share = float(agents.subagent_share)
        self.forks: Callable[[], float] = stream(seed, "forks").random
        self.subagents = Lengths(agents.subagents, stream(seed, "subagents"))
        self.sub_tool_calls = Lengths(agents.subagent_tool_calls, stream(seed, "subagent tool calls"))

        self.outfitter = Outfitter(spec, seed, group, support) if spec.has_extras else None
        self.images = None if self.outfitter is None else self.outfitter.draws
        if self.images is not None:
            self.images.fit(self.piece)

        self.program = Program(0)
        self.key = ""
        self.adapter = ""
        self.calls: list[Request] = []

    def take(self) -> list[Request]:
        firsts: list[Request] = []
        while self.taken < self.count and len(self.calls) < BATCH:
            at = len(self.calls)
            self._program()
            first = self.calls[at]
            self.arrival_ns = max(self.arrival_ns, self.rhythm.bend(self.arrivals.draw()))
            first.arrival_ns = self.arrival_ns
            first.delay_ns = 0
            firsts.append(first)
            self.taken += 1
        self.clients.apply(self.calls)
        self.calls = []
        return firsts

    def progress(self) -> float:
        return float(self.taken) / float(self.count)

    def _program(self) -> None:
        self.program = Program(0)
        self.key = self.name + str(self.taken)
        self.adapter = "" if self.outfitter is None else self.outfitter.adapter()
        thread = _Thread(self.prompts.text(self.system), self.system, [])
        for _ in range(self.turns.draw()):
            pictures = None if self.images is None else self.images.draw()
            self._step(thread, self.messages.draw(), self.think_ms.draw(), pictures)
            for _ in range(self.tool_calls.draw()):
                if self.forks() < self.fork_share:
                    self._step(thread, self._fork(thread), 0)
                else:
                    self._step(thread, self.results.draw(), self.tool_ms.draw())

    def _fork(self, parent: _Thread) -> i64:
        """Makes the parent wait for new sub-agents, and gives the tokens of their last answers."""
        if self.prompts.key not in self.sub_prompts:
            self.sub_prompts[self.prompts.key] = Run()
        prompt = self.sub_prompts[self.prompts.key]
        ends: list[Request] = []
        reports: i64 = 0
        for _ in range(self.subagents.draw()):
            thread = _Thread(branch(prompt, self.sub_system), self.sub_system, parent.after)
            self._step(thread, self.messages.draw(), 0)
            for _ in range(self.sub_tool_calls.draw()):
                self._step(thread, self.results.draw(), self.tool_ms.draw())
            ends.append(thread.after[0])
            reports += thread.after[0].output_tokens
        parent.after = ends
        return reports

    def _step(self, thread: _Thread, added: i64, delay_ms: i64, pictures: list[Picture] | None = None) -> None:
        if pictures:
            added += sum([picture.tokens for picture in pictures])
        added = min(added, self.piece)
        answer = min(self.answers.draw(), self.piece)
        if thread.tokens + added + answer + self.summary > self.context:
            summary = self._call(thread, self.summary, delay_ms)
            thread.text = branch(thread.text, thread.system)
            thread.tokens = thread.system + summary
            thread.images = []
            delay_ms = 0
        if pictures:
            self._attach(thread, pictures)
        thread.tokens += added
        self._call(thread, answer, delay_ms)

    def _attach(self, thread: _Thread, pictures: list[Picture]) -> None:
        assert self.outfitter is not None
        start = thread.tokens
        thread.images = thread.images.copy()  # the calls so far hold the old list
        for picture in pictures:
            thread.images.append(self.outfitter.album.image(picture, start))
            start += picture.tokens

    def _call(self, thread: _Thread, answer: i64, delay_ms: i64) -> i64:
        cap = self.cap or answer
        answer = min(answer, cap)
        call = Request(0, 0, thread.text, thread.tokens, answer, cap)
        if self.outfitter is not None:
            self.outfitter.finish(call, self.adapter, thread.images, False)
        call.delay_ns = delay_ms * _MS_NS
        call.routing_key = self.key
        call.program = self.program
        self.program.calls += 1
        if self.program.calls > MAX_CALLS:
            raise InputError(f"workload.agents: a program has over {MAX_CALLS:,} calls. Lower turns or tool_calls.")
        for earlier in thread.after:
            earlier.then(call)
        thread.after = [call]
        thread.tokens += answer
        self.calls.append(call)
        return answer
