"""The points of a scenario's `search`, each loaded and priced."""

from itertools import product
from math import prod
from typing import Any

from msgspec import structs

from dryserve.catalog.prices import own_prices, priced_name, usual_prices
from dryserve.deployment import sglang, vllm
from dryserve.deployment.features import depth_flags, idle_keys
from dryserve.errors import InputError
from dryserve.fleet import scheduled_changes
from dryserve.planning.axes import MAX_POINTS, Axes, shown_axes
from dryserve.scenario.command import Command
from dryserve.scenario.document import fold, untyped
from dryserve.scenario.load import Source
from dryserve.scenario.schema import Scenario
from dryserve.simulation import workload_of
from dryserve.workload.open import open_traffic

_OFFLOADING = "serve.kv_offloading_size"
_CACHE_WORDS = ("prefix_cach", "radix", "hicache", "hierarchical_cache", "kv_offload", "lmcache", "tiers")


class Point:
    """One choice of each searched key, and what is known of it so far."""

    def __init__(self, settings: dict[str, Any], scenario: Scenario | None, reason: str | None = None) -> None:
        self.settings = settings  # fit to show
        self.choice = settings  # as written, to load the scenario with
        self.scenario = scenario
        self.reason = reason  # why it is rejected
        self.status = "not-simulated" if scenario else "cannot-run"
        self.gpus: dict[str, int] = {}
        self.cost_per_hour: float | None = None
        self.cost = 0.0  # what it is ranked by: that, or its GPUs where a price is missing
        self.ranked = True
        self.summary: dict[str, Any] | None = None
        self.reached = 0.0  # how far its run got: 1 is the end
        self.at_risk = False
        self.peak_hour_rate: float | None = None

    @property
    def passes(self) -> bool:
        return bool(self.summary and self.summary["meets_slo"])

    def reject(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason


class Space:
    """`families` holds the points that differ only in `replicas`, fewest first."""

    def __init__(self, source: Source, axes: Axes) -> None:
        if (size := prod(map(len, axes.values()))) > MAX_POINTS:
            raise InputError(
                f"{source.place('search')}: search has {size:,} points, and the limit is {MAX_POINTS:,}. "
                "List fewer values."
            )
        self._axes = axes
        self.shown = shown_axes(source, axes)
        self.searched = {fold(key).partition(".")[0] for key in axes}  # at the top level
        self.notes: list[str] = []
        self.points: list[Point] = []
        self._source = source
        families: dict[tuple[int, ...], list[Point]] = {}
        for choice in product(*(range(len(values)) for values in axes.values())):
            family = families.setdefault(
                tuple(at for key, at in zip(axes, choice, strict=True) if key != "replicas"), []
            )
            self.points.append(point := self._point(dict(zip(axes, choice, strict=True)), family))
            if point.scenario is not None:
                family.append(point)
        self.families = [sorted(one, key=lambda point: sum(point.gpus.values())) for one in families.values() if one]
        if not self.families:  # what no point can load with is a mistake in the file, not a finding
            raise InputError(self.points[0].reason)
        self._share_feature_keys()
        first = self.families[0][0].scenario
        assert first is not None
        self.scenario = first  # stands for all in what is not searched
        self.prices = self._price()
        self._leave_caches_unranked()
        self._note_what_differs()

    def _point(self, choice: dict[str, int], family: list[Point]) -> Point:
        settings = {key: self._axes[key][at] for key, at in choice.items()}
        names = self._pool_keys(settings)
        settings = {name: None if name == "prefill" != key else settings[key] for key, name in names.items()}
        shown = {name: None if settings[name] is None else self.shown[key][choice[key]] for key, name in names.items()}
        replicas = shown.get("replicas")
        try:
            if family and family[0].scenario and type(replicas) is int and 1 <= replicas <= 100_000:
                scenario = structs.replace(family[0].scenario, replicas=replicas)
            else:
                scenario = self._source.load(settings)
            point = Point(shown, scenario)
            point.choice = settings
            point.gpus = gpus_by_name(scenario)
        except InputError as error:
            return Point(shown, None, str(error))
        return point

    def _pool_keys(self, settings: dict[str, Any]) -> dict[str, str]:
        """The key that each setting stands for, so that one search covers deployments with and without a prefill pool.

        With no prefill replicas there is no pool, whatever else is said of it. With one, vLLM's offloading goes there.
        """
        keys = {fold(key): key for key in settings}
        values = {name: untyped(settings[key]) for name, key in keys.items()}
        written = values.get("prefill", untyped(self._source.written("prefill"))) is not None
        of_pool = [key for name, key in keys.items() if name.partition(".")[0] == "prefill"]
        count = values.get("prefill.replicas", 1)
        if count == 0 or (count is None and not written):
            kept = [key for key in settings if key not in of_pool or fold(key) == "prefill.replicas"]
            return {key: "prefill" if key in of_pool else key for key in kept}
        has_pool = written or any(fold(key) != "prefill" for key in of_pool)
        moves = has_pool and values.get(_OFFLOADING) and f"prefill.{_OFFLOADING}" not in keys
        return {key: f"prefill.{key}" if moves and fold(key) == _OFFLOADING else key for key in settings}

    def _share_feature_keys(self) -> None:
        """A key such as `speculation` is for those points that switch its feature on."""
        loaded = [(point, point.scenario) for point in self.points if point.scenario]
        unused = set.intersection(*(set(idle_keys(scenario)) for _, scenario in loaded))
        depths = set()
        for point, scenario in loaded:
            if idle := dict.fromkeys(sorted(set(idle_keys(scenario)) - unused)):
                point.choice, point.settings = point.choice | idle, point.settings | idle
                point.scenario = scenario = structs.replace(scenario, **idle)
            if (keys := scenario.speculation) and keys.accept_length and not keys.at_depth:
                depths.add((keys.accept_length, repr(depth_flags(scenario.serve))))
        if len(depths) > len({length for length, _ in depths}):
            raise InputError(
                f"{self._source.place('speculation')}: an accept length holds for one number of drafts, which the "
                "search varies. Give the number with which it was measured as speculation.at_depth."
            )

    def _price(self) -> dict[str, float | None]:
        points = [point for family in self.families for point in family]
        used = {name for point in points for name in point.gpus}
        own = own_prices(self.scenario.prices, used)
        known = usual_prices() | own
        if missing := sorted(used - known.keys()):
            self.notes.append(f"{missing[0]} has no price, so fewer GPUs count as cheaper. Give one under `prices`.")
        elif used - own.keys():
            self.notes.append("Prices are rough on-demand ones. Give your own under `prices`.")
        for point in points:
            if point.gpus.keys() <= known.keys():
                point.cost_per_hour = round(sum(count * known[name] for name, count in point.gpus.items()), 9)
            point.cost = sum(point.gpus.values()) if missing else point.cost_per_hour or 0
        return {name: known.get(name) for name in sorted(used)}

    def _note_what_differs(self) -> None:
        searched = self.searched
        if searched & {"workload", "seed", "slo"}:
            self.notes.append(
                "The candidates differ in their traffic or SLO, so the best may only have an easier task."
            )
        if "network" in searched:
            self.notes.append("Prices leave the network out, so a faster one costs no more here.")
            scenarios = [family[0].scenario for family in self.families]
            models = {one.network.model if one and one.network else "analytic" for one in scenarios}
            if len(models) > 1 and "network.model" not in map(fold, self._axes):
                self.notes.append("The candidates run on different network models. Set network.model to use one.")
        if self.scenario.kv_tokens and searched & {"gpu", "serve"} and "kv_tokens" not in searched:
            self.notes.append("Every candidate has the pool that kv_tokens gives. Remove it to let each size its own.")

    def _leave_caches_unranked(self) -> None:
        # A bad trace is refused here, once, and not as the fault of each point.
        if any(one.knows_prefixes for one in open_traffic(workload_of(self.scenario), self.scenario.seed).workloads):
            return
        held = {key: _neutral(key, untyped(values)) for key, values in self._axes.items() if _is_cache_setting(key)}
        for point in self.points:
            own = point.settings
            point.ranked = all(own.get(key, own.get(f"prefill.{key}", value)) == value for key, value in held.items())
        self.notes.append(
            "The trace says nothing of prefixes, so no request hits a cache here: cache settings"
            + (f" ({', '.join(held)})" if held else "")
            + " are not ranked, and routers count only as load balancers. If it has conversations, name them as "
            "workload.columns.session."
        )


def _is_cache_setting(key: str) -> bool:
    return any(word in fold(key) for word in _CACHE_WORDS)


def _neutral(key: str, values: list[Any]) -> Any:
    """The value that stands for all: the engine's default, where that is listed."""
    default = fold(key).endswith(".enable_prefix_caching")
    return next((value for value in values if value is None or value is default), values[0])


def gpus_by_name(scenario: Scenario) -> dict[str, int]:
    """Of both pools, at the most replicas that serve at once."""
    replicas = scheduled_changes(scenario)[1] if scenario.events else scenario.replicas
    counts = {priced_name(scenario.gpu): replicas * _gpus(scenario.serve)}
    if side := scenario.prefill:
        name = priced_name(side.gpu or scenario.gpu)
        counts[name] = counts.get(name, 0) + side.replicas * _gpus(side.serve or scenario.serve)
    return counts


def _gpus(command: Command) -> int:
    return (vllm.layout if command.engine == "vllm" else sglang.layout)(command).gpus
