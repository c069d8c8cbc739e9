"""The cheapest deployment that meets the SLO, from a small share of the runs that a sweep takes.

The search goes in rounds. What a round tries depends only on the rounds before it, never on the number of workers.
"""

from math import inf

from dryserve.deployment.features import speculates
from dryserve.errors import InputError
from dryserve.planning.axes import read_axes
from dryserve.planning.break_even import break_even
from dryserve.planning.default_space import default_axes
from dryserve.planning.outlook import Outlook, why_hopeless
from dryserve.planning.referee import allowance
from dryserve.planning.slo import Json, check_slo, refused, slos_of
from dryserve.planning.space import Point, Space
from dryserve.planning.trials import simulate_points
from dryserve.planning.verdict import answer, by_cost, reject_unfit, usable
from dryserve.planning.workers import Workers
from dryserve.scenario.document import fold
from dryserve.scenario.load import Source
from dryserve.scenario.schema import Scenario

_WIDEST_ROUND = 128
_CLEAR_MISS = 0.6  # a run that stopped before this share of its requests missed by more than chance
_TIES = 4
_FRONT_COSTS = (1.5, 2, 3, 4)  # times the best's
_CLOSEST = 4


def plan(source: Source, workers: Workers) -> Json:
    axes = read_axes(source)
    for key in axes:
        if fold(key).partition(".")[0] in ("workload", "slo", "seed"):
            raise InputError(
                f"{source.place('search', fold(key))}: plan compares deployments on one workload and SLO, so it "
                f"cannot search {key}. Use `dryserve sweep`, or `dryserve capacity` for the load."
            )
    space = Space(source, axes or default_axes(source))
    check_slo(space.scenario, source)
    reject_unfit(space)
    search = _Search(space, workers)
    if space.scenario.owned_gpus:
        search.fill_owned()
    else:
        search.find_cheapest()
        if search.ceiling < inf:
            search.try_ties()
            search.fill_front()
        else:
            search.find_closest()
    return answer(space) | {"speculation": _break_even(source, space, workers)}


def _break_even(source: Source, space: Space, workers: Workers) -> Json | None:
    """For the best candidate that speculates; if none passes, for the cheapest."""
    passing = usable(space)
    others = sorted((point for point in space.points if point.status != "cannot-run"), key=by_cost)
    point = next((one for one in passing + others if one.scenario and speculates(one.scenario.serve)), None)
    found = point and break_even(source, point.choice, workers)
    return found | {"settings": point.settings} if point and found else None


class _Family:
    """Points that differ only in replicas. More replicas are taken to serve no worse, unless a miss was narrow."""

    def __init__(self, points: list[Point], estimates: dict[str, Json | None]) -> None:
        self.points = points
        self.outlook = Outlook(points, estimates)

    def untried(self, below: float = inf) -> list[Point]:
        return [point for point in self.points if point.cost < below and _is_open(point)]

    def next_point(self, ceiling: float) -> Point | None:
        """The one that says most about those that cost less than `ceiling`."""
        if not (points := self.untried(ceiling)):
            return None
        guess = self.outlook.guess
        if any(point.passes for point in self.points):
            close = guess.passes and guess.cost == ceiling  # the estimate is seldom far off
            # Not the median: the default counts lie dense at the low end.
            middle = (points[0].cost + points[-1].cost) / 2
            return points[-1] if close else next(point for point in points if point.cost >= middle - 1e-9)
        if ceiling < inf:
            return points[-1]
        tried = max((point.cost for point in self.points if not _is_open(point)), default=0)
        return next((point for point in points if point.cost >= max(2 * tried, guess.cost)), points[-1])

    def learn(self, point: Point) -> None:
        assert point.scenario is not None and (point.passes or point.reason)
        if _place_matters(point.scenario):
            return
        if point.status == "cannot-run" and not point.scenario.events:
            for other in self.untried():
                other.reject("cannot-run", str(point.reason))
        elif _missed_clearly(point):
            for other in self.untried(point.cost):
                other.reject(
                    "ruled-out", f"It misses the SLO even with {point.scenario.replicas} replicas. {point.reason}"
                )


def _place_matters(scenario: Scenario) -> bool:
    """A further replica may then have no place, or one on slower or busier links, and so says nothing of fewer."""
    network = scenario.network
    if network is None:
        return False
    return network.chosen_topology != "star" or bool(network.given(("placement", "hosts", "slow_links", "background")))


def _is_open(point: Point) -> bool:
    return point.status == "not-simulated" and not point.reason


