"""Queues that work out their order lazily, against a plain one that reorders all of itself at every pass."""

from collections import Counter
from random import Random

import pytest
from msgspec import structs
from rig import Rig, sglang

from dryserve.cache.eviction import Lru
from dryserve.cache.radix import RadixCache
from dryserve.cache.window_tree import WindowCache
from dryserve.engines.features.settings import Features, Lora, Speculation
from dryserve.engines.sglang import line, scheduler
from dryserve.engines.sglang.depth_first import depth_first
from dryserve.engines.sglang.policies import waiting_queue
from dryserve.engines.sglang.reserve import Reserve
from dryserve.engines.sglang.sequence import SglangSequence
from dryserve.engines.sglang.settings import HiCacheSettings, HybridSettings
from dryserve.units import MS, UNLIMITED
from dryserve.workload.request import Extras, Request, Run

POLICIES = {
    name: {"schedule_policy": name}
    for name in ("fcfs", "lpm", "hrrn", "lof", "random", "routing-key", "dfs-weight", "shortest-prefill-first")
}
POLICIES["priority"] = {"enable_priority_scheduling": True}
POLICIES["priority and lof"] = POLICIES["priority"] | POLICIES["lof"]
FEATURES = ["none", "lora", "host", "storage", "window", "state", "eagle", "lora storage", "eagle window"]
interpreted = pytest.mark.skipif(not scheduler.__file__.endswith(".py"), reason="compiled code cannot be patched")


def strained(seed, requests, policy, feature):
    draw = Random(seed)
    settings = sglang(
        max_total_tokens=draw.choice([96, 160, 800]),
        context_length=200,
        page_size=draw.choice([1, 4, 16]),
        max_running_requests=draw.choice([2, 8, 40]),
        max_queued_requests=draw.choice([UNLIMITED, UNLIMITED, 140]),
        chunked_prefill_size=draw.choice([16, 256]),
        schedule_conservativeness=draw.choice([0.0, 1.0]),
        enable_mixed_chunk=draw.random() < 0.5,
        disable_overlap_schedule=draw.random() < 0.5,
        pp_size=draw.choice([1, 1, 1, 2]),
        radix_eviction_policy=draw.choice(["lru", "lru", "lfu"]),
        **POLICIES[policy],
    )
    settings = structs.replace(settings, **feature_settings(draw, feature, settings))
    return settings, crowd(draw, requests, ["", "a", "b", "c", "d"] if settings.features.lora else [""])


def feature_settings(draw, feature, settings):
    lora = Lora(slots=draw.choice([1, 2, 3]), host_slots=9) if "lora" in feature else None
    eagle = Speculation(method="eagle", depth=2, verified=3, acceptance=(0.6, 0.3)) if "eagle" in feature else None
    more = {"features": Features(speculation=eagle, lora=lora)}
    if "host" in feature or "storage" in feature:
        more["hicache"] = HiCacheSettings(
            host_tokens=draw.choice([112, 800]),
            host_time=3e6,
            storage_tokens=0 if "storage" in feature else None,
            storage_time=draw.choice([1e7, 1e9]),
            storage_latency=draw.choice([0, 3 * MS]),
            prefetch_threshold=8,
            prefetch_timeout_base=0.004,
        )
        more["hicache_write_policy"] = draw.choice(["write_through", "write_back"])
    if "window" in feature:
        more["hybrid"] = HybridSettings(window=draw.choice([3, 7, 30]), window_tokens=draw.choice([96, 160, 320]))
    if "state" in feature:
        slots = 5 * settings.max_running_requests
        more["hybrid"] = HybridSettings(state_slots=slots, strategy="extra_buffer", state_chunk=4, track_interval=16)
    return more


