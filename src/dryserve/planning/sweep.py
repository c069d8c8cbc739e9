"""Every point of `search`, on the same traffic."""

from dryserve.errors import InputError
from dryserve.planning.axes import read_axes
from dryserve.planning.slo import Json
from dryserve.planning.space import Space
from dryserve.planning.trials import simulate_points
from dryserve.planning.verdict import answer
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source


def sweep(source: Source, workers: Workers) -> Json:
    if not (axes := read_axes(source)):
        raise InputError(
            f"{source.place()}: there is no search. Add one, as in `search: {{replicas: [1, 2, 4]}}`, "
            "or let `dryserve plan` choose."
        )
    space = Space(source, axes)
    simulate_points([point for point in space.points if point.scenario], workers)
    return answer(space)