def _missed_clearly(point: Point) -> bool:
    if point.summary is None:
        return point.status != "cannot-run" and point.reached < _CLEAR_MISS
    assert point.scenario is not None
    # As with one that stops early, by how soon it used up the misses that it may have.
    allowed = 1 - min(slo.attainment for slo in slos_of(point.scenario))
    far = _CLEAR_MISS * (1 - point.summary["worst_hour_attainment"]) > allowed
    return not point.passes and (far or bool(refused(point.summary)))


class _Search:
    def __init__(self, space: Space, workers: Workers) -> None:
        estimates: dict[str, Json | None] = {}
        families = [_Family(points, estimates) for points in space.families if any(map(_is_open, points))]
        self._families = sorted(families, key=lambda one: one.outlook.order)
        self._family_of = {point: family for family in families for point in family.points}
        self._space = space
        self._workers = workers
        self._allowance: Json | None = None
        self.ceiling = inf  # the cost of the cheapest so far that meets the SLO

    def find_cheapest(self) -> None:
        """Rounds stay narrow while they find cheaper points, as each find spares runs that would pass."""
        width = 1
        while points := self._next_points(width):
            before = self.ceiling
            self._try(points, later=_TIES + 2 * len(_FRONT_COSTS))
            width = 1 if self.ceiling < before else min(2 * width, _WIDEST_ROUND)

    def _next_points(self, most: int) -> list[Point]:
        points: list[Point] = []
        for family in self._families:
            if len(points) < most and (point := family.next_point(self.ceiling)):
                points.append(point)
        return points

    def _try(self, points: list[Point], later: int = 0) -> None:
        simulate_points([point for point in points if self._has_hope(point)], self._workers, self._allowance, later)
        for point in points:
            if point.summary and point.summary["meets_slo"] is None:
                raise InputError("No request of the workload has an SLO. Add one, as in `slo: {ttft_ms: 500}`.")
            self._family_of[point].learn(point)
            if point.summary and not self._allowance:
                self._allowance = allowance(point.summary)
            if point.passes:
                self.ceiling = min(self.ceiling, point.cost)

    def _has_hope(self, point: Point) -> bool:
        assert point.scenario is not None
        try:
            if self._family_of[point].outlook.doubts(point.scenario) and (reason := why_hopeless(point.scenario)):
                point.reject("ruled-out", reason)
        except InputError as error:
            point.reject("cannot-run", str(error))
        return _is_open(point)

    def try_ties(self) -> None:
        """Some that cost the same as the best."""
        ties = [point for family in self._families for point in family.untried() if point.cost == self.ceiling]
        # One of each shape first, since flags often change nothing.
        shapes = {self._family_of[point].outlook.latency_ms: point for point in reversed(ties)}
        self._try(list(dict.fromkeys([*reversed(shapes.values()), *ties]))[:_TIES], later=2 * len(_FRONT_COSTS))

    def fill_front(self) -> None:
        """At each higher cost, more of the best, and the one likeliest to be faster."""
        best = usable(self._space)[0]
        points: list[Point] = []
        for factor in _FRONT_COSTS:
            budget = factor * best.cost * (1 + 1e-9)
            able = [one for one in self._families if one.outlook.cost <= budget and one.untried(budget)]
            fastest = sorted(able, key=lambda one: one.outlook.latency_ms)[:1]
            points += [point for one in (self._family_of[best], *fastest) for point in one.untried(budget)[-1:]]
        self._try(list(dict.fromkeys(points)))

    def find_closest(self) -> None:
        """Runs to the end the largest of those that got furthest, and of those that are fastest alone."""
        largest = [family.points[-1] for family in self._families]
        largest = [point for point in largest if point.status in ("stopped-early", "ruled-out")]
        fastest = sorted(largest, key=lambda point: self._family_of[point].outlook.latency_ms)
        furthest = sorted(fastest, key=lambda point: -point.reached)
        simulate_points(list(dict.fromkeys(furthest[:_CLOSEST] + fastest[:1])), self._workers)

    def fill_owned(self) -> None:
        """Each family with as many replicas as fit; then the best one with fewer, for the front."""
        simulate_points([one.untried()[-1] for one in self._families], self._workers, later=_TIES)
        for best in usable(self._space)[:1]:
            fewer = self._family_of[best].untried()
            simulate_points(fewer[:: -max(len(fewer) // _TIES, 1)], self._workers)
        for family in self._families:
            for point in family.untried():
                point.reason = "Not simulated: the same with more replicas also fits in the GPUs that you own."
