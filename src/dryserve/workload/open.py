"""From the scenario's `workload` keys to requests."""

from msgspec.structs import asdict

from dryserve.workload.draws import stream
from dryserve.workload.request import Traffic, TrafficClass, Workload
from dryserve.workload.spec import ClassSpec, WorkloadSpec
from dryserve.workload.support import Support


def open_traffic(spec: WorkloadSpec, seed: int, support: Support | None = None) -> Traffic:
    """`support` is that of the deployment that will get the traffic, if there is one."""
    support, classes = support or Support(), spec.classes or {}
    if spec.trace is not None or not classes:
        workload, names = _open(spec, seed, 0, support)
        return Traffic([workload], [_class(name, classes.get(name)) for name in names])
    # Seeded by name, so that adding a class leaves the others as they were.
    workloads = [
        open_workload(one, stream(seed, f"class/{name}").getrandbits(63), group, support)
        for group, (name, one) in enumerate(classes.items())
    ]
    return Traffic(workloads, [_class(name, one) for name, one in classes.items()])


def open_workload(spec: WorkloadSpec, seed: int, group: int = 0, support: Support | None = None) -> Workload:
    """Bad input raises InputError here, before any request is taken."""
    return _open(spec, seed, group, support or Support())[0]


def _open(spec: WorkloadSpec, seed: int, group: int, support: Support) -> tuple[Workload, list[str]]:
    """With the names in a trace's class column."""
    if spec.trace is not None:
        from dryserve.workload.traces import open_trace

        return open_trace(spec, seed, group, support)
    if spec.agents is not None:
        from dryserve.workload.agents import Generator

        return Generator(spec, seed, group, support), []

    from dryserve.workload.synthetic import Synthetic

    return Synthetic(spec, seed, group, support), []


def _class(name: str, spec: ClassSpec | None) -> TrafficClass:
    if spec is None or spec.slo is None:
        return TrafficClass(name)
    return TrafficClass(name, {key: value for key, value in asdict(spec.slo).items() if value is not None})
