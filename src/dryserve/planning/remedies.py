"""The changes that are likely to relieve each bottleneck, as overrides of a scenario."""

from collections.abc import Iterator
from typing import Any

from dryserve.deployment.deploy import Deployment
from dryserve.engines.vllm.settings import VllmSettings
from dryserve.network.keys.fabric import Fabric
from dryserve.scenario.schema import Scenario

Remedy = tuple[str, dict[str, Any]]

_TP_KEYS = {"vllm": "serve.tensor-parallel-size", "sglang": "serve.tp-size"}
_OVERLAP = {"vllm": {"serve.async-scheduling": True}, "sglang": {"serve.disable-overlap-schedule": False}}
_PREFIX_CACHE = {"vllm": {"serve.enable-prefix-caching": True}, "sglang": {"serve.disable-radix-cache": False}}


def remedies(cause: str, scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    for advice in _BY_CAUSE[cause]:
        yield from advice(scenario, deployment)
    yield "twice the replicas", {"replicas": 2 * scenario.replicas}


def _for_the_queue(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    settings = deployment.settings
    if isinstance(settings, VllmSettings):
        limit = {"serve.max-num-seqs": min(4 * settings.max_num_seqs, settings.max_num_batched_tokens)}
    else:
        limit = {"serve.max-running-requests": 4 * settings.max_running_requests}
    yield "let more requests run at once", limit


def _for_prefills(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    if scenario.prefill is not None:
        yield "twice the prefill replicas", {"prefill.replicas": 2 * scenario.prefill.replicas}


def _for_the_pool(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    if deployment.replica.model.kv_dtype.bits > 8 and scenario.kv_tokens is None:
        yield "keep the KV cache in FP8", {"serve.kv-cache-dtype": "fp8_e4m3"}


def _for_the_host(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    if not deployment.settings.overlaps:
        yield "overlap scheduling with the GPU", _OVERLAP[scenario.serve.engine]


def _for_stalls(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    settings = deployment.settings
    if isinstance(settings, VllmSettings):
        yield "smaller prefill chunks", {"serve.max-num-batched-tokens": max(settings.max_num_batched_tokens // 4, 1)}
    elif not settings.enable_mixed_chunk:
        yield "let decodes share the prefills' steps", {"serve.enable-mixed-chunk": True}
    if scenario.prefill is None:
        yield "prefill on replicas of their own", {"prefill.replicas": scenario.replicas}


def _for_the_gpu(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    if scenario.step_time is not None:
        return
    replica = deployment.replica
    if replica.model.weight_bytes() > 1.5 * replica.model.parameters():
        yield "quantise the weights to FP8", {"serve.quantization": "fp8"}
    yield "twice the tensor parallelism", {_TP_KEYS[scenario.serve.engine]: 2 * replica.layout.tp}


def _for_the_network(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    if (tp := deployment.replica.layout.tp) % 2 == 0:
        narrower = {_TP_KEYS[scenario.serve.engine]: tp // 2, "replicas": 2 * scenario.replicas}
        yield "half the tensor parallelism, twice the replicas", narrower
    if scenario.prefill is not None or deployment.gpus > deployment.node.gpus:
        yield from _for_the_fabric(scenario, deployment.fabric)


def _for_the_fabric(scenario: Scenario, fabric: Fabric) -> Iterator[Remedy]:
    key = "network.link_gbps" if scenario.network and scenario.network.link_gbps else "node.nic_gbps"
    uplinks = {"network.uplink_gbps": 2 * fabric.uplink_gbps} if fabric.uplink_gbps else {}
    yield "links twice as fast", {key: 2 * fabric.link_gbps} | uplinks
    if broken := fabric.given(("slow_links", "failed_links")):
        yield "repair the links", {f"network.{key}": [] for key in broken}
    if fabric.background:
        yield "no background traffic", {"network.background": []}
    if fabric.routing == "minimal":
        yield "route around busy links", {"network.routing": "adaptive"}
    if fabric.dragonfly and (gbps := fabric.dragonfly.global_gbps):
        yield "global links twice as fast", {"network.dragonfly.global_gbps": 2 * gbps}
    if fabric.chosen_topology != "clos":
        return
    per_leaf = fabric.hosts_per_leaf or 8
    full_rate = per_leaf * fabric.link_gbps / (fabric.spines or per_leaf)
    if (fabric.oversubscription or 1) > 1:
        yield "no oversubscription", {"network.oversubscription": 1}
    elif fabric.oversubscription is None and (fabric.uplink_gbps or fabric.link_gbps) < full_rate:
        yield "no oversubscription", {"network.uplink_gbps": full_rate}
    if not fabric.sprays:
        yield "spread each flow over all spines", {"network.routing": "spray"}


def _for_the_cache(scenario: Scenario, deployment: Deployment) -> Iterator[Remedy]:
    if not deployment.settings.caches_prefixes:
        yield "turn the prefix cache on", _PREFIX_CACHE[scenario.serve.engine]
        return
    side = scenario.prefill  # only the pool that prefills has hits to gain
    if (side or scenario).replicas > 1:
        yield "route by cached prefix", {"router": "cache-aware"}
    command, key = (side and side.serve) or scenario.serve, "prefill.serve" if side else "serve"
    if command.engine == "vllm" and "kv_offloading_size" not in command.flags:
        gib = deployment.node.host_memory_gb * deployment.gpus / deployment.node.gpus / 2
        yield "keep evicted prefixes in host memory", {f"{key}.kv-offloading-size": round(gib)}
    if command.engine == "sglang" and not command.flags.get("enable_hierarchical_cache"):
        yield "keep evicted prefixes in host memory", {f"{key}.enable-hierarchical-cache": True}


_BY_CAUSE = {
    "queueing": (_for_the_queue, _for_prefills, _for_the_gpu),
    "kv-capacity": (_for_the_pool, _for_the_gpu),
    "cache-misses": (_for_the_pool, _for_the_cache, _for_prefills),
    "host": (_for_the_host,),
    "prefill-stalls": (_for_prefills, _for_stalls),
    "network": (_for_the_network,),
    "gpu": (_for_the_gpu,),
}
