"""What a step's experts take where its tokens' choices were recorded."""

from collections.abc import Callable
from functools import lru_cache
from operator import is_

import numpy as np

from dryserve.catalog.model import MoeMlp
from dryserve.cost.base import Batch
from dryserve.cost.kernels import Kernels
from dryserve.cost.setup import Setup
from dryserve.network.moe.experts import Indices
from dryserve.network.moe.routes import Owners, Routed
from dryserve.units import SECOND
from dryserve.workload.request import Route

_REMEMBERED = 1 << 16


class Routing:
    def __init__(self, setup: Setup, kernels: Kernels) -> None:
        self._model = model = setup.model
        self._execution = execution = setup.execution
        self._kernels = kernels
        self._placement = setup.placement
        self._gpus = execution.attention_tp * execution.dp
        self._ranks = min(execution.ep, self._gpus)
        self._groups = np.array([at for at in model.order if isinstance(model.groups[at].mlp, MoeMlp)])
        self._seconds: Callable[[int], float] = lru_cache(_REMEMBERED)(self._rank_seconds)
        self._traffic: tuple[object, Indices, Owners] | None = None
        self._last: tuple[list[object], tuple[int, ...], tuple[int, list[Routed]]] | None = None

    def step(self, batches: list[Batch], parts: int = 1) -> tuple[int, list[Routed]] | None:
        """(the picoseconds of the experts, the tokens of each part), or None if no token of this model is recorded.

        A list of one batch stands for every data-parallel rank.
        """
        route = next((batch.routes[0][3] for batch in batches if batch.routes), None)
        if route is None or route.choices.shape[1:] != self._model.routing[::2]:  # as for a drafter
            return None
        # A step on a fabric is asked for its time, and then for its traffic.
        lists: list[object] = [batch.routes for batch in batches]
        sizes = parts, *(batch.tokens() for batch in batches)
        if self._last is None or self._last[1] != sizes or not all(map(is_, self._last[0], lists)):
            self._last = lists, sizes, self._route(batches, parts, route)
        return self._last[2]

    def _route(self, batches: list[Batch], parts: int, route: Route) -> tuple[int, list[Routed]]:
        spare, owners = self._learn(route)
        ranks = [_choices(batch, spare) for batch in batches] * (self._execution.dp if len(batches) == 1 else 1)
        tp, passes = self._execution.attention_tp, []
        for part in zip(*(np.array_split(rank, parts) for rank in ranks), strict=True):
            counts = [(len(rank) + tp - 1 - at) // tp for rank in part for at in range(tp)]
            sources: Indices = np.repeat(np.arange(len(counts), dtype="i4") % self._ranks, counts)
            passes.append(Routed(owners, np.concatenate(part), sources))
        return round(sum(map(self._slowest_ranks, passes)) * SECOND), passes

    def _learn(self, route: Route) -> tuple[Indices, Owners]:
        """Some recorded tokens, and the experts' places under the load of them all."""
        if self._traffic is None or self._traffic[0] is not route.traffic:
            layers, experts, _ = self._model.routing
            held = np.tile(np.arange(experts), (layers, 1))
            if self._placement is not None:
                held = np.array([self._placement.held(_loads(route, layer, experts)) for layer in range(layers)])
            self._traffic = route.traffic, route.traffic[0], Owners(held, self._ranks)
        return self._traffic[1:]

    def _slowest_ranks(self, routed: Routed) -> float:
        touched, rows = routed.work()
        kinds = (rows << 16 | touched) * len(self._model.groups) + self._groups[:, None]
        distinct, places = np.unique(kinds, return_inverse=True)
        seconds = np.array([self._seconds(kind) for kind in distinct.tolist()])
        return float(seconds[places].reshape(kinds.shape).max(axis=1).sum())

    def _rank_seconds(self, kind: int) -> float:
        work, at = divmod(kind, len(self._model.groups))
        group, (rows, touched) = self._model.groups[at], divmod(work, 1 << 16)
        matrices = group.mlp.matrices(self._model.hidden, self._gpus // self._ranks)
        up, down = (matrix for matrix in matrices if matrix.role == "experts")
        return self._kernels.expert_work(up, down, group.precisions["experts"], touched, rows)


def _loads(route: Route, layer: int, experts: int) -> Indices:
    loads: Indices = np.sum([np.bincount(one[:, layer].ravel(), minlength=experts) for one in route.traffic], axis=0)
    return loads


def _choices(batch: Batch, spare: Indices) -> Indices:
    """Tokens with no record, such as those of another class or drafts past an answer's end, borrow `spare` ones."""
    known = [route.choices[start:end] for _, start, end, route in sorted(batch.routes or (), key=lambda row: row[0])]
    missing = np.arange(batch.tokens() - sum(map(len, known))) + batch.decode_context + batch.prefill_context
    return np.concatenate([*known, spare[missing % len(spare)]])
