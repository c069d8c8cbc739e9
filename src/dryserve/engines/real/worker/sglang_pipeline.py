"""Pipeline parallelism in one process. This stands in for SGLang's own loop, which needs one for each stage."""

from itertools import cycle
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch


def run_micro_batches(scheduler: Any, stages: int) -> None:
    running = [ScheduleBatch(reqs=[], batch_is_full=False) for _ in range(stages)]
    batches: list[Any] = [None] * stages
    results: list[Any] = [None] * stages
    scheduler._collect_inflight_batches = lambda: [*running, *batches]
    scheduler._pp_microbatches_drained = lambda: not any(results) and all(batch.is_empty() for batch in running)
    for turn in cycle(range(stages)):
        scheduler.running_batch, scheduler.last_batch = running[turn], batches[turn]
        scheduler.ingest_requests()
        plan = scheduler.get_next_batch_to_run(running_batch=running[turn], last_batch=batches[turn])
        running[turn] = scheduler.running_batch = plan.running_batch
        batches[turn] = scheduler.last_batch = plan.batch_to_run
        if batches[turn]:
            results[turn] = scheduler.run_batch(batches[turn])
        elif not any(results):
            scheduler.on_idle()
        oldest = (turn + 1) % stages
        if results[oldest]:
            scheduler.process_batch_result(batches[oldest], results[oldest])
            results[oldest] = None
