"""The groups of ranks in a job, and what their exchanges take."""

from functools import cache
from math import ceil, gcd
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import structs

from dryserve.catalog.hardware import Node
from dryserve.catalog.model import MoeMlp
from dryserve.network.collectives.analytic import Collectives
from dryserve.network.collectives.exchange import Exchange
from dryserve.network.keys.fabric import Fabric
from dryserve.training.job import Job

if TYPE_CHECKING:
    from dryserve.training.fabric import JobFabric

Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


class Group(NamedTuple):
    """Every rank of the job is in one such group, of `size` ranks that are `stride` apart."""

    size: int
    stride: int

    def everyone(self, gpus: int) -> list[int]:
        """Group after group."""
        span = self.size * self.stride
        firsts = (block + at for block in range(0, gpus, span) for at in range(self.stride))
        return [rank for first in firsts for rank in range(first, first + span, self.stride)]


class Transfer(NamedTuple):
    seconds: float  # with no compute beside it
    sent: float  # bytes, by one rank


class Traffic:
    def __init__(self, job: Job, node: Node, keys: Fabric, link_time: float) -> None:
        self._job, self._node, self._keys, self._link_time = job, node, keys, link_time
        self.tp = Group(job.tp, 1)
        self.cp = Group(job.cp, job.tp)
        self.dp = Group(job.replicas, job.tp)
        self.ep = Group(job.ep, job.tp)
        self.expert_dp = Group(job.replicas // job.ep, job.tp * job.ep)
        self.fabric: JobFabric | None = None
        if keys.chosen_model != "analytic":
            from dryserve.training import fabric

            self.fabric = fabric.JobFabric(keys, node, job.gpus)
        self.run = cache(self._run)
        self._local = cache(self._stays_in_nodes)
        self._collectives = cache(self._build)
        self._swap = cache(self._swap_among)

    def _run(self, group: Group, operation: Operation, size: float) -> list[Transfer]:
        """None, or one."""
        if group.size == 1 or not size:
            return []
        exchange = getattr(self._collectives(group.size, self._together(group)), operation)(size)
        sent = size * (1 - 1 / group.size) * (2 if operation == "all_reduce" else 1)
        return [Transfer(self._seconds(exchange, group), sent)]

    def deepep(self, mlp: MoeMlp, width: int, tokens: float) -> list[Transfer]:
        """A dispatch and a combine in normal mode, in 16 bits, for so many `tokens` on each rank."""
        from dryserve.network.moe.deepep import DeepEp
        from dryserve.network.moe.experts import Router, place

        ranks, node = self.ep.size, self._node_of(self._together(self.ep))
        placement = place(Router(mlp.experts, min(mlp.active, mlp.experts)), ranks, node.gpus, 0, False)
        mode = DeepEp(node, placement, False, width, fp8=False, link_us=self._keys.link_us)
        sent = tokens * placement.ranks_reached.total * (1 - 1 / ranks) * mode.combine_bytes
        return [Transfer(self._seconds(one, self.ep), sent) for one in mode.exchanges((ceil(tokens),) * ranks)]

    def _seconds(self, exchange: Exchange, group: Group) -> float:
        return self.fabric.seconds(exchange, group.everyone(self._job.gpus)) if self.fabric else exchange.seconds

    def hand_offs(self, size: float) -> list[float]:
        """From each stage to the next, and from the last to the first. A gradient goes back at the same time."""
        stages = self._job.pp
        turns = [tuple(range(stage % 2, stages - 1, 2)) for stage in range(stages - 1)]
        wraps = self._swap((stages - 1,), self._local(stages - 1), size) if self._job.virtual_stages > 1 else 0
        return [self._swap(turn, self._local(stage), size) for stage, turn in enumerate(turns)] + [wraps]

    def _pairs(self, stage: int) -> list[tuple[int, int]]:
        gpus, width = self._job.gpus, self._job.gpus // self._job.pp
        return [(rank, (rank + width) % gpus) for rank in range(stage * width, (stage + 1) * width)]

    def _stays_in_nodes(self, stage: int) -> bool:
        return all(one // self._node.gpus == other // self._node.gpus for one, other in self._pairs(stage))

    def _swap_among(self, stages: tuple[int, ...], local: bool, size: float) -> float:
        exchange: Exchange = self._collectives(2, 2 if local else 1).all_to_all(2 * size)
        if self.fabric is None:
            return exchange.seconds
        alike = (stage for stage in stages if self._local(stage) == local)
        return self.fabric.seconds(exchange, [rank for stage in alike for pair in self._pairs(stage) for rank in pair])

    def _together(self, group: Group) -> int:
        """The ranks of a group in one node. Where groups straddle nodes unevenly, what they all have at least."""
        gpus, span = self._node.gpus, group.size * group.stride
        if self._job.gpus <= gpus or gpus % span == 0:
            return group.size
        if gpus % group.stride:
            return 1
        return gpus // group.stride if span == self._job.gpus else gcd(group.size, gpus // group.stride)

    def _build(self, ranks: int, together: int) -> Collectives:
        node = self._node_of(together)
        return Collectives(node, ranks, link_time=self._link_time, link_us=self._keys.link_us, custom=False)

    def _node_of(self, together: int) -> Node:
        """The other groups in a node exchange at the same time, so each has only its share of the NICs."""
        node = self._node
        share = node.nics * together / node.gpus
        nics = max(int(share), 1) if share else 0
        return structs.replace(node, gpus=together, nics=nics, nic_gbps=node.nic_gbps * share / max(nics, 1))