def crowd(draw, requests, adapters):
    """Prompts that share one of a few prefixes, repeat or branch off an earlier prompt, or go on from its answer."""
    prefixes = [Run() for _ in range(draw.choice([2, 8]))]
    keys = [""] * draw.choice([1, 40]) + [str(key) for key in range(draw.choice([2, 10, 200]))]
    calls, lengths, now = [], {}, 0
    for _ in range(requests):
        now += draw.choice([1, 30]) if draw.random() < 0.03 else 0
        adapter, shared, kind = draw.choice(adapters), draw.choice([8, 16, 31, 32, 33]), draw.random()
        more = {
            "routing_key": draw.choice(keys),
            "priority": draw.randrange(40),
            "patience_ns": draw.choice([0] * 8 + [3_000_000, 60_000_000]),
            "extras": Extras(adapter) if adapter else None,
        }
        prompt, answer = shared + draw.randint(1, 20), draw.randint(1, 10)
        text = Run(draw.choice(prefixes), shared) if draw.random() < 0.8 else Run()
        if calls and kind < 0.4:
            _, earlier, length, *_ = draw.choice(calls[-draw.choice([5, 999]) :])
            if kind < 0.15 and lengths[earlier] < 70:
                text, prompt = earlier, lengths[earlier] + draw.randint(1, 5)
            else:
                shared = draw.choice([length, draw.randint(1, length)])
                text, prompt = Run(earlier.at(shared - 1), shared), shared + draw.choice([0, 1, 5])
        lengths[text] = prompt + answer
        calls.append((now * 1_000_000, text, prompt, answer, answer, more))
    return calls


class PlainQueue:
    """As SGLang has it: a list, all of which is matched and sorted at every pass."""

    def __init__(self, cache, settings, seed):
        self.cache, self.settings, self.random = cache, settings, Random(seed)
        self.waiting, self.entries, self.sorts, self.tokens_per_decode = [], 0, 0, 0

    @property
    def size(self):
        return len(self.waiting)

    def add(self, one):
        self.entries = one.entry = self.entries + 1
        self.waiting.append(one)

    def remove(self, one):
        self.waiting.remove(one)

    def start(self, count, adapters=None):
        return [one for one in self.waiting if adapters is None or one.adapter in adapters][:count]

    def place(self, one):
        return self.waiting.index(one)

    def least_urgent(self, newest):
        return max(self.waiting, key=lambda one: (one.rank, one.entry))

    def count_prefill(self, *_):
        pass

    count_decodes = count_prefill

    def sort(self, running):
        policy, waiting = self.settings.schedule_policy, self.waiting
        keys = Counter(one.request.routing_key for one in running if one.request.routing_key)
        if policy in ("dfs-weight", "shortest-prefill-first"):
            self.sort_by_cache(policy)
            return
        if policy == "random":
            self.random.shuffle(waiting)
        elif policy == "routing-key" and keys:
            waiting.sort(key=lambda one: (-keys[one.request.routing_key], one.request.routing_key))
        waiting.sort(key=lambda one: (one.rank, -one.max_tokens if policy == "lof" else 0))
        if waiting and self.settings.radix_eviction_policy == "lru":
            for one in reversed(waiting[: 0 if self.sorts % 32 else 128]):
                self.cache.match(one.runs, one.known() - one.lag)
            self.sorts += 1

    def sort_by_cache(self, policy):
        starts, follows = set(), {}
        for one in self.waiting:
            one.match(self.cache, one.known())
            follows[one] = one.follows(starts)
        if policy == "dfs-weight":
            nodes = depth_first(Counter(one.node for one in self.waiting), self.cache.root)
            self.waiting.sort(key=lambda one: nodes.index(one.node))
        else:
            self.waiting.sort(key=lambda one: (follows[one], uncached(one), one.entry))

    def room_for_chunk(self, chunked, budget):
        cache, reserved = self.cache, 0
        for work in map(uncached, self.waiting if self.settings.schedule_policy == "shortest-prefill-first" else []):
            if work >= chunked.known() - chunked.computed or reserved + cache.ceil(work) > budget - cache.page_size:
                break
            reserved += cache.ceil(work)
        return cache.floor(budget - reserved) if reserved else budget


def uncached(one):
    return max(one.known() - one.node.end - one.host_hit, 1)


@interpreted
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("policy", [policy for policy in POLICIES if policy not in ("lpm", "hrrn")])
def test_steps_are_those_of_the_plain_queue(monkeypatch, policy, feature):
    seed = len(policy) + 30 * FEATURES.index(feature)
    requests = 70 if policy in ("dfs-weight", "shortest-prefill-first", "random") else 160
    monkeypatch.setattr(line, "_LONGEST_PART", 6)
    lazy = Rig(*strained(seed, requests, policy, feature))
    monkeypatch.setattr(scheduler, "waiting_queue", PlainQueue)
    plain = Rig(*strained(seed, requests, policy, feature))
    assert (lazy.steps, lazy.ends) == (plain.steps, plain.ends)


