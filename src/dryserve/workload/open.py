"""From the scenario's `workload` keys to requests."""

from dryserve.workload.request import Traffic, Workload
from dryserve.workload.spec import WorkloadSpec


def open_traffic(spec: WorkloadSpec, seed: int) -> Traffic:
    return Traffic([open_workload(spec, seed)], [])


def open_workload(spec: WorkloadSpec, seed: int) -> Workload:
    """Bad input raises InputError here, before any request is taken."""
    if spec.trace is None:
        from dryserve.workload.synthetic import Synthetic

        return Synthetic(spec, seed)

    from dryserve.workload.replay import Replay

    return Replay(spec, seed)
