"""A trace's programs as requests that wait on one another, in order of their start."""

from collections.abc import Iterator
from heapq import heappop, heappush

from dryserve.workload.limits import BATCH
from dryserve.workload.replay import Surveyed
from dryserve.workload.request import Program, Request, Run
from dryserve.workload.scripts import Call, Script
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import ProgramSurvey
from dryserve.workload.texts import BlockTree, History, PrefixGroups, branch
from dryserve.workload.turns import Turn, TurnTree


class _Texts:
    def __init__(self, spec: WorkloadSpec, seed: int) -> None:
        self.history = History(PrefixGroups(spec.shared_prefix, seed), "cached" in spec.roles())
        self.first_prompts: dict[int, BlockTree] = {}
        self.whole_prompts: dict[int, TurnTree] = {}
        self.tools: dict[int, Run] = {}
        self.systems: dict[tuple[int, int], Run] = {}

    def of(self, script: Script, adapter: str) -> dict[Call, Turn]:
        size = script.block_size
        tree = TurnTree(size, script.ids_are_local)
        if not script.ids_are_local:
            tree = self.whole_prompts.setdefault(size, tree)
        turns: dict[Call, Turn] = {}
        used = {(0, 0)}
        for call in script.calls:
            last = None if call.base is None else turns[call.base]
            if script.ids_cover_answers and call.ids:
                fresh = None
                if call.declared not in used and call.prompt >= sum(call.declared) and not tree.knows(call.ids):
                    used.add(call.declared)
                    fresh = self._declared(*call.declared)
                turns[call] = tree.turn(call.ids, call.prompt, call.answer, last, fresh)
                continue
            if call.text is not None:
                text = call.text
            elif last is not None and call.shared:
                text = last.text_sharing(call.shared)
            elif call.ids:
                if size not in self.first_prompts:
                    self.first_prompts[size] = BlockTree(size)
                text = self.first_prompts[size].text(call.ids, call.prompt)
            else:
                self.history.under(_adapter(call, adapter))
                text = self.history.text("program", call.cached, call.prompt, call.answer)
            turns[call] = Turn(text, [], call.prompt + call.answer)
        self.history.sessions.clear()
        return turns

    def _declared(self, tools: int, system: int) -> Run:
        """With no text to go by, equal lengths stand for equal tools, and for equal system prompts after them."""
        if (tools, system) not in self.systems:
            self.systems[tools, system] = branch(self.tools.setdefault(tools, Run()), tools)
        return branch(self.systems[tools, system], tools + system)


def _adapter(call: Call, drawn: str) -> str:
    return drawn or ("" if call.asked is None else call.asked.adapter)


class Programs(Surveyed):
    def __init__(self, spec: WorkloadSpec, seed: int, survey: ProgramSurvey, group: int, support: Support) -> None:
        super().__init__(spec, seed, survey, group, support, True)
        self.has_programs = True
        self.retimed = spec.replaces_times
        self.speedup.check(max(survey.longest_ns, 0 if self.retimed else survey.latest - self.origin))
        if not self.retimed and self.count > 1 and survey.latest == self.origin:
            self.notes.insert(0, "All programs start at once. workload.rate or workload.concurrency spreads them.")
        self.scripts: Iterator[Script] = iter(survey.scripts)
        self.texts = _Texts(spec, seed)
        self.waiting: list[tuple[int, int, Request]] = []
        self.made = 0
        self.floor = 0

    def take(self) -> list[Request]:
        firsts: list[Request] = []
        made = self.made
        while not firsts or self.made - made < BATCH:
            if self.waiting and (not self.floors or self.waiting[0][0] <= self.floor):
                firsts.append(heappop(self.waiting)[2])
            elif self.floors:
                self._read()
            else:
                break
        return firsts

    def progress(self) -> float:
        return 1.0 - float(len(self.floors)) / float(self.count)

    def _read(self) -> None:
        script = next(self.scripts, None)
        if script is None:
            raise self.shrank()
        self.floors.pop()
        first = script.calls[0]
        start = int(self.arrivals.draw()) if self.retimed else self.speedup.scaled(first.start - self.origin)
        self.floor = start if self.retimed or not self.floors else self.speedup.scaled(self.floors[-1] - self.origin)
        program = Program(len(script.calls))
        requests: dict[Call, Request] = {}
        adapter = "" if self.outfitter is None else self.outfitter.adapter()
        for call, turn in self.texts.of(script, adapter).items():
            request = requests[call] = self._request(call, turn.text)
            if self.outfitter is not None:
                inferred = bool(call.ids) or call.text is not None or self.texts.history.has_cached
                self.outfitter.apply(request, _adapter(call, adapter), call.asked, inferred)
            request.program = program
            request.routing_key = call.key or script.name
            # A client of a closed loop sends one first call, so the program's other first calls follow that one.
            after = call.after or ([first] if self.concurrency and call is not first else [])
            for earlier in after:
                requests[earlier].then(request)
            if after and call.delay is not None:
                request.delay_ns = self.speedup.scaled(call.delay)
            elif after and self.concurrency:
                request.delay_ns = max(0, call.start - after[0].start)
            else:
                request.arrival_ns = start + self.speedup.scaled(max(0, call.start - first.start))
            self.made += 1
            if not after:
                heappush(self.waiting, (int(request.arrival_ns), self.made, request))
        self.clients.apply(list(requests.values()))
        self.classes.apply(list(requests.values()))

    def _request(self, call: Call, text: Run) -> Request:
        cap = int(self.cap) or call.cap or call.answer
        request = Request(0, 0, text, call.prompt, min(call.answer, cap), cap)
        request.priority = call.priority
        request.patience_ns = call.timeout
        request.group = self.classes.groups.get(call.label, 0)
        return request
