"""The space that `plan` searches when the scenario has no `search`."""

from math import ceil

from dryserve.catalog.hardware import find_gpu, find_node
from dryserve.planning.axes import Axes
from dryserve.planning.outlook import needed_replicas, try_estimate
from dryserve.scenario.load import Source
from dryserve.scenario.schema import Scenario

_COMMON_GPUS = ["l40s", "a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200"]
_CHUNK_FLAGS = {"vllm": "max_num_batched_tokens", "sglang": "chunked_prefill_size"}
_PARALLEL = ("tensor_parallel_size", "tp_size")
_HEADROOM = 8  # for bursts and tight limits, over the replicas that the estimate needs
_FEWEST = 32
_MOST = 100_000


def default_axes(source: Source) -> Axes:
    """The model, its precision, the engine and any GPU that was named stay the user's."""
    axes: Axes = {} if source.written("gpu") else {"gpu": list(_COMMON_GPUS)}
    first = {key: values[0] for key, values in axes.items()}
    scenario = source.load(first)
    layouts = [first]
    if _may_change_layout(scenario):
        most = min(find_node(find_gpu(scenario.gpu), scenario.node).gpus, scenario.owned_gpus or 8)
        own = next((scenario.serve.flags[name] for name in _PARALLEL if name in scenario.serve.flags), 1)
        sizes = axes["serve.tensor-parallel-size"] = sorted({own, *(size for size in (1, 2, 4, 8) if size <= most)})
        layouts = [first | {"serve.tensor-parallel-size": size} for size in sizes]
    if scenario.kv_tokens is None and scenario.prefill is None:
        flag = _CHUNK_FLAGS[scenario.serve.engine]
        axes[f"serve.{flag.replace('_', '-')}"] = [scenario.serve.flags.get(flag), 2048]
    if source.written("router") is None:
        axes["router"] = ["round-robin", "least-loaded"]
    estimates = filter(None, (try_estimate(source.load(layout)) for layout in layouts))
    figures = next(estimates, None)
    if figures and figures["ideal_cache_hit_rate"] and "router" in axes:
        axes["router"].append("cache-aware")
    needed = max(_FEWEST, scenario.replicas, ceil(_HEADROOM * needed_replicas(figures)) if figures else 0)
    if scenario.prefill is not None:
        axes["prefill.replicas"] = sorted({scenario.prefill.replicas, 1, 2, 3, 4, 6, 8, 12, 16})
    axes["replicas"] = _counts(min(scenario.owned_gpus or needed, _MOST), scenario.owned_gpus)
    return {key: list(dict.fromkeys(values)) for key, values in axes.items()}


def _may_change_layout(scenario: Scenario) -> bool:
    """A pool size from a log, measured steps and a fixed step time each hold for one layout."""
    fixed = scenario.kv_tokens or scenario.step_time or scenario.prefill or not isinstance(scenario.predictor, str)
    return not fixed


def _counts(most: int, owned: int | None) -> list[int]:
    """Each number up to 64, then steps of 3%; and those that fill the GPUs that the user owns."""
    counts = {owned // size for size in (1, 2, 4, 8) if 1 <= owned // size <= most} if owned else set()
    count = 1
    while count <= most:
        counts.add(count)
        count += max(1, count // 32)
    return sorted(counts)