@interpreted
@pytest.mark.parametrize("feature", ["none", "lora", "storage", "window", "eagle"])
@pytest.mark.parametrize("policy", ["dfs-weight", "shortest-prefill-first"])
def test_matches_for_each_request_do_not_grow_with_the_queue(monkeypatch, policy, feature):
    matches, match = [], SglangSequence.match
    monkeypatch.setattr(SglangSequence, "match", lambda *arguments: matches.append(match(*arguments)))
    settings = sglang(max_total_tokens=400, max_running_requests=4, schedule_policy=policy)
    settings = structs.replace(settings, **feature_settings(Random(0), feature, settings))

    def matches_for(sessions):
        matches.clear()
        texts = [Run() for _ in range(sessions)]
        Rig(settings, [(0, text, 40 * turn, 1, 1, {}) for turn in (1, 2) for text in texts])
        return len(matches)

    assert matches_for(300) < 4 * matches_for(100)


@interpreted
@pytest.mark.parametrize("policy", ["dfs-weight", "shortest-prefill-first"])
def test_prefixes_that_the_cache_does_not_have_cost_a_pass_nothing(monkeypatch, policy):
    matches, match = [], SglangSequence.match
    monkeypatch.setattr(SglangSequence, "match", lambda *arguments: matches.append(match(*arguments)))

    def matches_for(prefixes):
        matches.clear()
        texts, draw = [Run() for _ in range(prefixes)], Random(0)
        calls = [(0, Run(text, 40), draw.randint(41, 200), 1, 1, {}) for _ in range(70) for text in texts]
        Rig(sglang(max_total_tokens=400, max_running_requests=4, schedule_policy=policy), calls)
        return len(matches)

    assert matches_for(40) < 5 * matches_for(10)


def nested_prefixes(seed):
    """Requests wait, and some give up, under prefixes that come and go."""
    draw = Random(seed)
    feature = draw.choice(["none", "lora", "eagle", "host", "storage"])
    settings = structs.replace(
        strained(seed, 0, "shortest-prefill-first", feature)[0],
        max_total_tokens=draw.choice([320, 640, 1280]),
        max_running_requests=draw.choice([2, 4, 8]),
    )
    prefixes = [(Run(), draw.randint(33, 50)) for _ in range(draw.choice([2, 6, 15]))]
    prefixes += [(Run(text, end), end + draw.randint(1, 30)) for text, end in draw.choices(prefixes, k=8)]
    calls, now = [], 0
    for _ in range(60):
        text, shared = draw.choice(prefixes)
        now += draw.choice([0] * 6 + [5, 20]) * MS
        more = {"patience_ns": draw.choice([0, draw.randint(1, 200)]) * MS}
        more["extras"] = Extras(draw.choice("abc")) if feature == "lora" else None
        own = draw.choice([0, 1, draw.randint(1, 70), draw.randint(1, 70)])
        calls.append((now, Run(text, shared), shared + own, draw.randint(1, 6), 6, more))
    return settings, calls


@interpreted
@pytest.mark.parametrize("seed", range(24))
def test_resting_bands_leave_the_order_of_evictions_as_it_is(monkeypatch, seed):
    evicted, evict = [], RadixCache._evict
    monkeypatch.setattr(RadixCache, "_evict", lambda cache, leaf: (evicted.append(leaf.end), evict(cache, leaf)))
    lazy = Rig(*nested_prefixes(seed)).steps, evicted.copy()
    evicted.clear()
    monkeypatch.setattr(scheduler, "waiting_queue", PlainQueue)
    assert (Rig(*nested_prefixes(seed)).steps, evicted) == lazy


def test_a_request_that_gives_up_has_used_its_prefix_until_then():
    cache = RadixCache(0, 1, Lru())
    queue = waiting_queue(cache, sglang(schedule_policy="shortest-prefill-first"), 0)
    awaited, other = Run(), Run()
    for text in (awaited, other):
        cache.lock(cache.root)
        cache.unlock(cache.insert([text], 40, cache.root))
    leaver = SglangSequence(Request(0, 0, Run(awaited, 40), 50, 1, 1), 0, 1, cache.root)
    queue.add(leaver)
    queue.sort([])
    cache.match([other], 40)
    queue.sort([])
    queue.remove(leaver)
    queue.sort([])
    cache.make_room(40)
    assert (cache.peek([awaited], 40), cache.peek([other], 40)) == (40, 0)


