"""What adapters, images and grammars add to steps, in cases small enough to check by hand."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from rig import Rig, any_settings, call, calls, sglang, step_times, vllm

from dryserve.cost.base import Batch
from dryserve.cost.linear import LinearCost
from dryserve.cost.physical import Curve
from dryserve.engines.features.adapters import AdapterTally, AdapterTimes
from dryserve.engines.features.grammars import GrammarTally, GrammarTimes
from dryserve.engines.features.holding import SizedCache
from dryserve.engines.features.images import EncoderTimes, ImageCost, ImageTally
from dryserve.engines.features.settings import Encoder, Features, Lora
from dryserve.metrics.meter import STEP_FIELDS
from dryserve.metrics.results import Outcome
from dryserve.units import MS
from dryserve.workload.request import Extras, Image, Request, Run

DISK, HOST = 1000, 100


def outcome(**extras):
    request = Request(0, 0, Run(), 100, 10, 10)
    request.extras = Extras(**extras)
    return Outcome(request, 0)


def step(tally, rows):
    batch = Batch(0)
    for one, tokens, context in rows:
        batch.add(tokens, context)
        tally.add(one, tokens, context)
    tally.close(batch)
    return batch


def adapters(slots, host_slots=99, eviction="lru", preloaded=True, base=False, token=0):
    times = AdapterTimes(DISK, HOST, lambda count: Curve(lambda tokens: token * count * tokens))
    return AdapterTally(Lora(slots=slots, host_slots=host_slots, eviction=eviction), times, preloaded, base)


def loads(tally, steps):
    """A word is a step, a letter a decode's adapter, and a dot the base model."""
    rows = ([(outcome(adapter=name.strip(".")), 1, 101) for name in word] for word in steps.split())
    return [step(tally, one).extra_gpu for one in rows]


@pytest.mark.parametrize(
    ("tally", "steps", "times"),
    [
        (adapters(2), "a b a c a b", [HOST, HOST, 0, HOST, 0, HOST]),
        (adapters(2, eviction="fifo"), "a b a c a", [HOST, HOST, 0, HOST, HOST]),
        (adapters(2), "b c ab b", [HOST, HOST, HOST, 0]),  # the oldest stays if the step needs it
        (adapters(1, 2), "a b a c b", [HOST, HOST, HOST, DISK + HOST, DISK + HOST]),
        (adapters(1, preloaded=False), "a b a", [DISK + HOST, DISK + HOST, HOST]),
        (adapters(2), "a. b a", [HOST, HOST, 0]),
        (adapters(2, base=True), "a. b a ab a", [HOST, HOST, HOST, HOST, 0]),
        (adapters(2, token=1), "aab aab aaa", [2 * HOST + 6, 6, 3]),
    ],
)
def test_loading_adapters(tally, steps, times):
    assert loads(tally, steps) == times


def picture(key, start=0, width=10):
    return Image(key, width, 1, start, 40)


def images(embeddings=None, processed=0, workers=1, launching=0, lanes=1):
    times = EncoderTimes(lambda width, _: ImageCost(1, width, width, width, width), launching, lanes)
    return ImageTally(times, workers, SizedCache(processed), None if embeddings is None else SizedCache(embeddings))


@pytest.mark.parametrize(
    ("tally", "ready"),
    [(images(), [11, 21, 31]), (images(workers=2), [11, 11, 21]), (images(processed=20), [11, 21, 1])],
)
def test_images_queue_for_the_processor(tally, ready):
    assert [tally.prepare(Extras(images=[picture(key)]), 0) for key in (1, 2, 1)] == ready


@pytest.mark.parametrize(("cache", "times"), [(10, [0, 10, 0, 0]), (9, [0, 10, 10, 0])])
def test_sglang_encodes_for_each_chunk_unless_the_embedding_is_cached(cache, times):
    tally, one = images(cache), outcome(images=[picture(1, start=25)])
    assert [
        step(tally, [(one, tokens, end)]).extra_gpu for tokens, end in ((25, 25), (25, 50), (15, 65), (35, 100))
    ] == times


def test_sglang_encodes_a_steps_equal_images_once_and_evicts_the_oldest():
    tally = images(20)
    rows = (
        [(outcome(images=[picture(int(key))]), 100, 100) for key in word] for word in ["11", "2", "1", "3", "1", "2"]
    )
    assert [step(tally, one).extra_gpu for one in rows] == [10, 10, 0, 10, 0, 10]
    assert tally.counts == {"images_encoded": 4}


