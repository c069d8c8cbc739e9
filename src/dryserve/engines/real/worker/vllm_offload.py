"""The worker's side of vLLM's OffloadingConnector: copies take the link's time, and move nothing."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

from .link import Link, UnsupportedError
from .protocol import Setup


def transfer_config(setup: Setup) -> Any:
    """The bytes that give the stand-in model as many blocks as the real one would have."""
    layer = 2 * 64 * 2 * setup.page_size  # keys and values of one head, in 16 bits
    block = -(-layer * setup.stages * setup.stages // 4096) * 4096  # each worker is taken to hold every layer
    options = {"cpu_bytes_to_use": block * setup.tiers["blocks"]}
    return KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=options)


class _Lane:
    """One direction of the link. Its copies take turns. Where a NIC shares it, `ask` says when they end."""

    def __init__(self, block_time: int, ask: Callable[[int, int], int] | None) -> None:
        self._ask = ask
        self.jobs: deque[tuple[int, int, str]] = deque()  # end, job and request
        self._block_time = block_time
        self._free_at = 0

    def start(self, number: int, job: Any, now: int) -> None:
        alone = len(job.dst_spec.block_ids) * self._block_time
        self._free_at = self._ask(now, alone) if self._ask else max(now, self._free_at) + alone
        self.jobs.append((self._free_at, number, job.req_id))

    def poll(self, now: int) -> list[tuple[int, int, str]]:
        ended = []
        while self.jobs and self.jobs[0][0] <= now:
            ended.append(self.jobs.popleft())
        return ended


class Copier:
    def __init__(self, setup: Setup, connector: Any, link: Link) -> None:
        if connector.scheduler.manager._num_chunks != setup.tiers["blocks"]:
            raise UnsupportedError("vLLM sized its CPU tier otherwise than dryserve expects.")
        self.busy = False  # whether a pass has started a copy, or found one done
        self._workers = setup.stages
        shared = setup.tiers["shares_link"] and setup.serving is None
        self._loads = _Lane(setup.tiers["block_time"], partial(link.transfer, "load") if shared else None)
        self._stores = _Lane(setup.tiers["block_time"], partial(link.transfer, "write") if shared else None)
        self._computed_at = 0
        build = connector.build_connector_meta

        def in_order(output: Any) -> Any:
            """vLLM ranks the blocks of requests that end together in the order of a set of strings."""
            output.finished_req_ids = sorted(output.finished_req_ids)
            return build(output)

        connector.build_connector_meta = in_order

    def next_end(self) -> int:
        """0 if nothing is in transit."""
        return min([lane.jobs[0][0] for lane in (self._loads, self._stores) if lane.jobs], default=0)

    def flush(self, plan: Any, now: int) -> int:
        """Before a step: when the stores that it has to wait for are done."""
        if not plan.jobs_to_flush:
            return now
        for number in sorted(plan.jobs_to_flush & plan.store_jobs.keys()):
            self._stores.start(number, plan.store_jobs.pop(number), max(now, self._computed_at))
        return max([now, *(end for end, number, _ in self._stores.jobs if number in plan.jobs_to_flush)])

    def after_launch(self, plan: Any, now: int, step_end: int) -> Any:
        """Copies queue behind the step. Stores are submitted only as the next pass begins, so after the poll."""
        self._computed_at = max(self._computed_at, step_end)
        for number, job in plan.load_jobs.items():
            self._loads.start(number, job, max(now, self._computed_at))
        loads, stores = self._loads.poll(now), self._stores.poll(now)
        for number, job in plan.store_jobs.items():
            self._stores.start(number, job, max(now, self._computed_at))
        self.busy = bool(loads or stores or plan.load_jobs or plan.store_jobs)
        if not (loads or stores):
            return None
        done = OffloadingWorkerMetadata({number: self._workers for _, number, _ in loads + stores})
        return KVConnectorOutput(finished_recving=[name for _, _, name in loads], kv_connector_worker_meta=done)