@interpreted
def test_cached_prefixes_that_do_not_change_cost_the_shortest_first_nothing(monkeypatch):
    matches, match = [], SglangSequence.match
    monkeypatch.setattr(SglangSequence, "match", lambda *arguments: matches.append(match(*arguments)))
    texts, draw = [Run() for _ in range(100)], Random(0)
    calls = [(0, Run(text, 40), draw.randint(41, 200), 1, 1, {}) for _ in range(5) for text in texts]
    Rig(sglang(max_total_tokens=20_000, max_running_requests=2, schedule_policy="shortest-prefill-first"), calls)
    assert len(matches) < 5 * len(calls)


@interpreted
@pytest.mark.parametrize("feature", ["none", "host", "window", "eagle"])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_bound_on_the_reserve_admits_as_its_sum_does(monkeypatch, policy, feature):
    def history():
        settings, calls = strained(len(policy + feature), 80, policy, feature)
        asking = [
            (*call[:4], call[4] + at % 30, call[5] | {"ignore_eos": at % 3 == 0}) for at, call in enumerate(calls)
        ]
        rig = Rig(structs.replace(settings, schedule_conservativeness=1.0, max_running_requests=40), asking)
        return rig.steps, rig.ends

    bounded, open_reserve = history(), Reserve.open
    monkeypatch.setattr(Reserve, "open", lambda reserve, *more: (open_reserve(reserve, *more), reserve.exactly()))
    assert history() == bounded


@interpreted
def test_admission_to_an_ample_pool_does_not_visit_the_running_requests(monkeypatch):
    monkeypatch.delattr(Reserve, "expected_output")
    settings = sglang(max_total_tokens=9000, max_running_requests=100, chunked_prefill_size=30)
    assert len(Rig(settings, [(0, Run(), 20, 9, 9, {}) for _ in range(100)]).ends) == 100


@pytest.mark.parametrize("feature", ["none", "lora", "storage", "lora storage"])
def test_a_long_random_queue_ends_every_request_once(feature):
    rig = Rig(*strained(len(feature), 300, "random", feature))
    assert sorted(index for index, _ in rig.ends) == list(range(300))


@pytest.mark.parametrize("adapters", [None, ["a", "c"]])
def test_a_long_random_queue_gives_each_request_each_place_as_often(adapters):
    cache = RadixCache(100, 1, Lru())
    queue = waiting_queue(
        cache, sglang(schedule_policy="random", features=Features(lora=Lora(slots=2, host_slots=2))), 0
    )
    for index, adapter in enumerate("a" * 50 + "c" * 150 + "b" * (70 if adapters else 0)):
        request = Request(index, 0, Run(), 5, 1, 1)
        request.extras = Extras(adapter)
        queue.add(SglangSequence(request, 0, 1, cache.root))
    places, repeats, last = [Counter() for _ in range(3)], 0, []
    for _ in range(4000):
        queue.sort([])
        first = queue.start(3, adapters)
        assert queue.start(2, adapters) == first[:2]
        repeats += len(set(first) & set(last))
        last = first
        for counts, sequence in zip(places, first, strict=True):
            counts[sequence] += 1
    assert 130 < repeats < 230  # 4000 * 3 * 3 / 200, if passes are independent
    for counts in places:
        assert len(counts) == 200
        assert sum((count - 20) ** 2 / 20 for count in counts.values()) < 270  # chi-squared, 199 degrees of freedom


def window_recency(make_queue, seed):
    """Prefixes are cached under waiting requests, some without their first keys, and the next sort splits them."""
    draw, cache = Random(seed), WindowCache(9999, 1, Lru(), 9999, 8)
    queue = make_queue(cache, sglang(schedule_policy="shortest-prefill-first"), 0)
    prefixes = [Run(), Run()]

    def insert(tokens, dropped):
        for prefix in prefixes:
            cache.lock(cache.root)
            cache.unlock(cache.insert_window([prefix], tokens, cache.root, dropped, 0))

    insert(36, 0)
    for index in range(16):
        shared, shortest = draw.choice([(44, 80), (58, 60), (58, 60)])
        request = Request(index, 0, Run(draw.choice(prefixes), shared), shortest + draw.randrange(40), 1, 1)
        queue.add(SglangSequence(request, 0, 1, cache.root))
        queue.sort([])
    insert(70, 40)
    queue.sort([])
    order, node = [], cache.oldest
    while node is not None:
        order.append((prefixes.index(node.text), node.end))
        node = node.newer
    return order


def test_windows_are_as_recent_as_if_every_request_had_been_matched():
    for seed in range(60):
        assert window_recency(waiting_queue, seed) == window_recency(PlainQueue, seed)
