"""What estimates say of a point before it is simulated: where to look first, and what cannot meet the SLO."""

from math import inf

from dryserve.cluster.routers.settings import CacheAwareSettings, DynamoKvSettings, LlmDSettings, settings_of
from dryserve.errors import InputError
from dryserve.planning.estimate import estimate
from dryserve.planning.slo import Json
from dryserve.planning.space import Point
from dryserve.scenario.command import Command
from dryserve.scenario.schema import Scenario, Slo

_USUAL_LOAD = 0.7  # the share of its peak at which a deployment tends to meet an SLO
_SHAPE_FLAGS = (
    "parallel_size",
    "p_size",
    "quantization",
    "dtype",
    "spec_tokens",
    "speculative_config",
    "algorithm",
    "steps",
)
_CACHE_ROUTERS = (CacheAwareSettings, DynamoKvSettings, LlmDSettings)
_TIER_FLAGS = ("kv_offloading_size", "enable_hierarchical_cache")
_CLEAR_OVERLOAD = 1.5
_CLEAR_DRAIN = 4  # times as long as the SLO lets a request take
_PATIENCE_MS = 60_000  # where the SLO does not limit that
_LONG_ANSWERS = 32  # tokens; an answer of one has no TPOT to miss


class Outlook:
    """A rough view of a family. It only sets the order of the search, so families of one shape share an estimate."""

    def __init__(self, family: list[Point], known: dict[str, Json | None]) -> None:
        scenario = family[0].scenario
        assert scenario is not None
        if (shape := _shape(scenario)) not in known:
            known[shape] = try_estimate(scenario)
        figures, slo = known[shape], scenario.slo or Slo()
        self.latency_ms, self._hopeful, replicas = inf, False, 1.0
        if figures:
            ttft, tpot = figures["unloaded_ttft_ms"], figures["unloaded_tpot_ms"] or 0
            self.latency_ms = ttft + tpot * (figures["mean_output_tokens"] - 1)
            limits = (ttft, slo.ttft_ms), (tpot, slo.tpot_ms), (self.latency_ms, slo.e2e_ms)
            self._hopeful = all(value <= (limit or inf) for value, limit in limits)
            replicas = needed_replicas(figures)
        self.guess = next((one for one in family if one.scenario and one.scenario.replicas >= replicas), family[-1])
        assert self.guess.scenario is not None
        self.cost = self.guess.cost * max(1.0, replicas / self.guess.scenario.replicas)
        self._saturated = replicas * _USUAL_LOAD
        # The estimate takes every reusable prefix for a hit, so it is truest of those that do most to keep them.
        keeps = _care_for_prefixes(scenario) if figures and figures["ideal_cache_hit_rate"] else 0
        self.order = not self._hopeful, self.cost, self.latency_ms, -keeps

    def doubts(self, scenario: Scenario) -> bool:
        """Whether bounds may rule it out. Working them out costs as much as a short run."""
        return not self._hopeful or self._saturated > _CLEAR_OVERLOAD * scenario.replicas


def _care_for_prefixes(scenario: Scenario) -> int:
    side = scenario.prefill
    command, router = (side and side.serve) or scenario.serve, (side and side.router) or scenario.router
    return isinstance(settings_of(router), _CACHE_ROUTERS) + any(command.flags.get(flag) for flag in _TIER_FLAGS)


def needed_replicas(figures: Json) -> float:
    at_peak = (figures["peak_hour_rate"] or 0) / figures["peak_request_throughput"]
    load = at_peak or figures["load"] or (figures["concurrency"] or 0) / max(figures["requests_at_once"], 1)
    return float(figures["replicas"] * load / _USUAL_LOAD)


def try_estimate(scenario: Scenario) -> Json | None:
    try:
        return estimate(scenario)
    except InputError:
        return None


def _shape(scenario: Scenario) -> str:
    def layout(command: Command | None) -> object:
        flags = command.flags if command else {}
        return command and (command.model, [item for item in flags.items() if item[0].endswith(_SHAPE_FLAGS)])

    side, network = scenario.prefill, scenario.network
    links = scenario.node, scenario.experts, network and (network.link_gbps, network.link_us, network.placement)
    pools = layout(scenario.serve), side and (side.replicas, side.gpu, layout(side.serve))
    return repr([scenario.gpu, links, pools, scenario.speculation])


def why_hopeless(scenario: Scenario) -> str | None:
    """From bounds that no run beats. Raises InputError for a deployment that cannot start."""
    figures, slo = estimate(scenario), scenario.slo
    bounds = figures["bounds"]
    workload = scenario.workload
    if not (bounds and slo and workload) or workload.classes or workload.cancel or workload.timeout_s:
        return None
    answer = figures["mean_output_tokens"]
    if slo.attainment > 0.5 and answer >= _LONG_ANSWERS and bounds["min_tpot_ms"] > (slo.tpot_ms or inf):
        return f"Even alone, a request's TPOT is at least {bounds['min_tpot_ms']:.3g} ms against {slo.tpot_ms:g}."
    allowed_ms = min(slo.e2e_ms or inf, (slo.ttft_ms or inf) + (slo.tpot_ms or inf) * answer)
    late = 1000 * bounds["min_drain_s"] > (_CLEAR_DRAIN * allowed_ms if allowed_ms < inf else _PATIENCE_MS)
    if late and (bounds["min_load"] or 0) * slo.attainment > _CLEAR_OVERLOAD and not figures["concurrency"]:
        return f"It can serve at most {bounds['max_request_throughput']:.3g} requests a second, far below the load."
    return None
