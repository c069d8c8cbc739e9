"""Work and messages for tokens whose experts are known, against counts made one token at a time."""

from collections import Counter

import numpy as np
import pytest
from goal_files import duration_ps
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from dryserve.catalog.hardware import find_gpu, find_node
from dryserve.network.keys.fabric import Fabric
from dryserve.network.moe.deepep import DeepEp
from dryserve.network.moe.experts import Placement, Router
from dryserve.network.moe.routes import Owners, Routed


def mode(ranks, node_gpus, router, low_latency=True):
    node = structs.replace(find_node(find_gpu("h100-sxm"), None), gpus=node_gpus, nics=node_gpus)
    return DeepEp(node, Placement(router, ranks, node_gpus, 0, False), low_latency, 1024, fp8=False)


def messages(exchange, deepep):
    (phase,) = exchange.phases(0)
    flows = zip(phase.sources, phase.targets, phase.sizes, strict=True)
    return {(source, target): size // deepep.combine_bytes for source, target, size in flows}


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 99), st.integers(0, 30), st.sampled_from([(2, 1), (4, 2), (8, 2), (8, 4)]), st.booleans())
def test_a_token_goes_to_each_expert_or_node_and_comes_back_the_same_way(seed, tokens, shape, low_latency):
    (ranks, local), random = shape, np.random.default_rng(seed)
    choices, sources = random.random((tokens, 3, 16)).argsort()[..., :4], random.integers(ranks, size=tokens)
    held = random.random((3, 16)).argsort()
    routed, deepep = Routed(Owners(held, ranks), choices, sources), mode(ranks, local, Router(16, 4), low_latency)
    exchanges, (touched, rows) = deepep.recorded(routed), routed.work()
    for layer in range(3):
        owner = {expert: slot * ranks // 16 for slot, expert in enumerate(held[layer])}
        picks, sent = choices[:, layer].ravel(), Counter()
        assert rows[layer].tolist() == [sum(owner[one] == rank for one in picks) for rank in range(ranks)]
        assert touched[layer].tolist() == [sum(owner[one] == rank for one in set(picks)) for rank in range(ranks)]
        for source, experts in zip(sources, choices[:, layer], strict=True):
            direct = [owner[one] for one in experts]
            targets = direct if low_latency else {rank // local * local + source % local for rank in direct}
            sent.update((source, target) for target in targets if target // local != source // local)
        assert messages(exchanges[2 * layer], deepep) == sent
        assert messages(exchanges[2 * layer + 1], deepep) == {pair[::-1]: count for pair, count in sent.items()}


@pytest.mark.parametrize("low_latency", [False, True])
def test_routing_a_few_layers_at_a_time_changes_nothing(monkeypatch, low_latency):
    random, deepep = np.random.default_rng(0), mode(8, 2, Router(16, 4), low_latency)
    owners = Owners(random.random((5, 24)).argsort() % 16, 8)
    choices, sources = random.random((30, 5, 16)).argsort()[..., :4], random.integers(8, size=30)

    def outcome(slabs):
        routed = Routed(owners, choices, sources)
        assert len(routed.slabs) == slabs
        return [(one.layer, messages(one, deepep)) for one in deepep.recorded(routed)], np.array(routed.work()).tolist()

    whole = outcome(1)
    monkeypatch.setattr("dryserve.network.moe.routes._CHOICES_AT_ONCE", 2 * 30 * 4)
    assert outcome(3) == whole


def test_copies_of_an_expert_share_its_tokens():
    routed = Routed(Owners(np.array([[0, 1, 2, 0]]), 2), np.zeros((6, 1, 1), int), np.zeros(6, int))
    assert [part.tolist() for part in routed.work()] == [[[1, 1]], [[3, 3]]]


def step_ps(tmp_path, tables, gbps):
    """Each layer computes for 1 ns, and then has two exchanges of 2,048 bytes a message."""
    ranks = []
    for rank, peer in ((0, 1), (1, 0)):
        stages = []
        for at, table in enumerate(tables):
            stages += [["calc 1"]] * (at % 2 == 0)
            stages.append(
                [f"send {table[rank, peer] * 2048}b to {peer}", f"recv {table[peer, rank] * 2048}b from {peer}"]
            )
        ranks.append(stages)
    return round(duration_ps(tmp_path, ranks, Fabric(link_gbps=gbps)))


@pytest.mark.parametrize(
    ("gbps", "uniform", "routed", "moved"),
    [(200, 442_054_080, 182_531_520, 182_203_840), (400, 269_039_040, 139_277_760, 139_113_920)],
)
def test_22_tokens_on_each_of_two_ranks(tmp_path, gbps, uniform, routed, moved):
    """SimLLM's routed_supply_v1: 24 layers of 32 experts, top-8. These choices are made up to have its counts."""
    choices = np.tile([0, 1, 2, 3, 16, 17, 18, 19], (22, 24, 1))
    choices[0, 2] = range(16, 24)
    choices[:2, 13], choices[2:5, 13] = range(0, 32, 4), range(1, 32, 4)
    held, deepep = np.tile(np.arange(32), (24, 1)), mode(2, 1, Router(32, 8), low_latency=False)

    def tables():
        both = Routed(Owners(held, 2), np.concatenate([choices, choices]), np.repeat([0, 1], 22))
        return [messages(exchange, deepep) for exchange in deepep.recorded(both)]

    def dispatched():
        return [2048 * sum(table[pair] for table in tables()[::2]) for pair in ((0, 1), (1, 0))]

    assert step_ps(tmp_path, [dict.fromkeys([(0, 1), (1, 0)], 22 * 8 // 2)] * 48, gbps) == uniform
    assert (tables()[0][0, 1] * 2048, dispatched()) == (45_056, [1_081_344, 1_079_296])
    assert step_ps(tmp_path, tables(), gbps) == routed
    held[13] = [*range(0, 32, 2), *range(1, 32, 2)]
    assert dispatched() == [1_077_248, 1_073_152]
    assert step_ps(tmp_path, tables(), gbps) == moved