@pytest.mark.parametrize(
    ("tally", "time"), [(images(), 60), (images(lanes=2), 30), (images(lanes=8), 30), (images(launching=70), 70)]
)
def test_vllm_encodes_what_its_scheduler_chose(tally, time):
    one = outcome(images=[picture(1), picture(2, width=20), picture(3, width=30)])
    assert step(tally, [(one, 50, 50)]).extra_gpu == 0
    one.encoding = one.request.extras.images
    assert step(tally, [(one, 50, 100)]).extra_gpu == time


def grammars(threads=1, verified=1, parallel=False, forward=None):
    return GrammarTally(GrammarTimes(100, 10, 5, 1), threads, verified, parallel, forward)


@pytest.mark.parametrize(("threads", "ready"), [(1, [100, 100, 200, 500]), (2, [100, 100, 120, 500])])
def test_a_schema_is_compiled_once(threads, ready):
    tally, outcomes = grammars(threads), [outcome(schema=name) for name in "aaba"]
    for one, now in zip(outcomes, (0, 10, 20, 500), strict=True):
        tally.accept(one, now)
    assert [one.grammar_at for one in outcomes] == ready
    assert tally.counts == {"grammars_compiled": 2}


@pytest.mark.parametrize(
    ("tally", "shapes", "host", "gpu"),
    [
        (grammars(), [(50, 50)], 0, 0),
        (grammars(), [(50, 100), (1, 101)], 20, 7),
        (grammars(verified=4), [(4, 104), (3, 100), (105, 105)], 60, 11),
        (grammars(forward=LinearCost(25, 0, 0, 0)), [(1, 101)] * 2, 0, 7),
        (grammars(forward=LinearCost(25, 0, 0, 0)), [(1, 101)] * 4, 15, 9),
        (grammars(parallel=True), [(1, 101)] * 128, 1280, 133),
        (grammars(parallel=True), [(1, 101)] * 129, 320, 134),
    ],
)
def test_masks(tally, shapes, host, gpu):
    batch = step(tally, [(outcome(schema="a"), *shape) for shape in shapes])
    assert (batch.extra_host, batch.extra_gpu) == (host, gpu)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), max_size=12))
def test_the_order_within_a_step_does_not_matter(steps):
    def times(tally, direction):
        rows = [
            [(outcome(adapter=str(key), images=[picture(key, 0, key)]), 100, 100) for key in keys] for keys in steps
        ]
        return [step(tally, one[::direction]).extra_gpu for one in rows]

    for make in (lambda: adapters(3, 4, token=1), lambda: adapters(3, 4, "fifo"), lambda: images(9)):
        assert times(make(), 1) == times(make(), -1)


def priced(settings, requests, step_time, spans=True):
    """Masks take long enough that a pass hides them only once the contexts have grown."""
    cost = LinearCost(*step_time)
    masks = GrammarTally(GrammarTimes(MS, MS // 2, 5, 1), 1, 1, False, None if settings.overlaps else cost)
    tallies = [adapters(2, 3, base=hasattr(settings, "page_size"), token=1000), images(), masks]
    features = Features(
        lora=Lora(slots=2, host_slots=3), encoder=Encoder(budget=8, cache=8, most_tokens=8, most_images=1)
    )
    return Rig(structs.replace(settings, features=features), requests, cost, spans, tallies=lambda: tallies)


@given(any_settings, calls(), step_times, st.integers(0, 999))
def test_riders_cost_what_they_do_step_by_step(settings, requests, step_time, seed):
    draw = Random(seed)
    for _, _, prompt, _, _, more in requests:
        last = [Image(draw.randrange(3), 1, 1, prompt - 4, 4)] if prompt > 4 and draw.random() < 0.4 else []
        more["extras"] = Extras(draw.choice(["", "a", "b", "c"]), last, draw.choice(["", "x", "y"]))
    spanned, stepped = (priced(settings, requests, step_time, spans) for spans in (True, False))
    assert (spanned.steps, spanned.ends, spanned.rows) == (stepped.steps, stepped.ends, stepped.rows)
    assert spanned.results.counts == stepped.results.counts


@pytest.mark.parametrize("engine", [vllm, sglang])
def test_a_request_with_extras_decodes_in_spans(engine):
    extras = Extras("a", [Image(1, 1, 1, 6, 4)], "x")
    rig = priced(engine(), [call(0, 10, 500, extras=extras)], (MS, 0, 0, 0))
    assert len(rig.steps) == 500
    assert len(rig.results.timeline.steps) < 10 * len(STEP_FIELDS)
