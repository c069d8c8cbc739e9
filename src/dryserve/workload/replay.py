"""A trace's rows as requests, in order of arrival."""

from collections.abc import Iterator
from heapq import heappop, heappush

from mypy_extensions import i64

from dryserve.errors import InputError
from dryserve.workload.draws import Arrivals, ClassColumn, Clients, Speedup
from dryserve.workload.extras import Outfitter
from dryserve.workload.limits import BATCH
from dryserve.workload.reader import Batch
from dryserve.workload.request import Request, Workload
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.survey import RowSurvey, Survey
from dryserve.workload.texts import BlockTree, History, PrefixGroups


class Surveyed(Workload):
    """What a replay of rows and one of programs have in common."""

    def __init__(
        self, spec: WorkloadSpec, seed: int, survey: Survey, group: int, support: Support, knows_prefixes: bool
    ) -> None:
        super().__init__(spec.concurrency or 0, spec.ignore_eos is True, knows_prefixes)
        self.notes.extend(survey.notes)
        self.path = survey.path
        self.count: i64 = survey.count
        self.cap: i64 = spec.max_tokens if isinstance(spec.max_tokens, int) else 0
        self.floors: list[int] = survey.floors.copy()  # of the batches or programs that are still to be read
        self.origin = self.floors[-1] if self.floors else 0
        self.speedup = Speedup(spec)
        self.arrivals = Arrivals(spec, self.count, seed)
        self.clients = Clients(spec, seed, group)
        self.classes = ClassColumn(spec, list(survey.classes), seed)
        self.outfitter: Outfitter | None = None
        if spec.has_extras or survey.asks:
            self.outfitter = Outfitter(spec, seed, group, support, survey.changes_text)

    def shrank(self) -> InputError:
        return InputError(f"{self.path}: the trace shrank during the run. Run on a copy that does not change.")


class Replay(Surveyed):
    """Holds a row back only until no later batch has an earlier one, so a nearly ordered log streams too."""

    def __init__(self, spec: WorkloadSpec, seed: int, survey: RowSurvey, group: int, support: Support) -> None:
        images = spec.drawn_images()
        knows_prefixes = bool(survey.knows_prefixes or spec.shared_prefix or (images and images.distinct))
        super().__init__(spec, seed, survey, group, support, knows_prefixes)
        self.speedup.check(survey.latest - self.origin)
        self.ordered: bool = survey.ordered
        self.read: i64 = 0
        self.taken: i64 = 0
        self.batches: Iterator[Batch] = iter(survey.batches)
        self.tree = BlockTree(survey.block_size)
        self.history = History(PrefixGroups(spec.shared_prefix, seed), survey.has_cached)
        self.waiting: list[tuple[int, int, Batch, int]] = []

    def take(self) -> list[Request]:
        requests = self._take_ordered() if self.ordered else self._take_sorted()
        self.clients.apply(requests)
        self.classes.apply(requests)
        self.taken += len(requests)
        return requests

    def progress(self) -> float:
        return float(self.taken) / float(self.count)

    def _take_ordered(self) -> list[Request]:
        if self.read == self.count:
            return []
        first = self.read
        batch = self._read()
        return [self._request(batch, at, first + at) for at in range(self.read - first)]

    def _take_sorted(self) -> list[Request]:
        requests: list[Request] = []
        while len(requests) < BATCH:
            if self.waiting and (self.read == self.count or self.waiting[0][0] <= self.floors[-1]):
                _, index, batch, at = heappop(self.waiting)
                requests.append(self._request(batch, at, index))
            elif self.read < self.count:
                first = int(self.read)
                batch = self._read()
                self.floors.pop()
                for at in range(self.read - first):
                    heappush(self.waiting, (batch.times[at], first + at, batch, at))
            else:
                break
        return requests

    def _read(self) -> Batch:
        batch = next(self.batches, None)
        if batch is None:
            raise self.shrank()
        # A live log may have grown since the survey; its new rows are left out.
        self.read = min(self.count, self.read + len(batch.inputs))
        return batch

    def _request(self, batch: Batch, at: i64, index: i64) -> Request:
        prompt: i64 = batch.inputs[at]
        answer: i64 = batch.outputs[at]
        cap: i64 = batch.caps[at] if batch.caps else self.cap
        cap = cap or answer
        answer = min(answer, cap)
        key = batch.keys[at] if batch.keys else ""
        session = batch.sessions[at] if batch.sessions else ""
        asked = batch.asked[at] if batch.asked else None
        adapter = ""
        if self.outfitter is not None:
            adapter = self.outfitter.adapter(session) or ("" if asked is None else asked.adapter)
            self.history.under(adapter)
        if batch.ids:
            text = self.tree.text(batch.ids[at], prompt)
        else:
            text = self.history.text(session, batch.cached[at] if batch.cached else 0, prompt, answer)
            key = key or session or self.history.groups.key
        arrival_ns = i64(self.speedup.scaled(batch.times[at] - self.origin)) if batch.times else self.arrivals.draw()
        request = Request(index, arrival_ns, text, prompt, answer, cap)
        request.routing_key = key
        if self.outfitter is not None:
            self.outfitter.apply(request, adapter, asked, bool(batch.ids or batch.cached))
        if batch.classes:
            request.group = self.classes.groups.get(batch.classes[at], 0)
        if batch.priorities:
            request.priority = batch.priorities[at]
        if batch.timeouts:
            request.patience_ns = batch.timeouts[at]
        return request
