"""A preplay file's requests, each with the experts that its tokens chose."""

import numpy as np

from dryserve.errors import InputError
from dryserve.workload.draws import Arrivals, Clients, Speedup
from dryserve.workload.extras import Outfitter
from dryserve.workload.formats import HasNoTimes
from dryserve.workload.limits import BATCH
from dryserve.workload.preplayed import Played, Preplay, read_preplay
from dryserve.workload.request import Extras, Request, Route, Run, Workload
from dryserve.workload.spec import WorkloadSpec
from dryserve.workload.support import Support
from dryserve.workload.texts import branch

_STRAY_KEYS = ("block_size", "columns", "time_unit", "where", "chain_turns", "shared_prefix", "images")


class RoutedReplay(Workload):
    def __init__(self, spec: WorkloadSpec, seed: int, group: int, support: Support) -> None:
        super().__init__(spec.concurrency or 0, spec.ignore_eos is True, True)
        assert spec.trace is not None
        self._preplay = preplay = read_preplay(spec.trace)
        self._played = played = preplay.requests[: spec.limit]
        spec.check_takes("a preplay file", _STRAY_KEYS)
        if played[0].arrival_ns is None and not spec.replaces_times:
            raise HasNoTimes(spec.trace)
        self._check_model(spec.trace, preplay, support.experts)
        self._cap = spec.max_tokens if isinstance(spec.max_tokens, int) else 0
        self._times = [] if spec.replaces_times else _times(spec, played)
        self._order = sorted(range(len(played)), key=self._times.__getitem__ if self._times else int)
        self._texts: list[Run] = []
        for one in played:
            self._texts.append(branch(self._texts[one.parent], one.shared) if one.shared else Run())
        self._arrivals = Arrivals(spec, len(played), seed)
        self._clients = Clients(spec, seed, group)
        self._outfitter = Outfitter(spec, seed, group, support) if spec.has_extras else None
        self.has_routes = preplay.layers > 0
        self._all_choices = support.choices
        if preplay.layers:
            support.choices.append(np.concatenate([preplay.choices(one) for one in played]))
        self._taken = 0

    def take(self) -> list[Request]:
        requests = [self._request(index) for index in self._order[self._taken : self._taken + BATCH]]
        self._clients.apply(requests)
        self._taken += len(requests)
        return requests

    def progress(self) -> float:
        return self._taken / len(self._played)

    def _request(self, index: int) -> Request:
        played = self._played[index]
        cap = self._cap or played.max_tokens
        if played.stop == "length":  # what the model would have gone on to say is not known
            cap = min(cap, played.output_tokens)
        arrival_ns = self._times[index] if self._times else self._arrivals.draw()
        answer = min(played.output_tokens, cap)
        request = Request(index, arrival_ns, self._texts[index], played.input_tokens, answer, cap)
        if self._outfitter is not None:
            self._outfitter.apply(request, self._outfitter.adapter(), None, True)
        if self._preplay.layers:
            request.extras = request.extras or Extras()
            request.extras.route = Route(self._preplay.choices(played), self._all_choices)
        return request

    def _check_model(self, path: str, preplay: Preplay, served: tuple[int, int, int] | None) -> None:
        recorded = preplay.layers, preplay.experts, preplay.active
        if served is None or served == recorded:
            return
        if preplay.layers:
            raise InputError(
                f"{path}: it was made with {_shape(recorded)}, but the served model has {_shape(served)}. "
                "Serve the model that made it, or run dryserve preplay with this one."
            )
        if served[0]:
            self.notes.append(f"{path} was made with a dense model, so it gives lengths and prefixes, but no experts.")


def _shape(shape: tuple[int, int, int]) -> str:
    return "{} MoE layers of {} experts, top-{}".format(*shape) if shape[0] else "no experts"


def _times(spec: WorkloadSpec, played: list[Played]) -> list[int]:
    times = [one.arrival_ns or 0 for one in played]
    origin, speedup = min(times), Speedup(spec)
    speedup.check(max(times) - origin)
    return [speedup.scaled(time - origin) for time in times]
