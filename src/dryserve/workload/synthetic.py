"""Requests drawn from distributions."""

from mypy_extensions import i64

from dryserve.workload.draws import Arrivals, Clients, Lengths, stream
from dryserve.workload.extras import Outfitter
from dryserve.workload.limits import BATCH
from dryserve.workload.request import Request, Workload
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.texts import PrefixGroups


class Synthetic(Workload):
    def __init__(self, spec: WorkloadSpec, seed: int, group: int, support: Support) -> None:
        super().__init__(spec.concurrency or 0, spec.ignore_eos is not False, True)
        assert spec.requests and spec.input_tokens and spec.output_tokens and not isinstance(spec.max_tokens, str)
        self.count: i64 = spec.requests
        self.taken: i64 = 0
        self.cap: i64 = spec.max_tokens or 0
        self.inputs = Lengths(spec.input_tokens, stream(seed, "inputs"))
        self.outputs = Lengths(spec.output_tokens, stream(seed, "outputs"))
        self.arrivals = Arrivals(spec, self.count, seed)
        self.groups = PrefixGroups(spec.shared_prefix, seed)
        self.clients = Clients(spec, seed, group)
        self.outfitter = Outfitter(spec, seed, group, support) if spec.has_extras else None

    def take(self) -> list[Request]:
        requests: list[Request] = []
        stop: i64 = min(self.count, self.taken + BATCH)
        for index in range(self.taken, stop):
            prompt = self.inputs.draw()
            answer = self.outputs.draw()
            cap = self.cap or answer
            text = self.groups.text(prompt)
            request = Request(index, self.arrivals.draw(), text, prompt, min(answer, cap), cap)
            request.routing_key = self.groups.key
            requests.append(request)
        if self.outfitter is not None:
            for request in requests:
                self.outfitter.apply(request, self.outfitter.adapter())
        self.clients.apply(requests)
        self.taken = stop
        return requests

    def progress(self) -> float:
        return float(self.taken) / float(self.count)
