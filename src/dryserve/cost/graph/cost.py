"""Prices steps through their graphs, where the sharing of the GPU changes their time."""

from collections.abc import Callable
from functools import lru_cache, partial

from dryserve.catalog.model import MoeMlp
from dryserve.cost.base import Batch, Cost
from dryserve.cost.graph.layers import DEEPEP_SMS, Piece, Work, step_graph
from dryserve.cost.graph.run import run_graph
from dryserve.cost.graph.step import Pieces, port_of
from dryserve.cost.graph.tasks import Graph
from dryserve.cost.physical import Curve
from dryserve.cost.roofline import Roofline, curve
from dryserve.cost.wide import Shape, WideCost
from dryserve.network.collectives.exchange import Use
from dryserve.network.devices.gpu import GpuBox
from dryserve.units import MS, SECOND

_EXCHANGES = ("dispatch", "combine")
_REMEMBERED = 1 << 14
# Steps whose pieces take the same shares of them, to these fractions, are slowed or sped by the same factor.
_TIME_LEVELS, _BOUND_LEVELS = 200, 20


class GraphCost(Cost):
    def __init__(self, plain: Cost, roofline: Roofline, box: GpuBox) -> None:
        super().__init__(plain.window, plain.host_rates)
        self.plain = plain
        self.box = box
        self._model = model = roofline.setup.model
        self._dp = roofline.setup.execution.dp
        self._engine = roofline.setup.execution.engine
        self._wide = plain if isinstance(plain, WideCost) else None
        self._pieces = Pieces(roofline.setup)
        self._rerouted = roofline.rerouted
        self._launches = roofline.launches()
        self._communication = communication = roofline.communication
        self._in_layers = self._curves(communication.layers)
        self._in_head = self._curves(communication.logits)
        self._narrowed = (box.usable_sms or box.sms) < box.sms
        self._exchange_sms = box.communication_sms or DEEPEP_SMS
        self._has_shared = any(isinstance(group.mlp, MoeMlp) and group.mlp.shared_width for group in model.groups)
        self._factor = lru_cache(_REMEMBERED)(self._run)

    def gpu_time(self, batch: Batch) -> tuple[int, int, int]:
        work = self._contended([batch])
        return self.plain.gpu_time(batch) if work is None else (self._time(work), 0, 1)

    def lockstep_time(self, batches: list[Batch]) -> int:
        work = self._contended(batches)
        return self.plain.lockstep_time(batches) if work is None else self._time(work)

    def traffic(self, batches: list[Batch]) -> list[Use]:
        """A fabric lengthens the step by what an exchange takes beyond its cover."""
        uses = self.plain.traffic(batches)
        work = self._contended(batches) if self._wide else None
        if work is None:
            return uses
        times = {piece.name: piece.time for piece in work.pieces}
        routed = [use for use in uses if use.exchange.name in _EXCHANGES]
        # Exchanges and their covers must fit into the step.
        spare = max(self._time(work) / SECOND - sum(use.count * use.exchange.seconds for use in uses), 0)
        count = sum(use.count for use in routed)
        covered = []
        for use in uses:
            if use.exchange.name in _EXCHANGES:
                shared = times.get("shared experts", 0) if use.exchange.name == work.shared_beside else 0
                cover = use.cover or shared / SECOND / (count / 2)
                use = use._replace(cover=min(cover, use.exchange.seconds + spare / count))
            covered.append(use)
        return covered

    def graph(self, batches: list[Batch], overlap_shared: bool = True) -> Graph:
        """Of the slowest rank. With one batch, any other data-parallel ranks are taken to have the like."""
        work = self._wide_work(self._wide.shape(batches)) if self._wide else self._work(batches)
        return step_graph(self._model, work if overlap_shared else work._replace(shared_beside=""), self.box)

    def _contended(self, batches: list[Batch]) -> Work | None:
        """None where the plain cost holds."""
        if not any(batch.decodes or batch.prefills for batch in batches):
            return None
        if self._wide is None:
            return self._work(batches) if self._narrowed else None
        shape = self._wide.shape(batches)
        starved = not shape.low_latency and self._exchange_sms < DEEPEP_SMS
        return self._wide_work(shape) if shape.parts > 1 or self._has_shared or self._narrowed or starved else None

    def _time(self, work: Work) -> int:
        whole = max(work.serial(), work.launching)
        rounded = partial(_rounded, whole=whole)
        like = work._replace(
            pieces=tuple(map(rounded, work.pieces)),
            after=tuple(map(rounded, work.after)),
            launching=_level(work.launching, whole) if 4 * work.launching > whole else 0,
        )
        return round(whole * self._factor(like))

    def _run(self, work: Work) -> float:
        return run_graph(step_graph(self._model, work, self.box), self.box).total / max(work.serial(), work.launching)

    def _work(self, batches: list[Batch]) -> Work:
        busy = [batch for batch in batches if batch.decodes or batch.prefills]
        most, prefills = max(batch.tokens() for batch in busy), any(batch.prefills for batch in busy)
        tokens, launching, pauses = self._launches.choose(most, prefills)
        alike = len(batches) == 1 or self._launches.captures(most, prefills)
        total = tokens * self._dp if alike else sum(max(batch.tokens(), 1) for batch in batches)
        pieces = self._pieces.layers(tokens, total, total, busy, 1)
        if any(batch.routes for batch in busy):
            more = self._rerouted(batches, total)
            pieces = [one._replace(time=one.time + more) if one.name == "experts" else one for one in pieces]
        pieces += self._interpolated(self._communication.layers(tokens), self._in_layers, tokens)
        return Work((*pieces, Piece("pauses", pauses)), self._head(busy), launching)

    def _wide_work(self, shape: Shape) -> Work:
        parts, seconds = shape.parts, self._communication.seconds
        pieces = self._pieces.layers(shape.own, shape.gathered, shape.routed, shape.busy, parts)
        # Recorded routes give the experts a time of their own.
        pieces = [one._replace(time=shape.experts // parts) if one.name == "experts" else one for one in pieces]
        for use in shape.collectives:
            time = max(round(seconds([use]) / parts * SECOND), 0)
            pieces.append(Piece(use.exchange.name, time, port=port_of(use.exchange), times=-(-use.count // parts)))
        for name in _EXCHANGES:
            alike = [one for one in shape.exchanges if one.name == name]
            time = round(seconds([Use(one, shape.times) for one in alike]) / parts * SECOND)
            moving = max(1 - shape.latency * len(alike) / sum(one.seconds for one in alike), 0)
            pieces.append(Piece(name, time, moving, port=port_of(alike[0])))
        pieces += [Piece("send and receive", round(shape.hooks / parts * SECOND)), Piece("pauses", shape.pauses)]
        # SGLang's halves in normal mode, like all of vLLM's steps, run their shared experts during the combine.
        late = self._engine == "vllm" or (parts > 1 and not shape.low_latency)
        return Work(
            tuple(pieces),
            self._head(shape.busy),
            parts * shape.launching,
            parts,
            0 if shape.low_latency else self._exchange_sms,
            "combine" if late else "dispatch",
        )

    def _head(self, busy: list[Batch]) -> tuple[Piece, ...]:
        requests = max(batch.decodes + batch.prefills for batch in busy)
        gathers = self._interpolated(self._communication.logits(requests), self._in_head, requests)
        return self._pieces.head(requests), *gathers

    def _curves(self, uses: Callable[[int], list[Use]]) -> list[Curve]:
        def seconds(at: int, count: int) -> float:
            return self._communication.seconds([uses(count)[at]])

        return [curve(partial(seconds, at)) for at in range(len(uses(1)))]

    @staticmethod
    def _interpolated(uses: list[Use], curves: list[Curve], count: int) -> list[Piece]:
        """As the plain cost has them."""
        return [
            Piece(use.exchange.name, max(times.at(count), 0), port=port_of(use.exchange), times=use.count)
            for use, times in zip(uses, curves, strict=True)
        ]


def _level(time: int, whole: int) -> int:
    return round(_TIME_LEVELS * time / whole) * MS


def _rounded(piece: Piece, whole: int) -> Piece:
    time = _level(piece.time, whole)
    levels = _BOUND_LEVELS if time else 0
    arithmetic, memory = (round(share * levels) / _BOUND_LEVELS for share in (piece.arithmetic, piece.memory))
    return Piece(piece.name, time, arithmetic, memory, piece.port, piece.times)
